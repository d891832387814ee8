"""Ending on an average of the weights. Times are shares of the budget, so none needs the number of steps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from autotune.techniques.base import Follower, Technique, Training, parameter

if TYPE_CHECKING:
    import torch

    from autotune.core.layout import Layout
    from autotune.techniques.stack import Stack


class _Averaging(Technique, ABC):
    family, searched, kept_bytes = "optimization", False, 4.0

    @abstractmethod
    def mass(self, spent: float) -> float:
        """How much of the average comes from the run up to here, in any unit."""

    def conflict(self, stack: Stack, layout: Layout) -> str | None:
        if layout.zero == 3:
            return "under ZeRO-3 no rank holds the weights; lower layout.zero"
        return stack.rival_of(self, _Averaging)

    def follow(self, training: Training) -> Follower:
        import torch

        weights = [each for each in training.weights if each.is_floating_point()]
        averages: list[torch.Tensor] = []
        mass = 0.0

        def fold_in(spent: float) -> None:
            nonlocal mass
            before, mass = mass, self.mass(spent)
            if mass > before and averages:
                for average, weight in zip(averages, weights, strict=True):
                    average.lerp_(weight.float(), 1 - before / mass)
            elif mass > before:
                averages.extend(weight.to(torch.float32, copy=True) for weight in weights)

        def take_over() -> None:
            for average, weight in zip(averages, weights, strict=True):
                weight.copy_(average)

        return Follower(after_update=fold_in, finish=take_over)


class Ema(_Averaging):
    """An exponential moving average, which forgets over a share of the budget."""

    name = "ema"
    horizon: float = parameter(0.02, 0.002, 1.0)

    def mass(self, spent: float) -> float:
        return math.expm1(spent / self.horizon)


class Swa(_Averaging):
    """Stochastic weight averaging: an equal average over the last part of the budget. It suits a constant rate."""

    name = "swa"
    last: float = parameter(0.25, 0.001, 1.0)

    def mass(self, spent: float) -> float:
        return max(0.0, spent - (1 - self.last))


class Lawa(_Averaging):
    """Latest weight averaging: an equal average of the last few checkpoints, spaced by a share of the budget."""

    name = "lawa"
    checkpoints: int = parameter(5, 2, 100)
    spacing: float = parameter(0.03, 0.001, 0.5)

    def mass(self, spent: float) -> float:
        return sum(spent >= 1 - back * self.spacing for back in range(self.checkpoints))
