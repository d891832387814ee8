"""A Gaussian process over settings and training length, in which each trial's curve also departs by itself."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize

from autotune.search.curves.cube import Floats

# The medians of the hyperparameters' log-normal priors. The first five are variances: of what the settings do at every
# length, of what they do only early on, the same two for a trial's own departure, and of noise. The last is how long
# the early parts last.
_USUAL = np.log([0.7, 1.0, 0.05, 0.15, 0.003, 1.0])
_LAST_STEP = 0.02
_SPREAD, _LENGTHSCALE, _LENGTHSCALE_SPREAD = 0.8, 0.4, 0.7
_GROWTH_BETWEEN_FITS, _ITERATIONS = 1.2, 15


class Places(NamedTuple):
    """Points on the curves of trials."""

    features: Floats
    progress: Floats
    """From 0 at the shortest length to 1 at the longest."""
    trials: NDArray[np.int64]
    """Negative for settings that have not been tried."""

    def joined(self, other: "Places") -> "Places":
        return Places._make(map(np.concatenate, zip(self, other, strict=True)))


class CurveProcess:
    """The values should be about standard normal."""

    def __init__(self, groups: NDArray[np.int64]) -> None:
        """`groups` gives the parameter of each feature. Each parameter has a lengthscale."""
        self._groups, count = groups, len(set(groups))
        self._prior = np.concatenate([_USUAL, np.full(count, np.log(_LENGTHSCALE * np.sqrt(max(1, count))))])
        self._spreads = np.concatenate([np.full(len(_USUAL), _SPREAD), np.full(count, _LENGTHSCALE_SPREAD)])
        self._logs, self._fits = self._prior, 0
        self._next_fit = 4.0

    def condition(self, places: Places, values: Floats, pending: Places) -> None:
        """What is `pending` is taken to turn out as expected, so that the next trial looks elsewhere."""
        self._fits += 1
        if self._fits >= self._next_fit:
            self._next_fit = _GROWTH_BETWEEN_FITS * self._fits
            bounds = np.column_stack([self._prior - 4 * self._spreads, self._prior + 4 * self._spreads])
            options = {"maxiter": _ITERATIONS}
            self._logs = minimize(self._cost, self._logs, (places, values), jac=True, bounds=bounds, options=options).x
        self._places, known = places.joined(pending), len(values)
        covariance = self._parts(self._logs, self._places, self._places)[0]
        self._factor = np.linalg.cholesky(covariance + np.exp(self._logs[4]) * np.eye(len(covariance)))
        whitened = solve_triangular(self._factor[:known, :known], values, lower=True)
        self._whitened = np.concatenate([whitened, np.zeros(len(pending.trials))])

    def predict(self, places: Places) -> tuple[Floats, Floats]:
        """Returns the means and the standard deviations."""
        explained = self._explained(places)
        variance = self._along(places.progress, places.progress) - (explained**2).sum(axis=0)
        return self._whitened @ explained, np.sqrt(np.maximum(variance, 1e-9))

    def revisions(self, ends: Places, seen: Places) -> Floats:
        """For pairs of places on one curve, the standard deviation of what seeing one does to the other's mean."""
        of_ends, of_seen = self._explained(ends), self._explained(seen)
        covariance = self._along(ends.progress, seen.progress) - (of_ends * of_seen).sum(axis=0)
        variance = self._along(seen.progress, seen.progress) - (of_seen**2).sum(axis=0) + np.exp(self._logs[4])
        return np.asarray(np.maximum(np.abs(covariance) / np.sqrt(variance), 1e-9))

    def _explained(self, places: Places) -> Floats:
        covariance = self._parts(self._logs, self._places, places)[0]
        return np.asarray(solve_triangular(self._factor, covariance, lower=True, check_finite=False))

    def _along(self, one: Floats, other: Floats) -> Floats:
        """The prior covariance of two places on one curve."""
        lasting, changing, own_lasting, own_changing, _, memory = np.exp(self._logs[: len(_USUAL)])
        near = np.exp(-_apart(one, other) / memory)
        return np.asarray(lasting + own_lasting + (changing + own_changing) * near + _trend(one, other))

    def _parts(self, logs: Floats, one: Places, other: Places) -> tuple[Floats, ...]:
        """The covariance, and then the pieces of it that its gradient needs."""
        lasting, changing, own_lasting, own_changing, _, memory = np.exp(logs[: len(_USUAL)])
        left, right = (each.features / np.exp(logs[len(_USUAL) :])[self._groups] for each in (one, other))
        squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
        distance = np.sqrt(5 * np.maximum(squares, 0))
        decay = np.exp(-distance)
        alike = (1 + distance + distance**2 / 3) * decay  # Matérn 5/2
        apart = _apart(one.progress[:, None], other.progress) / memory
        near, same = np.exp(-apart), one.trials[:, None] == other.trials
        shared = lasting + changing * near
        covariance = alike * shared + same * (own_lasting + own_changing * near)
        covariance += _trend(one.progress[:, None], other.progress)
        return covariance, alike, near, same, apart, 5 / 3 * (1 + distance) * decay * shared, left

    def _cost(self, logs: Floats, places: Places, values: Floats) -> tuple[float, Floats]:
        """The negative log posterior of the hyperparameters, and its gradient."""
        covariance, alike, near, same, apart, by_distance, scaled = self._parts(logs, places, places)
        variances, identity = np.exp(logs[:5]), np.eye(len(values))
        factor = cho_factor(covariance + variances[4] * identity, lower=True)
        inverse = cho_solve(factor, identity)
        weights = inverse @ values
        outer = (inverse - np.outer(weights, weights)) / 2
        by_variance = [(outer * each).sum() for each in (alike, alike * near, same, same * near, identity)] * variances
        by_memory = (outer * (variances[1] * alike + variances[3] * same) * near * apart).sum()
        outer *= by_distance
        by_feature = 2 * (outer.sum(axis=1) @ scaled**2 - (scaled * (outer @ scaled)).sum(axis=0))
        gradient = np.concatenate([by_variance, [by_memory], np.bincount(self._groups, by_feature)])
        off = (logs - self._prior) / self._spreads
        cost = values @ weights / 2 + np.log(factor[0].diagonal()).sum() + off @ off / 2
        return float(cost), gradient + off / self._spreads


def _apart(one: Floats, other: Floats) -> Floats:
    """Seen backwards from its end, a curve is a random walk. This is -ln of how much of it two places share."""
    return np.asarray(-np.log(1 + _LAST_STEP - np.maximum(one, other)))


def _trend(one: Floats, other: Floats) -> Floats:
    """The covariance of the curve that all trials share."""
    return np.asarray(0.5 + 2 * one * other + 0.5 * one**4 * other**4)
