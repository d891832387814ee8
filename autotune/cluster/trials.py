"""Trials on Ray Tune. Each Tune trial drives a gang of the pool's warm workers."""

import os
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from autotune.cluster.gang_trial import GangTrial
from autotune.cluster.pool import Deadline, Pool
from autotune.recipe.job import Outcome
from autotune.search.controller import GRACE_SECONDS, Controller, Trial

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would turn Ctrl-C into a quiet early return
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _ControllerSearcher(Searcher):
    """Hands Tune the controller's trials as workers come free."""

    def __init__(self, controller: Controller, pool: Pool) -> None:
        super().__init__(metric="loss", mode="min")
        self._controller, self._pool = controller, pool
        self._free = list(range(pool.slots))
        self._waiting: Trial | None = None
        self._running: dict[str, tuple[str, list[int]]] = {}

    def suggest(self, trial_id: str) -> Any:
        if not self._free:
            return None
        trial = self._waiting = self._waiting or self._controller.next_trial()
        if trial is None:
            return Searcher.FINISHED if self._controller.stop_reason else None
        slots = self._pool.on_separate_devices(self._free)[: trial.job.recipe.layout.ranks]
        if len(slots) < trial.job.recipe.layout.ranks:
            return None
        self._free, self._waiting = [slot for slot in self._free if slot not in slots], None
        self._running[trial_id] = trial.name, slots
        end = self._controller.deadline
        deadline = None if end is None else Deadline(end - GRACE_SECONDS, end)
        return {
            **trial.proposal.settings,
            "order": GangTrial.Order(self._pool.gang(slots), trial.job, deadline),
        }

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        name, slots = self._running.pop(trial_id)
        self._free += slots
        lost = Outcome("crashed", "the process that drove the trial died; see logs/driver.log")
        outcome = result["outcome"] if result and not error else lost
        self._pool.release(slots, outcome)
        self._controller.report(name, outcome)


def run_trials(controller: Controller, pool: Pool) -> None:
    """Returns once the controller has stopped and every trial has been reported to it."""
    searcher = ConcurrencyLimiter(_ControllerSearcher(controller, pool), pool.slots)
    with mock.patch.dict(os.environ, _TUNE_SETTINGS):
        tune.run(
            GangTrial,
            search_alg=searcher,
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory([pool.here]),
            reuse_actors=True,
            storage_path=str(pool.scratch),  # the journal and the study are the record
            name="tune",
            trial_dirname_creator=lambda trial: str(trial.trial_id),  # not one made of all its settings
            raise_on_failed_trial=False,
            verbose=0,
        )
