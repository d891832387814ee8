"""Optimizers and what is done to gradients."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autotune.techniques.base import Optimizer, Technique, parameter

if TYPE_CHECKING:
    import torch

    from autotune.core.layout import Layout
    from autotune.nn.footprint import Footprint
    from autotune.techniques.base import Roles
    from autotune.techniques.stack import Stack


def _groups(roles: Roles, lr: float, weight_decay: float) -> dict[str, dict[str, Any]]:
    return {
        role: {"params": parameters, "lr": lr, "weight_decay": weight_decay if role == "matrix" else 0.0}
        for role, parameters in roles.items()
    }


class AdamW(Optimizer):
    """Adam with decoupled weight decay on the blocks' matrices."""

    name, effect, spread = "adamw", 0.06, 0.025
    beta1: float = parameter(0.9, 0.0, 0.999)
    beta2: float = parameter(0.95, 0.5, 0.9999)
    eps: float = parameter(1e-8, 1e-16, 1.0)

    def formula_lr(self, params: float, tokens: float, batch_tokens: float) -> float:
        return float(0.012 * (params / 2e5) ** -0.35)

    def build(self, roles: Roles, lr: float, weight_decay: float, stack: Stack) -> torch.optim.Optimizer:
        import torch

        groups = list(_groups(roles, lr, weight_decay).values())
        return torch.optim.AdamW(groups, betas=(self.beta1, self.beta2), eps=self.eps, fused=True)


class Muon(Optimizer):
    """Orthogonalised momentum for the blocks' matrices, and AdamW for the other parameters."""

    name, in_formula = "muon", True
    momentum: float = parameter(0.9, 0.0, 0.999)
    adam_ratio: float = parameter(0.5, 1e-4, 100.0)
    eps: float = parameter(1e-8, 1e-16, 1.0)

    def formula_lr(self, params: float, tokens: float, batch_tokens: float) -> float:
        return float(0.05 * (max(tokens / batch_tokens, 100) / 300) ** -0.25)

    def step_flops(self, footprint: Footprint, layout: Layout) -> float:
        total, largest = footprint.orthogonalising
        # ZeRO 1 and 2 cut the parameters anywhere, and both ranks at a cut orthogonalise that matrix.
        repeated = (layout.peers - 1) * layout.pp * largest if layout.zero in (1, 2) else 0
        return (total + repeated) * layout.tp  # so do all the ranks that share one

    def state_bytes(self, footprint: Footprint) -> float:
        return 8 - 4 * min(1.0, footprint.matrix_weights / max(1, footprint.trained_weights))

    def conflict(self, stack: Stack, layout: Layout) -> str | None:
        if layout.ep > 1 or layout.offload == "nvme":
            return "it works with neither layout.ep nor offloading to NVMe; set optimizer=adamw"
        if layout.zero and stack.deepspeed(layout)["gradient_clipping"]:
            return (
                "under ZeRO 1 to 3 DeepSpeed would clip Muon's update instead of the gradient; "
                "set clipping=false or layout.zero=0"
            )
        return None

    def build(self, roles: Roles, lr: float, weight_decay: float, stack: Stack) -> torch.optim.Optimizer:
        import torch

        from autotune.nn import muon
        from autotune.nn.cuts import whole_shape

        groups = _groups(roles, lr, weight_decay)
        # Adam moves every weight by about its rate, and the weights start at 1/sqrt(width).
        width = math.prod(whole_shape(roles["head"][0])[1:]) if "head" in roles else 128
        adam_lr = lr * self.adam_ratio * math.sqrt(128 / width)
        for role, group in groups.items():
            if role == "matrix":
                group.update(use_muon=True, momentum=self.momentum)
            else:
                group.update(use_muon=False, lr=adam_lr)
        dtype = torch.bfloat16 if stack.precision.outside_blocks == "bf16" else torch.float32
        return muon.Muon(list(groups.values()), dtype, betas=(0.8, 0.95), eps=self.eps, fused=True)


class NormClipping(Technique):
    """Scale the gradient down when its norm passes a limit."""

    name, family, spread, passes = "clipping", "optimization", 0.004, 0.3
    norm: float = parameter(1.0, 1e-4, 1e4)

    def deepspeed(self, layout: Layout) -> dict[str, Any]:
        return {"gradient_clipping": self.norm}
