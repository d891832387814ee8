"""Matrix operations, counted exactly."""

import math
from typing import NamedTuple

from autotune.core.errors import InputError
from autotune.core.layout import Layout
from autotune.data.tokens import TokenStore
from autotune.nn.architecture import Architecture
from autotune.recipe.job import FINAL_SCORINGS, Job, Scoring
from autotune.recipe.model import Recipe
from autotune.techniques.stack import Stack


class Workload(NamedTuple):
    """The part of a recipe that decides what a step costs."""

    architecture: Architecture
    stack: Stack
    layout: Layout

    @classmethod
    def of(cls, recipe: Recipe) -> "Workload":
        return cls(recipe.architecture, recipe.stack, recipe.layout)

    @property
    def batch_tokens(self) -> int:
        return self.layout.sequences * self.architecture.seq_len

    @property
    def optimizer_flops(self) -> float:
        return self.stack.step_flops(self.architecture, self.layout)

    @property
    def step_flops(self) -> float:
        """Forward, backward and optimizer, over all ranks."""
        return 3.0 * self.architecture.forward_flops * self.batch_tokens + self.optimizer_flops


def scored_tokens(seq_len: int, store: TokenStore, scorings: dict[str, Scoring]) -> int:
    return sum(each.text(store).padded_tokens(seq_len) for each in scorings.values())


def scoring_flops(job: Job, store: TokenStore) -> float:
    return float(job.recipe.architecture.forward_flops * scored_tokens(job.recipe.seq_len, store, job.scorings))


def job_flops(job: Job, store: TokenStore) -> float:
    """The most a job can use."""
    return job.recipe.steps * Workload.of(job.recipe).step_flops + scoring_flops(job, store)


def affordable_steps(recipe: Recipe, store: TokenStore, flops: float) -> int:
    """The steps of a final run that leave enough for its scoring."""
    scoring = scoring_flops(Job(recipe, store.folder, scorings=FINAL_SCORINGS), store)
    step = Workload.of(recipe).step_flops
    if flops < scoring + step:
        raise InputError(
            f"A budget of {flops:.3g} FLOPs is too small to start: one step and the scoring take "
            f"{scoring + step:.3g}. Raise it."
        )
    return math.floor((flops - scoring) / step)
