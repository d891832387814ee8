"""Matrix operations."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from autotune.core.errors import InputError
from autotune.core.layout import Layout
from autotune.nn.footprint import Footprint
from autotune.recipe.job import Job, final_job
from autotune.recipe.model import Recipe
from autotune.tasks.base import Outline, Scoring
from autotune.techniques.stack import Stack


class Workload(NamedTuple):
    """The part of a recipe that decides what a step costs."""

    footprint: Footprint
    stack: Stack
    layout: Layout

    @classmethod
    def of(cls, recipe: Recipe, subject: Outline) -> "Workload":
        return cls(subject.footprint(recipe.blueprint), recipe.stack, recipe.layout)

    @property
    def batch_tokens(self) -> int:
        return self.layout.sequences * self.footprint.seq_len

    @property
    def optimizer_flops(self) -> float:
        return self.stack.step_flops(self.footprint, self.layout)

    @property
    def step_flops(self) -> float:
        """Forward, backward and optimizer, over all ranks."""
        footprint, layout = self.footprint, self.layout
        flops = footprint.training_flops + self.recomputed_flops
        if footprint.geometry and not footprint.geometry.splits_vocabulary:
            flops += (layout.tp - 1) * footprint.head_flops  # such an output layer is whole on every rank
        return float(flops * self.batch_tokens + self.optimizer_flops)

    @property
    def recomputed_flops(self) -> float:
        """For each token. Selective recomputation keeps every product but those of unfused attention."""
        footprint, recompute = self.footprint, self.layout.recompute
        if recompute == "selective" and footprint.geometry and not footprint.geometry.fused_attention:
            return footprint.attention_flops / 3
        return footprint.block_flops if recompute == "full" else 0.0


def scored_tokens(subject: Outline, seq_len: int, *scorings: Mapping[str, Scoring]) -> int:
    return sum(subject.scored_tokens(scoring, seq_len) for each in scorings for scoring in each.values())


def scoring_flops(job: Job, subject: Outline) -> float:
    tokens = scored_tokens(subject, job.recipe.seq_len, job.scorings, job.scorings_before)
    return float(subject.footprint(job.recipe.blueprint).forward_flops * tokens)


def job_flops(job: Job, subject: Outline) -> float:
    """The most a job can use."""
    return job.recipe.steps * Workload.of(job.recipe, subject).step_flops + scoring_flops(job, subject)


def affordable_steps(recipe: Recipe, subject: Outline, flops: float) -> int:
    """The steps of a final run that leave enough for its scoring."""
    scoring = scoring_flops(final_job(recipe, subject), subject)
    step = Workload.of(recipe, subject).step_flops
    if flops < scoring + step:
        raise InputError(
            f"A budget of {flops:.3g} FLOPs is too small to start: one step and the scoring take "
            f"{scoring + step:.3g}. Raise it."
        )
    return math.floor((flops - scoring) / step)
