"""Every use of a DeepSpeed name that is not part of its public interface, each with its reason."""

from typing import Any

import deepspeed
import torch
from deepspeed.comm import comm
from deepspeed.utils import groups

from autotune.nn import muon

_LINEAR = torch.nn.functional.linear


def avoid_compiler() -> None:
    """DeepSpeed would otherwise build its shared-memory collectives, which takes a minute and a compiler.

    The table is replaced, not edited: reading it first would spend a second probing the compiler.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def forget_engine() -> None:
    """Undo what outlives `engine.destroy()` and would spoil the next engine in this process."""
    torch.nn.functional.linear = _LINEAR  # ZeRO-3 replaces it
    groups.mpu = groups.mesh_device = None


def forget_process_group() -> None:
    """DeepSpeed caches its backend and a copy of the world group; a warm worker joins many groups."""
    comm.cdb = None
    groups._WORLD_GROUP = None


def skip_lone_reduction(engine: Any) -> None:
    """With one rank there is nothing to average, but the engine would still copy every gradient twice."""
    engine.enable_backward_allreduce = False


def shardable(optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> torch.optim.Optimizer:
    """The same optimizer in a form that stays right when ZeRO flattens and cuts the parameters.

    ZeRO shows whole matrices only to its own Muon class, through `muon_update`. That function is
    replaced by ours, so the maths, precision and FLOPs are the same at every stage and nothing compiles.
    """
    if not isinstance(optimizer, muon.Muon):
        return optimizer
    from deepspeed.runtime.zero.muon import original_muon
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    dtype = optimizer.dtype

    def update(gradient: torch.Tensor, momentum: torch.Tensor, beta: float, **_: object) -> torch.Tensor:
        direction = muon.nesterov(gradient, momentum, beta).flatten(1)
        return muon.orthogonalise(direction[None], dtype).reshape(gradient.shape).to(gradient.dtype)

    original_muon.muon_update = update
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.use_muon = group["use_muon"]
    if config["zero_optimization"]["stage"] == 3:
        config["zero_optimization"]["reduce_scatter"] = False
    sharded: torch.optim.Optimizer = MuonWithAuxAdam(optimizer.param_groups, adam_optimizer=torch.optim.AdamW)
    return sharded
