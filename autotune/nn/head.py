"""The output layer and its loss, a few rows at a time.

Logits for a whole batch outgrow a CPU's cache and a GPU's memory. Here each chunk's logits are turned
into gradients at once and dropped, for the same matrix operations as the plain way.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_LOGITS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 28}


def for_matmul(x: Tensor) -> Tensor:
    """Cast as autocast would, once for several products."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def _chunks(hidden: Tensor, weight: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    # Each chunk reads the whole weight, so a wide one needs more rows to pay for that.
    rows = max(64, min(256, weight.size(1) // 2), _LOGITS_AT_ONCE.get(hidden.device.type, 1 << 28) // len(weight))
    return zip(*(each.split(rows) for each in (hidden, *others)), strict=True)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        low_hidden, low_weight = for_matmul(hidden), for_matmul(weight)
        scored = (targets >= 0)[:, None]
        to_hidden, chances = [], []
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows, column in _chunks(low_hidden * scored, weight, targets.clamp_min(0)):
            error = (rows @ low_weight.T).softmax(-1)
            wanted = torch.arange(len(rows), device=rows.device), column
            chances.append(error[wanted])
            error[wanted] = chances[-1] - 1
            error = error.to(rows.dtype)
            to_hidden.append(error @ low_weight)
            if to_weight is not None and to_weight.dtype == rows.dtype:
                torch.addmm(to_weight, error.T, rows, out=to_weight)
            elif to_weight is not None:
                to_weight += error.T @ rows
        ctx.save_for_backward(torch.cat(to_hidden).to(hidden.dtype) * scored, to_weight)
        losses = -torch.cat(chances).float().clamp_min(torch.finfo(torch.float32).tiny).log()
        return (losses * scored[:, 0]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        to_hidden, to_weight = ctx.saved_tensors
        return to_hidden * upstream, None if to_weight is None else to_weight * upstream, None


class Head(nn.Linear):
    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits; or, given targets, the cross-entropy in nats summed over those that are not negative."""
        if targets is None:
            return super().forward(input)
        hidden, targets = input.flatten(0, -2), targets.flatten()
        if torch.is_grad_enabled():
            loss: Tensor = _SummedLoss.apply(hidden, self.weight, targets)  # type: ignore[no-untyped-call]
            return loss
        losses = [
            functional.cross_entropy(functional.linear(rows, self.weight).float(), wanted, reduction="sum")
            for rows, wanted in _chunks(hidden, self.weight, targets)
        ]
        return torch.stack(losses).sum()
