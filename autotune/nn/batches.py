"""Moves a batch of any structure to a device."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        batch = torch.from_numpy(batch)
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided:
            # A copy from pageable memory would wait for the kernels that are queued.
            batch = torch.empty_like(batch, pin_memory=True).copy_(batch)
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, list | tuple):
        parts = [to_device(part, device) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({name: to_device(part, device) for name, part in batch.items()})
        return moved
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return dataclasses.replace(batch, **to_device(dict(vars(batch)), device))
    return batch
