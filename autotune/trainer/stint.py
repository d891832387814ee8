"""One unbroken stretch of steps, and what happens between them: watching, checkpoints and samples."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from autotune.cost.flops import Workload
from autotune.cost.memory import checkpoint_bytes
from autotune.nn.batches import to_device
from autotune.recipe.checkpoint import Position, checkpoint_name
from autotune.recipe.job import Job, Outcome, Status
from autotune.recipe.model import Recipe
from autotune.tasks.base import Batch, Subject
from autotune.trainer.cadence import Cadence, guessed_cost
from autotune.trainer.checkpoints import save_checkpoint
from autotune.trainer.engine import Engine
from autotune.trainer.line import Line
from autotune.trainer.loop import Order, Step, train_steps
from autotune.trainer.pace import Pace
from autotune.trainer.scoring import score
from autotune.trainer.watch import Watch


@dataclass
class _Counted(Iterator[Batch]):
    """Techniques may draw more or fewer batches than there are steps."""

    batches: Iterator[Batch]
    count: int = 0

    def __next__(self) -> Batch:
        self.count += 1
        return next(self.batches)


def device_batches(
    recipe: Recipe, subject: Subject, device: torch.device, replica: int, seen_tokens: int = 0
) -> Iterator[Batch]:
    layout, skip = recipe.layout, seen_tokens // recipe.seq_len
    batches = subject.batches(recipe.seq_len, layout.micro_batch, recipe.seed, replica, layout.dp, skip)
    return (to_device(batch, device) for batch in recipe.stack.read(batches))


class Stint:
    def __init__(self, job: Job, subject: Subject, engine: Engine, origin: Position, line: Line) -> None:
        self._job, self._subject, self._engine, self._origin, self._line = job, subject, engine, origin, line
        self._workload = workload = Workload.of(job.recipe, subject)
        self._batches = _Counted(device_batches(job.recipe, subject, engine.device, engine.mesh.replica, origin.tokens))
        self._watch = Watch(workload, line if job.save_to else None, origin.first_loss, job.stops_at_spikes)
        cost = origin.checkpoint_seconds or guessed_cost(checkpoint_bytes(workload))
        self._cadence = Cadence(cost, job.keeping.fault_seconds if job.keeping else math.inf, origin.spent)
        self._glimpses = sorted(each for each in job.glimpses if each > origin.spent)

    def run(self, pace: Pace) -> Outcome:
        origin, watch, status = self._origin, self._watch, None
        stepping, resumed = 0.0, time.monotonic()
        for step in train_steps(self._engine, self._batches, self._job.recipe.stack.lr_factor, pace, self._order):
            stepping += time.monotonic() - resumed
            watch.see(step)
            if status := self._after(step):
                break
            self._line.steps, resumed = watch.steps, time.monotonic()
        self._line.steps = None
        return Outcome(
            status or "finished",
            error=watch.divergence or watch.spike,
            steps=origin.steps + watch.steps,
            flops=origin.flops + watch.flops,
            step_seconds=watch.step_seconds,
            stepping_seconds=stepping,
            queued_share=watch.queued_share,
            step_parts=self._engine.stopwatch.parts if self._job.save_to else {},
            first_losses=tuple(watch.first_losses),
            scores=origin.scores,
            scoring_seconds=0.0 if self._job.resume_from else origin.scoring_seconds,
        )

    def _order(self, number: int, spent: float) -> Order:
        if not self._job.keeping or spent >= 1:
            return Order.GO_ON
        if self._line.wants_pause or number == self._job.pause_after:
            return Order.PAUSE
        return Order.CHECKPOINT if self._cadence.is_due(spent) else Order.GO_ON

    def _after(self, step: Step) -> Status | None:
        job, watch = self._job, self._watch
        if watch.divergence or watch.spike:
            return "diverged" if watch.divergence else "spiked"
        if self._glimpses and self._glimpses[0] <= step.spent < 1:
            self._line.steps, sample = None, job.glimpses[self._glimpses.pop(0)]
            self._line.tell("glimpse", spent=step.spent, score=score(self._engine, self._subject, job.recipe, sample))
        if step.order and watch.is_calm:
            self._line.steps = None
            self._checkpoint(step)
        return "paused" if step.order == Order.PAUSE else None

    def _checkpoint(self, step: Step) -> None:
        recipe, origin, began = self._job.recipe, self._origin, time.monotonic()
        assert self._job.keeping
        reached = {
            "steps": step.number,
            "tokens": origin.tokens + self._batches.count * recipe.batch_tokens // recipe.layout.grad_accum,
            "spent": step.spent,
            "flops": origin.flops + self._watch.flops,
            "first_loss": self._watch.first_loss,
            "checkpoint_seconds": self._cadence.cost,
        }
        folder = self._job.keeping.folder / checkpoint_name(self._job.keeping.attempt, step.number)
        cause = save_checkpoint(self._engine, self._subject, recipe, folder, origin.model_copy(update=reached))
        self._cadence.written(time.monotonic() - began)
        self._line.tell("checkpoint", name=folder.name, step=step.number, seconds=self._cadence.cost, error=cause)
