"""Loss against size, tokens and repeats: forecasts, and the best size for a budget."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from autotune.core.normal import Z90
from autotune.scaling.form import Anchor, Formula, Points, log_loss
from autotune.scaling.posterior import LawPosterior, fit_posterior
from autotune.scaling.prior import VAGUE, Prior, published_prior
from autotune.scaling.runs import Floats

# Fitting is cubic in the points, and neighbours add little.
_MOST_POINTS = 128
_DRAWS = 2000
_TOKENS_PER_PARAM = np.geomspace(1e5, 1e-2, 281)


@dataclass(frozen=True)
class CredibleInterval:
    """An estimate with its 90% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_log(cls, mean: float, deviation: float) -> "CredibleInterval":
        return cls(*(float(np.exp(mean + z * deviation)) for z in (0, -Z90, Z90)))


@dataclass(frozen=True)
class LossLaw:
    """The fits under an informed and a vague prior, each weighted by how well it explains the table."""

    fits: tuple[LawPosterior, ...]
    weights: Floats
    drift: float

    @property
    def likeliest(self) -> LawPosterior:
        return self.fits[int(np.argmax(self.weights))]

    @property
    def formula(self) -> Formula:
        return Formula.of(self.likeliest.coefficients, self._centred_anchor)

    def trend(self, points: Points) -> Floats:
        """The formula's loss, without the local correction that forecasts add."""
        return np.exp(log_loss(self.likeliest.coefficients, self._centred_anchor, points)).ravel()

    @property
    def _centred_anchor(self) -> Anchor:
        """Forecasts let their correction carry part of the level. The formula must stand alone."""
        anchor = self.likeliest.curve.anchor
        return replace(anchor, loss=anchor.loss * np.exp(self.likeliest.median_residual))

    def log_forecast(self, points: Points) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each run's log loss."""
        means, variances = np.array([fit.predict(points) for fit in self.fits]).swapaxes(0, 1)
        mean = self.weights @ means
        beyond = np.maximum(np.log(points.flops / self.likeliest.points.flops.max()), 0)
        return mean, np.sqrt(self.weights @ (variances + (means - mean) ** 2) + (self.drift * beyond) ** 2)

    def forecast(self, points: Points, extra_deviation: float = 0.0) -> list[CredibleInterval]:
        means, deviations = self.log_forecast(points)
        return list(map(CredibleInterval.from_log, means, np.hypot(deviations, extra_deviation)))

    def best_size(self, flops: float) -> CredibleInterval:
        """The parameters that give the lowest loss for 6 x params x tokens = `flops`, on fresh data."""
        sizes = np.sqrt(flops / 6 / _TOKENS_PER_PARAM)
        points = Points.of(sizes, flops / 6 / sizes)
        random = np.random.default_rng(0)
        draws = [
            random.multivariate_normal(*fit.joint(points), count, method="eigh", check_valid="ignore")
            for fit, count in zip(self.fits, np.round(self.weights * _DRAWS).astype(int), strict=True)
        ]
        best = sizes[np.argmin(np.vstack(draws), axis=1)]
        return CredibleInterval(*map(float, np.quantile(best, [0.5, 0.05, 0.95])))


def fit_loss_law(points: Points, loss: Floats, prior: Prior | None = None) -> LossLaw:
    """The law through one tuned loss per point."""
    kept = spread_out(points)
    informed = (prior or published_prior()).for_sizes_up_to(points.params.max())
    priors = (informed, replace(VAGUE, tilt=informed.tilt))
    fits = tuple(fit_posterior(points[kept], loss[kept], each) for each in priors)
    return LossLaw(fits, softmax([fit.log_evidence for fit in fits]), informed.drift)


def spread_out(points: Points) -> list[int]:
    """Picks well-spread runs: the largest, and then each time the one farthest from those already picked."""
    if len(points) <= _MOST_POINTS:
        return list(range(len(points)))
    logs = points.logs
    kept, distance = [int(np.argmax(points.flops))], np.full(len(points), np.inf)
    while len(kept) < _MOST_POINTS:
        distance = np.minimum(distance, np.sum((logs - logs[kept[-1]]) ** 2, axis=1))
        kept.append(int(np.argmax(distance)))
    return kept
