"""A rival's trial on Ray Tune: autotune's trainer on one warm worker, scored at each of its rungs."""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import tune

from autotune.executors.base import Deadline
from autotune.executors.ray.worker_group import WorkerGroup
from autotune.recipe.checkpoint import checkpoint_name
from autotune.recipe.job import CheckpointConfig, Job, Outcome
from autotune.recipe.model import Recipe
from autotune.tasks.base import Scoring
from autotune.tasks.metric import Metric

FAILED = 1e3
"""A loss worse than any real one. Searchers learn from that, where they would skip a NaN."""


@dataclass(frozen=True, repr=False)
class Order:
    recipe: Recipe | None
    """None if the settings cannot run."""
    rungs: tuple[float, ...]
    """The fractions of it at which it is scored, the last being 1."""
    groups: tuple[WorkerGroup, ...]
    scoring: Scoring
    metric: Metric
    deadline: Deadline


class _InterimScore:
    score: float | None = None

    def on_events(self, events: list[dict[str, Any]]) -> bool:
        self.score = next((each["score"] for each in events if "score" in each), self.score)
        return False

    def on_interrupt(self) -> float:
        return 0.0


@contextmanager
def _free_group(groups: tuple[WorkerGroup, ...]) -> Iterator[WorkerGroup]:
    """There are as many as there are trials at once."""
    while True:
        for at, group in enumerate(groups):
            with (group.scratch / f"group-{at}").open("w") as lock, suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield group
                return
        time.sleep(0.01)


class RungTrial(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._rung, self._checkpoint = 0, None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The worker has written it."""

    def step(self) -> dict[str, Any]:
        order: Order = self.config["order"]
        self._rung += 1
        reached = order.rungs[self._rung - 1]
        status, score = self._train_to(reached, order) if order.recipe else ("refused", None)
        loss = order.metric.loss(score) if score is not None and math.isfinite(score) else FAILED
        return {"loss": loss, "percent": round(100 * reached), "done": status != "paused", "status": status}

    def _train_to(self, reached: float, order: Order) -> tuple[str, float | None]:
        assert order.recipe
        if order.deadline.finish_by <= time.monotonic():
            return "out_of_time", None
        job = Job(order.recipe, scorings={"subset": order.scoring}, resume_from=self._checkpoint)
        if reached < 1:
            steps, folder = math.ceil(reached * order.recipe.steps), Path(order.groups[0].scratch, self.trial_id)
            interim_scorings = {steps / order.recipe.steps: order.scoring}
            job = replace(
                job, checkpointing=CheckpointConfig(folder), pause_after=steps, interim_scorings=interim_scorings
            )
            self._checkpoint = folder / checkpoint_name(1, steps)
        with _free_group(order.groups) as group:
            outcome: Outcome = group.run(job, order.deadline, interim_scoring := _InterimScore())
        return outcome.status, outcome.scores.get("subset", interim_scoring.score)
