"""Trials on Ray Tune. Each Tune trial follows a job on a group of the pool's warm workers."""

import math
from collections.abc import Sequence
from typing import Any

from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from autotune.core.messages import Messages
from autotune.executors.base import Deadline
from autotune.executors.ray.pool import Pool
from autotune.executors.ray.tune.callbacks import SafeCallbacks
from autotune.executors.ray.tune.settings import OwnGroups, quiet_tune
from autotune.executors.ray.tune.trainable import TrialJob, TuneTrial
from autotune.recipe.job import Outcome
from autotune.search.trial import Trial, TrialSource


class ControllerSearcher(Searcher):
    """Hands Tune the controller's trials as workers come free."""

    def __init__(self, controller: TrialSource, pool: Pool) -> None:
        super().__init__(metric="score", mode="min")
        self._controller, self._pool = controller, pool
        self._waiting: Trial | None = None
        self._running: dict[str, tuple[str, list[int]]] = {}

    def suggest(self, trial_id: str) -> Any:
        pool, end = self._pool, self._controller.deadline
        free = set(pool.reconcile()).difference(*(workers for _, workers in self._running.values()))
        if self._running and not free:
            return None
        trial = self._waiting = self._waiting or self._controller.next_trial()
        if trial is None:
            return Searcher.FINISHED if self._controller.stop_reason else None
        layout = trial.job.recipe.layout
        workers = pool.place(layout, free) if self._running else pool.acquire(layout, end or math.inf)
        if workers or not self._running:
            self._waiting = None
        if not workers:
            if not self._running:
                self._controller.report(trial.name, Outcome("out_of_time", "no worker was ready in time", flops=0.0))
            return None
        self._running[trial_id] = trial.name, workers
        deadline = Deadline(*self._controller.limits(trial))
        tokens = trial.job.steps * trial.job.recipe.batch_tokens
        scale = {"trial": trial.name, "params": trial.job.recipe.model.params, "tokens": tokens}
        # The workers do not wait for Tune, which takes seconds to start an actor.
        job = TrialJob(group := pool.group(workers), trial.job, deadline, group.begin(trial.job, deadline))
        return {**scale, **trial.settings, "_job": job}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        name, workers = self._running.pop(trial_id)
        lost = Outcome("lost", "the process that drove the trial died; see logs/driver.log")
        outcome = result["outcome"] if result and not error else lost
        self._pool.release(workers, outcome)
        self._controller.report(name, outcome)


def run_on_tune(controller: TrialSource, pool: Pool, callbacks: Sequence[object], messages: Messages) -> None:
    """Returns once the controller has stopped and every trial has been reported to it."""
    searcher = ConcurrencyLimiter(ControllerSearcher(controller, pool), pool.capacity)
    with quiet_tune(pool.capacity, pool.scratch) as options:
        tune.run(
            TuneTrial,
            search_alg=searcher,
            resources_per_trial=OwnGroups.of({}, is_beside_driver=True),  # a trial reads the driver's clock
            callbacks=[SafeCallbacks(callbacks, messages)] if callbacks else None,
            **options,
        )
