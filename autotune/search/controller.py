"""Between the policy and whatever runs its trials: makes jobs, keeps the ledger, and learns from outcomes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.core.errors import RunError
from autotune.core.ledger import Ledger
from autotune.cost.flops import Workload, job_flops
from autotune.recipe.job import Job, Outcome
from autotune.recipe.model import Forecast, Recipe
from autotune.search.ladder import Ladder
from autotune.search.planner import Planner
from autotune.search.problem import Observation, Policy, Proposal, Recommendation, Scale, Settings, Stop

GRACE_SECONDS = 0.7
"""Between the moment a trial must wind up and the moment it is killed."""
_DEARER_THAN_PREDICTED = 1.1
_MOST_FAILURES_BEFORE_A_SUCCESS = 6
_FEWEST_USEFUL_STEPS = 8
# How far a small validation subset may stand from the whole split, when no trial could afford both.
_UNCHECKED_SUBSET_ERROR = 0.03


@dataclass(frozen=True)
class Trial:
    name: str
    job: Job
    proposal: Proposal


class Controller:
    def __init__(
        self,
        policy: Policy,
        ladder: Ladder,
        planner: Planner,
        ledger: Ledger,
        allowance: float,
        on_result: Callable[[Trial, Outcome], None] = lambda *_: None,
    ) -> None:
        self._policy, self._ladder, self._planner, self._ledger = policy, ladder, planner, ledger
        self._on_result = on_result
        self._began, self._allowance = ledger.spent, allowance
        self.deadline = time.monotonic() + allowance if planner.timed else None
        self.stop_reason: str | None = None
        self.finished = 0
        self.failures: list[Outcome] = []
        self.best: float | None = None
        self._running: dict[str, Trial] = {}
        self._awaiting_result = False
        self._whole_over_subset: tuple[float, float] | None = None

    @property
    def spent(self) -> float:
        return self._ledger.committed - self._began

    def next_trial(self) -> Trial | None:
        """None means stop if `stop_reason` is set, and otherwise to ask again after a result."""
        if self.stop_reason or self._awaiting_result:
            return None
        left = self._allowance - self.spent - (GRACE_SECONDS if self._planner.timed else 0.0)
        answer = self._policy.ask(self.spent, self._ladder.limit(max(0.0, left - self._ladder.rehearsal_cost)))
        if isinstance(answer, Proposal) and (trial := self._launch(answer, left)):
            return trial
        if self._running:
            self._awaiting_result = True
            return None
        self._stop(answer.reason if isinstance(answer, Stop) else "The search's allowance is spent.")
        return self._rehearse(left) if self.finished else None

    def _rehearse(self, left: float) -> Trial | None:
        scale = self._ladder.rehearsal_scale(min(self._ladder.rehearsal_cost, left) / _DEARER_THAN_PREDICTED)
        proposal = self._policy.rehearse(scale, self.spent) if scale else None
        return self._launch(proposal, left) if proposal else None

    def _launch(self, proposal: Proposal, left: float) -> Trial | None:
        planner, ladder, scale = self._planner, self._ladder, proposal.scale
        recipe = planner.recipe(ladder.shape(scale), scale.tokens, proposal.settings, ladder.system(scale))
        if recipe is None:
            raise RunError(f"The search proposed settings that cannot run: {dict(proposal.settings)}")
        job = Job(recipe, planner.store.folder, scorings=ladder.scorings(scale))
        flops = job_flops(job, planner.store)
        if not planner.timed and flops > left:
            self._policy.withdraw(proposal.number)
            return None
        trial = self._running[f"trial-{proposal.number}"] = Trial(f"trial-{proposal.number}", job, proposal)
        self._ledger.reserve(trial.name, flops, reason=proposal.reason, recipe=recipe.model_dump(mode="json"))
        return trial

    def _stop(self, reason: str) -> None:
        self.stop_reason = reason
        self._ledger.journal.append("search stopped", reason=reason)

    def report(self, name: str, outcome: Outcome) -> None:
        trial, planner = self._running.pop(name), self._planner
        recipe, self._awaiting_result = trial.job.recipe, False
        if outcome.status == "finished" and outcome.steps < min(recipe.steps, _FEWEST_USEFUL_STEPS):
            outcome = Outcome("out_of_time", "the search's time ran out", outcome.steps, outcome.flops)
        self._ledger.settle(name, outcome.flops, **outcome.record())
        if outcome.step_seconds:
            planner.speed.observe(Workload.of(recipe), outcome.step_seconds, outcome.steps)
        scale, loss = trial.proposal.scale, outcome.scores.get("subset")
        if loss is not None:
            self.finished += 1
            self.best = min(loss, self.best or loss)
            if outcome.steps < recipe.steps:
                scale = Scale(scale.params, outcome.steps * recipe.batch_tokens)
            if whole := outcome.scores.get("validation"):
                # The best model's ratio is the nearest to the final model's.
                self._whole_over_subset = min((whole, whole / loss), self._whole_over_subset or (whole + 1, 0))
        elif outcome.status != "out_of_time":
            self.failures.append(outcome)
        if planner.timed:
            cost = outcome.seconds * recipe.layout.dp / planner.devices.workers
        else:
            cost = outcome.flops or trial.proposal.cost
        if outcome.status == "out_of_time":
            self._policy.withdraw(trial.proposal.number)
        else:
            seen = Observation(scale, trial.proposal.settings, outcome.status, loss, cost)
            self._policy.tell(trial.proposal.number, seen)
        if not self.finished and len(self.failures) >= _MOST_FAILURES_BEFORE_A_SUCCESS:
            self._stop("No trial has worked.")
        self._on_result(trial, outcome)

    def require_a_success(self) -> None:
        if self.failures and not self.finished:
            last = self.failures[-1]
            how = last.status.replace("_", " ")
            raise RunError(f"All {len(self.failures)} trials failed. The last ({how}): {last.error}")

    def recommend(self) -> Recommendation:
        return self._policy.recommend(self.spent)

    def forecast(self, scale: Scale, settings: Settings) -> Forecast | None:
        """On the whole validation split; the policy knows only the subset that trials score."""
        prediction = self._policy.predict(scale, settings)
        if prediction is None:
            return None
        ratio, doubt = (self._whole_over_subset[1], 0.0) if self._whole_over_subset else (1.0, _UNCHECKED_SUBSET_ERROR)
        value, low, high = (
            round(each * ratio, 4)
            for each in (prediction.value, prediction.low * (1 - doubt), prediction.high * (1 + doubt))
        )
        return Forecast(value=value, low=low, high=high)

    def forecast_for(self, recipe: Recipe, chosen: Settings) -> Forecast | None:
        """For a recipe made from recommended settings, which rounding may have moved."""
        settings = {name: getattr(recipe, name, value) for name, value in chosen.items()}
        return self.forecast(Scale(recipe.model.params, recipe.tokens or 1), settings)
