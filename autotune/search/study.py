"""The search policy as the sampler of an Optuna study, which optuna-dashboard can open."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.samplers import BaseSampler
from optuna.storages.journal import JournalStorage
from optuna.study import Study
from optuna.trial import FrozenTrial, Trial, TrialState

from autotune.core.errors import InputError
from autotune.journal.jobs import SIZE, TOKENS
from autotune.search.bayes.candidates import CandidateTrial
from autotune.search.bayes.history import outcome
from autotune.search.policy import ScalingPolicy
from autotune.search.problem import Fidelity, Observation, Problem, Proposal, Stop
from autotune.search.studies.log import STUDY_NAME, StudyLog, quiet_optuna

# Optuna wants bounds and the policy has none. These hold any count or rate there is.
_POSITIVE = FloatDistribution(1e-30, 1e30, log=True)
_ANY = FloatDistribution(-1e30, 1e30)

Distributions = dict[str, BaseDistribution]


class ScalingSampler(ScalingPolicy, BaseSampler):
    """Samples a trial's scale and settings jointly, and learns from each trial that its study ends.

    Optuna cannot withdraw a trial once it is asked for, and the policy may answer "wait" or "stop".
    So the policy decides first, and only then is the study asked for a trial, which takes that proposal.
    """

    def __init__(self, problem: Problem, journal: Path | None, seed: int) -> None:
        """The study is also kept in the file `journal`, if one is given. It goes on from the trials that are there."""
        super().__init__(problem, seed)
        self._distributions: Distributions = {SIZE: _POSITIVE, TOKENS: _POSITIVE}
        for numeric in problem.dials:
            self._distributions[numeric.name] = _POSITIVE if numeric.unit is None and not numeric.below_one else _ANY
        for choice in problem.choices:
            self._distributions[choice.name] = CategoricalDistribution([option.value for option in choice.options])
        self._proposed: dict[str, Any] = {}
        self._running: dict[int, Trial] = {}
        storage = JournalStorage(StudyLog(journal)) if journal else None
        with quiet_optuna():
            self.study = optuna.create_study(
                study_name=STUDY_NAME, storage=storage, sampler=self, direction="minimize", load_if_exists=True
            )
        for trial in self.study.get_trials(deepcopy=False):
            if changed := [name for name, each in trial.distributions.items() if self._distributions.get(name) != each]:
                raise InputError(f"{journal} is the study of a problem with another {changed[0]}. Give a new path.")
            if not trial.state.is_finished():  # its process has ended
                self.study.tell(trial.number, state=TrialState.FAIL)
            elif "status" in trial.user_attrs:
                super().learn(_observation(trial, trial.value))

    def ask(self, spent: float, left: float, is_free: bool = False) -> Proposal | Stop | None:
        if isinstance(answer := super().ask(spent, left, is_free), Stop):
            self.study.set_user_attr("stop_reason", answer.reason)
        return answer

    def _propose(self, trial: CandidateTrial, reason: str) -> Proposal:
        self._proposed = self._parameters(trial)
        begun = self.study.ask(self._space(self._proposed))
        begun.set_user_attr("reason", reason)
        begun.set_user_attr("predicted_cost", float(trial.cost))
        self._running[begun.number], self._next_number = begun, begun.number
        return super()._propose(trial, reason)

    def withdraw(self, number: int) -> None:
        with quiet_optuna():
            self.study.tell(self._running.pop(number), state=TrialState.PRUNED)

    def tell(self, number: int, observation: Observation) -> None:
        if number not in self._running:
            raise ValueError(f"Trial {number} is not running: it was never asked for, or has been told.")
        trial = self._running.pop(number)
        for name, value in observation_record(observation).items():
            trial.set_user_attr(name, value)
        if outcome(observation) == "finished":
            self.study.tell(trial, observation.loss)
        else:
            self.study.tell(trial, state=TrialState.FAIL)

    def learn(self, observation: Observation | None) -> None:
        super().learn(observation)
        if observation and observation.transfer_noise:
            return  # it is in its own run's study
        known: dict[str, Any] = {"state": TrialState.FAIL}
        if observation:
            known["params"], known["user_attrs"] = self._parameters(observation), observation_record(observation)
            known["distributions"] = self._space(known["params"])
            if outcome(observation) == "finished":
                known |= {"state": TrialState.COMPLETE, "value": observation.loss}
        self.study.add_trial(optuna.trial.create_trial(**known))

    def _parameters(self, run: CandidateTrial | Observation) -> dict[str, Any]:
        """Returns the study's parameters that a run sets. Realising it may have dropped or zeroed some."""
        values = {**run.settings, SIZE: run.scale.params, TOKENS: run.scale.tokens}
        return {name: values[name] for name, each in self._distributions.items() if _holds(each, values.get(name))}

    def _space(self, parameters: dict[str, Any]) -> Distributions:
        return {name: self._distributions[name] for name in parameters}

    # The study calls the methods below.

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return self._space(self._proposed)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        return self._proposed

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name!r} is not a setting of this problem.")

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        """The trial's user attributes say what really ran."""
        if state == TrialState.PRUNED:
            super().withdraw(trial.number)
        elif trial.number in self._pending:
            super().tell(trial.number, _observation(trial, values[0] if values else None))


open_study = ScalingSampler


def _observation(trial: FrozenTrial, loss: float | None) -> Observation:
    ran = trial.user_attrs
    return Observation(Fidelity(**ran["scale"]), ran["settings"], ran["status"], loss, ran["cost"])


def _holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, FloatDistribution)
    return value is not None and bool(distribution.low <= value <= distribution.high)


def observation_record(observation: Observation) -> dict[str, Any]:
    scale, settings = observation.scale, observation.settings
    return {
        "scale": {"params": float(scale.params), "tokens": float(scale.tokens)},
        "settings": {name: each.item() if isinstance(each, np.generic) else each for name, each in settings.items()},
        "cost": float(observation.cost),
        "status": outcome(observation),
    }
