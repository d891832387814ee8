"""The study of a run's small trials and forks."""

from collections.abc import Mapping
from pathlib import Path

import optuna
from optuna.trial import TrialState

from autotune.journal.jobs import SIZE, TOKENS, JobRecord
from autotune.journal.state import RunState
from autotune.search.studies.distributions import distributions_for
from autotune.search.studies.log import new_study, quiet_optuna
from autotune.space.domains import Domain
from autotune.space.values import Value


def searched_settings(state: RunState) -> dict[str, dict[str, Value]]:
    """For each trial that has ended. A switch that a recipe leaves out is off."""
    trials = state.observed_trials
    switches = {name: False for job in trials for name, value in job.settings.items() if value is True}
    return {job.name: switches | job.settings | _scale(job) for job in trials}


def _scale(job: JobRecord) -> dict[str, Value]:
    """Forks are all of one length, but for a rounding to whole batches."""
    return {SIZE: job.params} | ({TOKENS: job.tokens} if job.kind == "trial" or job.is_whole_run else {})


class JobStudy:
    """It only appends, so that a dashboard can follow it. Bounds that no space gives widen as the trials go on."""

    def __init__(self, path: Path, state: RunState, domains: Mapping[str, Domain]) -> None:
        self._state, self._domains, self._added = state, domains, set[str]()
        self._study = new_study(path, state.metric.name, state.metric.higher_is_better)

    def catch_up(self, stop_reason: str | None = None) -> None:
        tried = searched_settings(self._state)
        space = distributions_for(list(tried.values()), self._domains)
        for name in (each for each in tried if each not in self._added):
            job, params = self._state.trials[name], {key: each for key, each in tried[name].items() if key in space}
            assert job.settled and job.settled.observation
            trial = optuna.trial.create_trial(
                state=TrialState.FAIL if job.score is None else TrialState.COMPLETE,
                value=job.score,
                params=params,
                distributions={key: space[key] for key in params},
                intermediate_values={} if job.score is None else {job.tokens: job.score},
                user_attrs={"name": name, "reason": job.reserved.reason, **job.settled.observation.model_dump()},
            )
            with quiet_optuna():
                self._study.add_trial(trial)
            self._added.add(name)
        if stop_reason:
            self._study.set_user_attr("stop_reason", stop_reason)
