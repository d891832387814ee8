"""A recipe as a DeepSpeed engine."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_set_full_fp32_param
from safetensors.torch import load_file

from autotune.recipe.model import Recipe
from autotune.tasks.base import Subject
from autotune.trainer import deepspeed_private

Engine = Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def build(recipe: Recipe, subject: Subject, device: torch.device) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(recipe.layout.threads)
    # Decayed weights and tiny gradients reach the denormal range, where CPUs are many times slower.
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    recipe.stack.activate()
    torch.manual_seed(recipe.seed)
    model = subject.build(recipe.blueprint, device).train()
    return model, recipe.stack.optimizer.build(subject.roles(model), recipe.lr, recipe.weight_decay, recipe.stack)


@contextmanager
def open_engine(recipe: Recipe, subject: Subject, device: torch.device) -> Iterator[Engine]:
    """Needs a process group. Afterwards the process is fit to run another recipe."""
    model, optimizer = build(recipe, subject, device)
    config = recipe.deepspeed_config()
    if recipe.layout.zero:
        optimizer = deepspeed_private.shardable(optimizer, config)
    engine = None
    try:
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if recipe.layout.dp == 1 and not recipe.layout.zero:
            deepspeed_private.skip_lone_reduction(engine)
        yield engine
    finally:
        if engine is not None:
            engine.destroy()
        deepspeed_private.forget_engine()
        torch.set_flush_denormal(False)


def changing_names(model: torch.nn.Module) -> list[str]:
    """The parameters and buffers that training changes."""
    persistent = model.state_dict().keys()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return trained + [name for name, _ in model.named_buffers() if name in persistent]


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def whole_weights(engine: Engine, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """On rank 0, copies on the CPU. All ranks must call it, since ZeRO-3 has to gather them."""
    tensors, weights = _tensors(engine.module), {}
    for name in names:
        with deepspeed.zero.GatheredParameters([tensors[name]]):
            if engine.global_rank == 0:
                weights[name] = tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return weights


@torch.no_grad()
def restore(engine: Engine, file: Path) -> None:
    """Put back what `whole_weights` gave, before the first step."""
    tensors = _tensors(engine.module)
    for name, saved in load_file(file).items():
        with deepspeed.zero.GatheredParameters([tensors[name]], modifier_rank=0):
            tensors[name].copy_(saved)
        if engine.zero_optimization_stage() and tensors[name].requires_grad:
            safe_set_full_fp32_param(tensors[name], saved.to(engine.device))  # ZeRO steps a copy of its own
