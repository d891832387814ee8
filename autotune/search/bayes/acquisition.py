"""The acquisition function: how much a trial is expected to lower the final run's ln(loss).

A trial can answer three kinds of question: where each hyperparameter is best, whether each rival option beats the
present one, and what loss to forecast. Trials and answers are taken to be jointly Gaussian.
"""

import math
from collections.abc import Sequence

import numpy as np

from autotune.core.normal import excess_over
from autotune.search.bayes.encoding import EncodedRuns, Floats
from autotune.search.bayes.posterior import Posterior

# Narrowing the forecast by 1% counts as much as lowering the loss by this many per cent.
_FORECAST_WEIGHT = 0.04

# Tabulated, because numpy has no error function.
_GAPS = np.linspace(0.0, 6.0, 121)
_IMPROVEMENTS = np.array([*map(excess_over, _GAPS)])


def expected_improvement(gaps: Floats, spreads: Floats) -> Floats:
    """The expected improvement of decisions that lead by `gaps`, from evidence with these standard deviations."""
    spreads = np.maximum(spreads, 1e-12)
    return np.asarray(spreads * np.interp(np.abs(gaps) / spreads, _GAPS, _IMPROVEMENTS, right=0.0))


class Acquisition:
    def __init__(
        self,
        posterior: Posterior,
        finals: EncodedRuns,
        gaps: Floats,
        pending: EncodedRuns,
        trials: EncodedRuns,
        forecasts: bool,
    ) -> None:
        """`finals` is the best final run followed by its rivals, which trail it by `gaps`."""
        points = finals.joined(pending, trials)
        predictive = posterior.predictive(points)
        best = finals.take(slice(1))
        self._curvatures, self._gaps = posterior.curvatures(best)[0], gaps
        self._forecast_weight = _FORECAST_WEIGHT * forecasts
        numerics = len(self._curvatures)

        samples = np.hstack([posterior.centres(best)[:, 0], predictive.samples])
        samples -= samples.mean(axis=0)
        covariance = samples.T @ samples / len(samples)
        covariance[numerics:, numerics:] += posterior.effects_covariance(points)
        links = posterior.centre_uncertainty(points)[1]
        covariance[:numerics, numerics:] += links
        covariance[numerics:, :numerics] += links.T
        questions = numerics + len(finals)
        runs = np.arange(questions, len(covariance))
        covariance[runs, runs] += posterior.noise(points, predictive.excess)[len(finals) :]
        # Condition on the running trials, as if their results were known.
        for run in runs[: len(pending)]:
            covariance -= np.outer(covariance[run], covariance[run] / covariance[run, run])

        first = questions + len(pending)
        links = covariance[:questions, first:]
        self._links = np.vstack([links[:numerics], links[numerics + 1 :] - links[numerics], links[numerics]]).T
        self._forecast_variance = covariance[numerics, numerics]
        self._covariance = covariance[first:, first:]
        self.diverges = predictive.diverges[len(finals) + len(pending) :]

    def gains(self, costs: Floats, groups: Sequence[int], left: float, succeeds: Floats) -> Floats:
        """Returns the gains in ln(loss), by trial and question: the hyperparameters, the rivals, and the forecast.

        A single trial at a new scale says little, since the loss to expect there is itself uncertain. So each is also
        valued in a pair with every other of its group, if `left` can pay for both, and gets its share by cost.
        """
        variances = self._covariance.diagonal()
        shares = self._gain_of(self._links**2 / variances[:, None]) * succeeds[:, None]

        together = np.equal.outer(groups, groups) & (np.add.outer(costs, costs) <= left)
        first, second = np.nonzero(np.triu(together, 1))
        slope = self._covariance[first, second] / variances[first]
        news = self._links[second] - slope[:, None] * self._links[first]
        surprise = np.maximum(variances[second] - slope**2 * variances[first], 1e-12)
        settled = self._links[first] ** 2 / variances[first, None] + news**2 / surprise[:, None]
        per_cost = succeeds[first] * succeeds[second] / (costs[first] + costs[second])
        rates = self._gain_of(settled) * per_cost[:, None]
        totals = rates.sum(axis=1)
        alone = shares.sum(axis=1) / costs
        # Of a pair, the one that is worth more by itself goes first.
        leaders = np.where(alone[first] >= alone[second], first, second)
        order = np.argsort(-totals, kind="stable")
        trials, positions = np.unique(leaders[order], return_index=True)
        pairs = order[positions]
        better = totals[pairs] > alone[trials]
        shares[trials[better]] = rates[pairs[better]] * costs[trials[better], None]
        return np.asarray(shares)

    def _gain_of(self, settled: Floats) -> Floats:
        """Converts the variance that is removed from each question into a gain in ln(loss)."""
        numerics = len(self._curvatures)
        spread_left = np.sqrt(np.maximum(self._forecast_variance - settled[:, -1:], 0.0))
        return np.hstack(
            [
                self._curvatures * settled[:, :numerics],
                expected_improvement(self._gaps, np.sqrt(settled[:, numerics:-1])),
                self._forecast_weight * (math.sqrt(self._forecast_variance) - spread_left),
            ]
        )
