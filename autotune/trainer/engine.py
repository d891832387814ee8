"""A recipe as a DeepSpeed engine."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch

from autotune.nn.decoder import Decoder
from autotune.recipe.model import Recipe
from autotune.trainer import deepspeed_private

Engine = Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step would then fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def build(recipe: Recipe, device: torch.device) -> tuple[Decoder, torch.optim.Optimizer]:
    torch.set_num_threads(recipe.layout.threads)
    # Decayed weights and tiny gradients reach the denormal range, where CPUs are many times slower.
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    recipe.stack.activate()
    torch.manual_seed(recipe.seed)
    with device:
        model = Decoder(recipe.architecture)
    return model, recipe.stack.optimizer.build(model.parameter_roles(), recipe.lr, recipe.weight_decay, recipe.stack)


@contextmanager
def open_engine(recipe: Recipe, device: torch.device) -> Iterator[Engine]:
    """Needs a process group. Afterwards the process is fit to run another recipe."""
    model, optimizer = build(recipe, device)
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


def whole_weights(engine: Engine) -> dict[str, torch.Tensor]:
    """On rank 0, every parameter on the CPU. All ranks must call it, since ZeRO-3 has to gather them."""
    weights = {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            if engine.global_rank == 0:
                weights[name] = parameter.detach().to("cpu", copy=True)
    return weights
