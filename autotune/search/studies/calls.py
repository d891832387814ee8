"""The study of a script's trials. With the user's own sampler or pruner, it also makes the decisions."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import Trial, TrialState

from autotune.core.errors import InputError
from autotune.journal.calls import CUT_SHORT, FAILED, CallHistory, CallRecord
from autotune.script.output import name_of
from autotune.search.curves.policy import CallProposal, CurvePolicy
from autotune.search.studies.distributions import distribution_of
from autotune.search.studies.log import new_study, quiet_optuna
from autotune.space.domains import Range
from autotune.space.script_space import ScriptSpace
from autotune.space.values import Value

_MOST_REFUSED = 200


def check_own(sampler: object, pruner: object) -> None:
    kinds = {"sampler": (sampler, optuna.samplers.BaseSampler), "pruner": (pruner, optuna.pruners.BasePruner)}
    for name, (given, kind) in kinds.items():
        if not isinstance(given, kind | None):
            raise InputError(f"{name} is {given!r}. Give an instance of one of optuna.{name}s.")


class CallStudy:
    """A trial that waits for more training is RUNNING, and becomes PRUNED if it never gets it."""

    def __init__(self, path: Path, history: CallHistory, space: ScriptSpace, sampler: Any, pruner: Any) -> None:
        goal, self._history, self._space = history.goal, history, space
        self._distributions = {name: distribution_of(each) for name, each in space.searched.items()}
        self._study = new_study(path, name_of(goal.metric), goal.maximizes, sampler=sampler, pruner=pruner)
        self._open: dict[int, Trial] = {}
        self._steps: dict[int, int] = {}
        self._suggested: Trial | None = None
        self._is_exhausted = False
        for call in history.calls:
            self.begin(call)
            self.end(call)

    def suggest(self) -> dict[str, Value] | None:
        """Asks the user's sampler. Returns None once it has no more, as a grid may not."""
        for _ in range(_MOST_REFUSED):
            if self._is_exhausted:
                break
            with quiet_optuna():
                trial = self._study.ask(self._distributions)
            # Optuna's own values are kept, unless the space has steps that its distribution lacks.
            stepped = {
                name: each for name, each in self._space.searched.items() if isinstance(each, Range) and each.step
            }
            rounded = {name: each.nearest(trial.params[name]) for name, each in stepped.items()}
            if (settings := self._space.realise(trial.params | rounded)) is not None:
                self._suggested = trial
                return settings
            self._tell(trial, TrialState.FAIL)
        return None

    def begin(self, call: CallRecord) -> None:
        if call is not self._history.trials[call.trial][0]:
            return
        used = {name: each for name, each in self._distributions.items() if name in call.settings}
        with quiet_optuna():
            if not self._suggested:
                self._study.enqueue_trial({name: call.settings[name] for name in used})
            trial = self._open[call.trial] = self._suggested or self._study.ask(used)
        self._suggested = None
        trial.set_user_attr("name", call.name)
        trial.set_user_attr("reason", call.reason)

    def observe(self, call: CallRecord) -> None:
        """A step is a reading's number in a call that trains from the start. A step that has a value keeps it."""
        first, before = self._history.trials[call.trial][0], 0
        if call.start and first.status == "finished":  # counted from its end, it needs no guess at whether it resumed
            per_unit = first.count / first.length
            is_whole, skipped = call.status == "finished", call.length - self._history.trained(call)
            before = round(call.length * per_unit - call.count if is_whole else skipped * per_unit)
        for number, _, value in call.readings:
            if before + number > self._steps.get(call.trial, 0) and call.trial in self._open:
                self._steps[call.trial] = before + number
                self._open[call.trial].report(value, before + number)

    def should_prune(self, call: CallRecord) -> bool:
        self.observe(call)
        return call.trial in self._open and self._open[call.trial].should_prune()

    def end(self, call: CallRecord) -> None:
        self.observe(call)
        goal = self._history.goal
        if not (trial := self._open.get(call.trial)) or call.status in CUT_SHORT:
            return
        if goal.length.name:
            trial.set_user_attr(goal.length.name, call.length)
        for name, value in call.others.items():
            trial.set_user_attr(name, value if math.isfinite(value) else None)
        if not call.refused_its_folder and (call.status != "finished" or call.length == goal.length.full):
            best = next(iter(self._history.ranked(self._history.finished)), call)
            closing = best if best.trial == call.trial else call  # a shorter call may have been the better
            self._close(closing, closing.status == "finished")

    def close(self, best: CallRecord | None, reason: str) -> None:
        """The `best` is complete whatever its length, so that it is Optuna's best trial too."""
        for trial in list(self._open):
            is_best = bool(best and best.trial == trial)
            self._close(best if best and is_best else self._history.trials[trial][-1], is_best)
        self._study.set_user_attr("stop_reason", reason)

    def _close(self, call: CallRecord, is_complete: bool) -> None:
        trial = self._open.pop(call.trial)
        for each in self._history.goal.requirements if is_complete else ():
            excess = each.excess(call.others.get(each.name, math.nan))
            with quiet_optuna():
                trial.set_constraint(str(each), math.inf if math.isnan(excess) else excess)
        if is_complete:
            self._tell(trial, TrialState.COMPLETE, call.score)
        else:
            has_failed = call.status in FAILED or call.trial not in self._steps
            self._tell(trial, TrialState.FAIL if has_failed else TrialState.PRUNED)

    def _tell(self, trial: Trial, state: TrialState, value: float | None = None) -> None:
        """A sampler that has run out calls `Study.stop`, which raises outside `optimize`."""
        was_exhausted, self._is_exhausted = self._is_exhausted, True
        with quiet_optuna(), suppress(RuntimeError):
            self._study.tell(trial, value, state)
            self._is_exhausted = was_exhausted


class OptunaPolicy:
    """Whole runs, chosen by the user's sampler and stopped by their pruner. Our own stand in for either."""

    def __init__(self, study: CallStudy, own: CurvePolicy, history: CallHistory, samples: bool, prunes: bool) -> None:
        self._study, self._own, self._history, self._samples, self._prunes = study, own, history, samples, prunes

    def ask(self, left: float) -> CallProposal | None:
        """Our own policy says whether there is time for another run."""
        proposal = self._own.ask(left)
        if not (proposal and self._samples) or proposal.trial in self._history.trials:
            return proposal
        if (settings := self._study.suggest()) is None:
            return None
        return CallProposal(proposal.trial, settings, proposal.length, "Your sampler chose these settings.")

    def is_hopeless(self, call: CallRecord) -> bool:
        return self._study.should_prune(call) if self._prunes else self._own.is_hopeless(call)
