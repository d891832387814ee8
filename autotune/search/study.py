"""The search as an Optuna study, which optuna-dashboard can open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import Trial, TrialState

from autotune.search.history import outcome
from autotune.search.problem import (
    Observation,
    Policy,
    Prediction,
    Problem,
    Proposal,
    Recommendation,
    Scale,
    Settings,
    Stop,
)
from autotune.search.sampler import ScalingSampler

STUDY_NAME = "autotune"


def open_study(problem: Problem, journal: Path | None, seed: int) -> Policy:
    """A search kept in `journal`, or in memory. It goes on from the trials that the journal holds."""
    return StudySearch(problem, journal, seed)


class StudySearch:
    def __init__(self, problem: Problem, journal: Path | None, seed: int) -> None:
        self._sampler = ScalingSampler(problem, seed)
        self._running: dict[int, Trial] = {}
        with quiet_optuna():
            self.study = optuna.create_study(
                study_name=STUDY_NAME,
                storage=_storage(journal) if journal else None,
                sampler=self._sampler,
                direction="minimize",
                load_if_exists=True,
            )
        self._recall(journal)

    def _recall(self, journal: Path | None) -> None:
        for trial in self.study.get_trials(deepcopy=False):
            notes = trial.user_attrs
            if trial.state == TrialState.RUNNING and journal:
                # Its process is gone. That says nothing of its settings, so the policy is not told.
                optuna.load_study(study_name=STUDY_NAME, storage=_storage(journal)).tell(
                    trial.number, state=TrialState.FAIL
                )
            elif "status" in notes:
                scale = Scale(**notes["scale"])
                ended = Observation(scale, notes["settings"], notes["status"], trial.value, notes["cost"])
                self._sampler.policy.learn(ended)

    def ask(self, spent: float, left: float) -> Proposal | Stop | None:
        answer = self._sampler.prepare(spent, left)
        if isinstance(answer, Stop):
            self.study.set_user_attr("stop_reason", answer.reason)
        return self._begin(answer) if isinstance(answer, Proposal) else answer

    def rehearse(self, scale: Scale, spent: float) -> Proposal | None:
        proposal = self._sampler.prepare_rehearsal(scale, spent)
        return self._begin(proposal) if proposal else None

    def _begin(self, proposal: Proposal) -> Proposal:
        trial = self.study.ask(self._sampler.space(proposal))
        trial.set_user_attr("reason", proposal.reason)
        trial.set_user_attr("predicted_cost", float(proposal.cost))
        self._running[trial.number] = trial
        return replace(proposal, number=trial.number)

    def withdraw(self, number: int) -> None:
        with quiet_optuna():
            self.study.tell(self._running.pop(number), state=TrialState.PRUNED)

    def tell(self, number: int, observation: Observation) -> None:
        if number not in self._running:
            raise ValueError(f"Trial {number} is not running: it was never asked for, or has been told.")
        trial, status, scale = self._running.pop(number), outcome(observation), observation.scale
        settings = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in observation.settings.items()
        }
        trial.set_user_attr("scale", {"params": float(scale.params), "tokens": float(scale.tokens)})
        trial.set_user_attr("settings", settings)
        trial.set_user_attr("cost", float(observation.cost))
        trial.set_user_attr("status", status)
        if status == "finished":
            self.study.tell(trial, observation.loss)
        else:
            self.study.tell(trial, state=TrialState.FAIL)

    def recommend(self, spent: float) -> Recommendation:
        return self._sampler.policy.recommend(spent)

    def predict(self, scale: Scale, settings: Settings) -> Prediction | None:
        return self._sampler.policy.predict(scale, settings)


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Hold back Optuna's announcements, and leave a caller's own verbosity as it was."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _storage(journal: Path) -> JournalStorage:
    journal.parent.mkdir(parents=True, exist_ok=True)
    # The default lock is a symbolic link, which not every shared file system has.
    return JournalStorage(JournalFileBackend(str(journal), JournalFileOpenLock(str(journal))))
