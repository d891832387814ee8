"""torch.compile for one part of a model at a time. Equal blocks share their kernels, so depth adds no waiting."""

import sys
from typing import Any

import torch
from torch import nn

from autotune.nn.decoder import Block
from autotune.nn.head import Head, fusable_error
from autotune.nn.mlp import Experts


def graphs_compiled() -> int:
    """By this process. It does not load the compiler."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def compile_for_training(part: nn.Module) -> None:
    """Scoring runs as before: it is too short to pay for kernels of its own."""
    if isinstance(part, Head):
        part.error = torch.compile(fusable_error)
        return
    if isinstance(part, Block) and isinstance(part.mlp, Experts):
        part = part.attention  # the experts' shapes change with every batch
    plain, compiled = part.forward, torch.compile(part.forward)

    def forward(*given: Any, **named: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else plain)(*given, **named)

    part.forward = forward
