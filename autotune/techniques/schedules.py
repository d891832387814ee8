"""How the budget is spent. Schedules read the fraction spent, so decay ends with the budget."""

import math

from autotune.techniques.base import Technique, parameter


class BatchSize(Technique):
    """Tokens in one optimizer step: fewer give more steps, more use the devices better."""

    name, family, always, settings = "batch_size", "budget", True, ("batch_tokens",)


class WarmUp(Technique):
    """Raise the learning rate from zero over the first part of the budget."""

    name, family, in_formula = "warmup", "budget", True
    fraction: float = parameter(0.02, 1e-6, 0.9)

    def lr_factor(self, spent: float) -> float:
        return min(1.0, spent / self.fraction)


class WarmUpStableDecay(Technique):
    """Hold the learning rate, then take it linearly to zero over the last part of the budget."""

    name, family, slot, in_formula = "wsd", "budget", "schedule", True
    decay: float = parameter(0.65, 0.01, 1.0)

    def lr_factor(self, spent: float) -> float:
        return min(1.0, (1 - spent) / self.decay)


class Linear(Technique):
    """Take the learning rate linearly to zero."""

    name, family, slot, effect, spread = "linear", "budget", "schedule", 0.002, 0.004

    def lr_factor(self, spent: float) -> float:
        return 1 - spent


class Cosine(Technique):
    """Take the learning rate to zero along half a cosine."""

    name, family, slot, effect, spread = "cosine", "budget", "schedule", 0.007, 0.004

    def lr_factor(self, spent: float) -> float:
        return (1 + math.cos(math.pi * spent)) / 2
