"""Joining and leaving a process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
from torch import distributed

from autotune.core.errors import RunError
from autotune.trainer import deepspeed_private

_TIMEOUT = timedelta(minutes=10)


def local_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError(
            f"torch {torch.__version__} cannot use this machine's GPUs. "
            "Install a CUDA build of torch that suits the driver, or pass --gpus 0."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


@contextmanager
def process_group(kind: str, rank: int = 0, ranks: int = 1, meeting_file: Path | None = None) -> Iterator[None]:
    """Ranks meet through a file, which opens no port; several ranks with no file, through a launcher."""
    device = local_device(kind)
    backend = "nccl" if kind == "cuda" else "gloo"
    if kind == "cuda":
        torch.cuda.set_device(device)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.setdefault("LOCAL_RANK", "0")
    store = None
    if ranks == 1:
        store = distributed.HashStore()  # type: ignore[attr-defined]
    elif meeting_file:
        store = distributed.FileStore(str(meeting_file), ranks)  # type: ignore[attr-defined,assignment]
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    others_wait = ranks > 1
    try:
        deepspeed_private.avoid_compiler()
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        yield
        others_wait = False
    finally:
        # Leaving while others wait in a collective can block, or let their errors hide this rank's.
        if not others_wait:
            deepspeed_private.forget_process_group()
            distributed.destroy_process_group()
