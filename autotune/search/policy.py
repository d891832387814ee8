"""The search policy: it runs the trial with the most expected gain for its cost, until none is worth its cost."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.search import reasons
from autotune.search.bayes.acquisition import Acquisition, expected_improvement
from autotune.search.bayes.candidates import CandidateTrial, affordable_scales, candidates, some_scales
from autotune.search.bayes.encoding import Encoder, Floats
from autotune.search.bayes.history import History, outcome
from autotune.search.bayes.recommend import FinalPlan, Recommender
from autotune.search.findings import Findings, findings
from autotune.search.problem import Fidelity, Observation, Prediction, Problem, Proposal, Recommendation, Stop
from autotune.space.values import Settings

_SCALES_FOR_FORECAST = 3
# The most of the allowance that is kept back for those scales.
_FORECAST_RESERVE = 0.25
_MOST_FAILURE_RISK, _MOST_DIVERGENCE_RISK = 0.5, 0.3
# Trials are ranked as if none cost less than this share of what is left, so that a large allowance
# goes on larger trials and not on thousands of tiny ones.
_SMALLEST_SHARE = 0.005
_NEGLIGIBLE_GAIN = 1e-7


class ScalingPolicy:
    """Proposes trials and recommends a final run. It reads no clock and no file."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._encoder = Encoder(problem)
        self._random = np.random.default_rng([seed % 2**64, 0])
        self._history = History(self._encoder, np.random.default_rng([seed % 2**64, 1]))
        self._pending: dict[int, CandidateTrial] = {}
        self._finished_scales: set[Fidelity] = set()
        self._next_number = 0
        self._openings = [self._users_own, self._formulas]
        self._opened_at: Fidelity | None = None
        self._picks = self._encoder.formula_picks

    def ask(self, spent: float, left: float, is_free: bool = False) -> Proposal | Stop | None:
        """Returns a trial that costs at most `left`, a `Stop`, or None to be asked again when a running trial ends.

        `spent` is what the search has used or reserved. A trial `is_free` if it takes nothing from the final run.
        """
        answer = self._opening(left) or self._choose(spent, left, is_free)
        if isinstance(answer, Stop):
            return None if self._pending else answer
        return self._propose(*answer)

    def confirm(self, scale: Fidelity, spent: float) -> Proposal | None:
        """Proposes the best recipe so far at this scale, to anchor the forecast. Returns None if it cannot run."""
        encoder = self._encoder
        best = Recommender(encoder, self._history, spent).best()
        for offsets in (best.offsets, encoder.formula_offsets):
            if (settings := encoder.realise(scale, best.picks, offsets)) is not None:
                trial = CandidateTrial(scale, settings, encoder.problem.cost(scale, settings))
                return self._propose(trial, reasons.for_confirmation(scale))
        return None

    def withdraw(self, number: int) -> None:
        """Ends a trial that was called off, which says nothing of its settings."""
        del self._pending[number]

    def _propose(self, trial: CandidateTrial, reason: str) -> Proposal:
        number, self._next_number = self._next_number, self._next_number + 1
        self._pending[number] = trial
        return Proposal(number, trial.scale, trial.settings, trial.cost, reason)

    def tell(self, number: int, observation: Observation) -> None:
        if number not in self._pending:
            raise ValueError(f"Trial {number} is not running: it was never asked for, or has been told.")
        self._record(self._pending.pop(number).scale, observation)

    def learn(self, observation: Observation | None) -> None:
        """Takes in a trial from before this search was opened. None stands for a trial that never ended."""
        if observation:
            self._record(observation.scale, observation)
            if not observation.transfer_noise:
                del self._openings[:]

    def _record(self, asked: Fidelity, observation: Observation) -> None:
        self._history.add(observation)
        noise = observation.transfer_noise
        if outcome(observation) == "finished" and (not noise or noise.tells_scale):
            self._finished_scales.add(asked)

    def recommend(self, spent: float) -> Recommendation:
        """Returns the best final run as things stand. Before any trial, that is the formula's recipe."""
        plan = Recommender(self._encoder, self._history, spent).best()
        return Recommendation(*plan.run, self.predict(*plan.run))

    def runners_up(self, spent: float) -> list[Recommendation]:
        """Returns what to fall back on, in turn, if the recommended run fails at full size."""
        plans = Recommender(self._encoder, self._history, spent).runners_up()
        return [Recommendation(*plan.run, self.predict(*plan.run)) for plan in plans]

    def predict(self, scale: Fidelity, settings: Settings) -> Prediction | None:
        return self._history.posterior.predict(self._encoder.points([(scale, settings)]))

    def explain(self, scale: Fidelity, settings: Settings, spent: float, stretch: float) -> Findings:
        """One of the search's own trials must have finished."""
        return findings(self._encoder, self._history, (scale, settings), spent, stretch)

    def _opening(self, left: float) -> tuple[CandidateTrial, str] | None:
        """The first trials are the user's own settings and then the formula's, at one scale so that they compare."""
        encoder = self._encoder
        while self._openings:
            settings_at = self._openings.pop(0)
            scales = affordable_scales(encoder, encoder.formula_picks, encoder.formula_offsets, left)
            for scale in sorted(scales, key=lambda scale: scale != self._opened_at):
                wanted, reason = settings_at(scale)
                settings = None if wanted is None else encoder.problem.realise(scale, wanted)
                if settings is not None and (cost := encoder.problem.cost(scale, settings)) <= left:
                    self._opened_at = scale
                    return CandidateTrial(scale, settings, cost), reason
        return None

    def _users_own(self, scale: Fidelity) -> tuple[Settings | None, str]:
        return self._encoder.problem.baseline(scale), reasons.for_baseline(scale)

    def _formulas(self, scale: Fidelity) -> tuple[Settings | None, str]:
        encoder = self._encoder
        settings = encoder.settings(scale, encoder.formula_picks, encoder.formula_offsets)
        return settings, reasons.first_trial(scale)

    def _choose(self, spent: float, left: float, is_free: bool) -> tuple[CandidateTrial, str] | Stop:
        if left <= 0:
            return Stop(reasons.NOTHING_AFFORDABLE)
        encoder, posterior = self._encoder, self._history.posterior
        recommender = Recommender(encoder, self._history, spent)
        best, rivals = recommender.best_choices(self._picks, rounds=1)
        self._picks = best.picks
        rivals, gaps = self._by_improvement(recommender, [best, *rivals])

        scales = affordable_scales(encoder, best.picks, best.offsets, left)
        seen = self._finished_scales | {trial.scale for trial in self._pending.values()}
        missing = [scale for scale in scales if scale not in seen][: max(_SCALES_FOR_FORECAST - len(seen), 0)]
        scales = list(dict.fromkeys(some_scales(scales, self._random) + missing))
        rival_picks = [rival.picks for rival in rivals]
        trials = candidates(encoder, posterior, scales, best.picks, rival_picks, self._random)
        trials = [trial for trial in trials if trial.cost <= left]
        if not trials:
            return Stop(reasons.NOTHING_AFFORDABLE)

        runs = [trial.run for trial in trials]
        reserve = _reserve(trials, missing, spent + left)
        acquisition = Acquisition(
            posterior,
            encoder.points([plan.run for plan in (best, *rivals)]),
            gaps,
            encoder.points([trial.run for trial in self._pending.values()]),
            encoder.points(runs),
            forecasts=len(seen) + len(missing) >= _SCALES_FOR_FORECAST and bool(reserve or not missing),
        )
        fails, diverges = self._history.failure_risk(runs), acquisition.diverges
        safe = fails < _MOST_FAILURE_RISK
        if not safe.any():
            return Stop(reasons.NOTHING_SAFE)
        safe &= diverges <= max(_MOST_DIVERGENCE_RISK, diverges[safe].min())
        costs = np.maximum([trial.cost for trial in trials], 1e-300)
        groups = [scales.index(trial.scale) for trial in trials]
        shares = acquisition.gains(costs, groups, left, safe * (1 - fails) * (1 - diverges))
        gains = shares.sum(axis=1)

        # The price is averaged over several trials' cost, since the final run's length moves in whole steps.
        price = 0.0 if is_free else recommender.price(best, min(left, max(float(costs.max()), spent / 4)))
        pays = safe & (gains > np.maximum(price * costs, _NEGLIGIBLE_GAIN))
        rates = gains / np.maximum(costs, _SMALLEST_SHARE * left if math.isfinite(left) else 0.0)
        unseen = np.array([trial.scale not in seen for trial in trials])
        choice = pays & (unseen | (costs <= left - reserve))
        if reserve and left - reserve < costs.min() * 2:
            choice &= np.array([trial.scale in missing for trial in trials])
        if choice.any():
            index = int(np.where(choice, rates, -1.0).argmax())
            return trials[index], reasons.for_gain(encoder, trials[index], best, rivals, shares[index])
        if missing and (safe & unseen).any():
            index = int(np.where(safe & unseen, gains - price * costs, -np.inf).argmax())
            return trials[index], reasons.for_forecast(trials[index].scale)
        index = int((gains / costs).argmax())
        if not price:
            return Stop(reasons.NOTHING_TO_LEARN)
        return Stop(reasons.not_worth_it(float(gains[index]), price * float(costs[index])))

    def _by_improvement(self, recommender: Recommender, plans: list[FinalPlan]) -> tuple[list[FinalPlan], Floats]:
        """Orders the rivals of the first plan by expected improvement, and says how far each is behind it."""
        risks = recommender.risks(plans)
        spreads = self._history.posterior.spread_against_first(self._encoder.points([each.run for each in plans]))
        gaps = (risks - risks[0])[1:]
        order = np.argsort(-expected_improvement(gaps, spreads[1:]), kind="stable")
        return [plans[1 + index] for index in order], gaps[order]


def _reserve(trials: Sequence[CandidateTrial], missing: Sequence[Fidelity], allowance: float) -> float:
    """Returns what to keep back for the scales that a forecast still lacks, if the allowance can spare it."""
    needed = sum(max((each.cost for each in trials if each.scale == scale), default=0.0) for scale in missing)
    return needed if needed <= _FORECAST_RESERVE * allowance else 0.0
