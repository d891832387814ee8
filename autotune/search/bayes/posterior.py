"""The posterior over ln(loss) at every scale and setting, given the trials so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.core.normal import Z90
from autotune.search.bayes.encoding import EncodedRuns, Encoder, Floats, Ints, Mask
from autotune.search.bayes.gp import LinearEffects
from autotune.search.bayes.likelihood import DIVERGED_GAP, Likelihood
from autotune.search.bayes.mean_function import MeanFunction
from autotune.search.bayes.smc import largest_step, normalised, temper
from autotune.search.problem import Prediction, TransferNoise

# The number of particles is what a fixed amount of work allows. Fewer runs leave a wider posterior, which needs more.
_WORK, _FEWEST_PARTICLES, _MOST_PARTICLES = 180_000, 400, 2000
# More runs than this add time and little knowledge, so only the most informative are kept.
_MOST_RUNS = 100
# The penalty's shape is a guess, so a run with a larger penalty is predicted less exactly.
_PENALTY_ERROR = 0.12
# Noise is a Student's t with this many degrees of freedom.
_FREEDOM = 4.0
# The error of any law beyond the runs it has seen: a share of the fall in ln(loss) that it foresees,
# and so much per e-fold of compute.
_ERROR_OF_FALL, _ERROR_OF_REACH = 0.07, 0.003


@dataclass(frozen=True)
class Predictive:
    """Some runs' ln(loss) under each hypothesis, before the uncertainty of the Gaussian effects."""

    samples: Floats
    excess: Floats
    """The expected part of ln(loss) that is due to hyperparameters being off their best."""
    diverges: Floats


class Posterior:
    def __init__(self, encoder: Encoder, random: np.random.Generator) -> None:
        self._random = random
        self._mean, self._effects = MeanFunction(encoder), LinearEffects(encoder)
        self._major, self._minor = encoder.major, encoder.minor
        self._particles = self._mean.draw(self._particle_count(0), random)
        nothing = encoder.points([])
        self._adopt(Likelihood(self._mean, self._effects, nothing, np.zeros(0), np.zeros(0)))

    @property
    def finished(self) -> EncodedRuns:
        """The runs whose losses the posterior is conditioned on."""
        return self._likelihood.finished

    def update(self, points: EncodedRuns, log_losses: Floats) -> Mask:
        """Conditions on all the trials so far. The loss is NaN for those that diverged.

        Returns which runs diverged, including those that finished far behind their peers.
        """
        behind = np.zeros(len(points))
        for peers in (points.is_own, ~points.is_own):
            behind[peers] = self._behind_peers(points.take(peers), log_losses[peers]) if peers.any() else 0.0
        log_losses = np.where(behind > DIVERGED_GAP, np.nan, log_losses)
        diverged = np.isnan(log_losses)
        kept = _most_informative(points, np.where(diverged, np.nan, behind))
        count = min(self._particle_count(len(kept)), len(self._particles))
        self._particles = self._particles[np.linspace(0, len(self._particles) - 1, count).astype(int)]
        points, log_losses = points.take(kept), log_losses[kept]
        before = self._likelihood.log_likelihood
        likelihood = self._weigh(points, log_losses, np.nan_to_num(behind[kept]))
        self._particles = temper(self._particles, self._mean.log_prior, before, likelihood.log_likelihood, self._random)
        self._adopt(likelihood)
        return diverged

    def _particle_count(self, runs: int) -> int:
        affordable = _WORK // ((len(self._major) + 1) * (runs + 35))
        return min(max(affordable, _FEWEST_PARTICLES), _MOST_PARTICLES) // 2 * 2

    def _adopt(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._dual_weights = likelihood.dual_weights(self._particles)
        self._noise_factor = float(self._mean.noise_factor(self._particles).mean())
        self._whitener = likelihood.whitener(self._noise_factor)

    def _behind_peers(self, points: EncodedRuns, log_losses: Floats) -> Floats:
        """Returns how far each run is behind the best, after a generous allowance for differences in scale."""
        scales, group = np.unique(np.stack([points.size, points.tokens], 1), axis=0, return_inverse=True)
        values = log_losses - self._effects.mean(points)
        best = np.full(len(scales), np.inf)
        np.fmin.at(best, group.ravel(), values)
        # No law falls faster than this with size or tokens, and none rises so fast with size.
        gaps = scales[None, :, :] - scales[:, None, :]
        allowed = (0.25 * np.maximum(gaps, 0) + 0.05 * np.maximum(-gaps, 0)).sum(axis=2)
        return np.asarray(values - (best + allowed).min(axis=1)[group.ravel()])

    def _weigh(self, points: EncodedRuns, log_losses: Floats, behind: Floats) -> Likelihood:
        """Gives each run its noise, which is larger for a run with a high penalty and for an outlier.

        Both depend on the new posterior, so the present particles are reweighted to stand in for it.
        """
        stable = ~np.isnan(log_losses)
        penalties = self._mean.penalty(self._particles, points)[0]
        factors = self._mean.noise_factor(self._particles)
        before = self._likelihood.log_likelihood(self._particles)
        noise = self._variance(points, np.maximum(penalties.mean(axis=0), behind))
        for _ in range(3):
            likelihood = Likelihood(self._mean, self._effects, points, log_losses, noise)
            ratio = likelihood.log_likelihood(self._particles) - before
            weights = normalised(largest_step(ratio, 1.0, kept_share=0.03) * ratio)
            factor = float(weights @ factors)
            errors = likelihood.dual_weights(self._particles) * likelihood.noise * factors[:, None]
            explained = (likelihood.whitener(factor) ** 2).sum(axis=1) * factor * likelihood.noise
            squares = (weights @ errors**2) / factor + likelihood.noise * (1 - explained)
            noise = self._variance(points, np.maximum(weights @ penalties, behind))
            noise[stable] = np.maximum(noise[stable], (_FREEDOM * noise[stable] + squares) / (_FREEDOM + 1))
        return Likelihood(self._mean, self._effects, points, log_losses, noise)

    def _variance(self, points: EncodedRuns, excess: Floats) -> Floats:
        return self._effects.seed_noise(points) ** 2 + (_PENALTY_ERROR * excess) ** 2

    def noise(self, points: EncodedRuns, excess: Floats) -> Floats:
        """The variance of one more run's ln(loss) about its expected value."""
        return self._noise_factor * self._variance(points, excess)

    def predictive(self, points: EncodedRuns) -> Predictive:
        excess, diverges = self._mean.penalty(self._particles, points)
        samples = self._dual_weights @ self._effects.covariance(self.finished, points)
        samples += self._mean.law(self._particles, points) + excess
        samples += self._effects.mean(points) + self._likelihood.level
        return Predictive(samples, excess.mean(axis=0).astype(float), diverges.mean(axis=0).astype(float))

    def effects_covariance(self, points: EncodedRuns) -> Floats:
        """The uncertainty that the predictive samples leave out."""
        explained = self._effects.covariance(points, self.finished) @ self._whitener
        return np.asarray(self._effects.covariance(points, points) - explained @ explained.T)

    def spread_against_first(self, points: EncodedRuns) -> Floats:
        """The standard deviation of each run's difference from the first, as far as it is due to the effects."""
        covariance = self.effects_covariance(points)
        return np.asarray(np.sqrt(np.maximum(covariance[0, 0] + covariance.diagonal() - 2 * covariance[0], 0.0)))

    def centres(self, points: EncodedRuns) -> Floats:
        """Returns the best offsets, indexed by hypothesis, run and hyperparameter."""
        major = self._mean.centres(self._particles, points)
        minor = self._dual_weights @ self._effects.centre_covariance(self.finished)
        shape = (len(self._particles), len(points))
        return self._stacked(major, [each[:, None] for each in minor.T], shape).transpose(1, 2, 0)

    def mean_centres(self, points: EncodedRuns) -> Floats:
        """Returns the expected best offsets, indexed by run and hyperparameter."""
        major = [each.mean(axis=0, dtype=float) for each in self._mean.centres(self._particles, points)]
        minor = self._dual_weights.mean(axis=0) @ self._effects.centre_covariance(self.finished)
        return self._stacked(major, minor, (len(points),)).T

    def centre_uncertainty(self, points: EncodedRuns) -> tuple[Floats, Floats]:
        """What `centres` leaves out: each best offset's variance, and its covariance with each run's ln(loss)."""
        effects = self._effects
        explained = effects.centre_covariance(self.finished).T @ self._whitener
        of_runs = effects.covariance(points, self.finished) @ self._whitener
        variances = np.maximum(effects.minor_spreads**2 - (explained**2).sum(axis=1), 0.0)
        covariance = effects.centre_covariance(points).T - explained @ of_runs.T
        none = np.zeros(len(self._major))
        return self._stacked(none, variances, ()), self._stacked(none, covariance, (len(points),))

    def curvatures(self, points: EncodedRuns) -> Floats:
        """Returns the expected curvatures, indexed by run and hyperparameter."""
        major = [each.mean(axis=0) for each in self._mean.curvatures(self._particles, points)]
        return self._stacked(major, self._effects.minor_curvatures, (len(points),)).T

    def _stacked(self, major: Iterable[Any], minor: Iterable[Any], shape: tuple[int, ...]) -> Floats:
        """Puts values of the major and the minor hyperparameters in the problem's order, along the first axis."""
        stacked = np.empty((len(self._major) + len(self._minor), *shape))
        for at, values in zip(self._major + self._minor, (*major, *minor), strict=True):
            stacked[at] = values
        return stacked

    def law(self, points: EncodedRuns) -> Floats:
        """The expected ln(loss) with the best hyperparameters, relative to that of the formula's final run."""
        return np.asarray(self._mean.law(self._particles, points).mean(axis=0, dtype=float))

    def predict(self, point: EncodedRuns) -> Prediction | None:
        if not self.finished.is_own.any():
            return None
        tells_scale = [TransferNoise(*each).tells_scale for each in self.finished.transfer_noise]
        comparable = self.finished.take(np.array(tells_scale))
        predictive = self.predictive(point)
        reach = max(float(point.compute[0] - comparable.compute.max()), 0.0)
        fall = max(float(self.law(comparable).min() - self.law(point)[0]), 0.0)
        variance = float(
            predictive.samples.var()
            + self.effects_covariance(point)[0, 0]
            + self.noise(point, predictive.excess)[0]
            + (_ERROR_OF_FALL * fall + _ERROR_OF_REACH * reach) ** 2
        )
        middle, half = float(np.median(predictive.samples)), Z90 * math.sqrt(variance)
        return Prediction(math.exp(middle), math.exp(middle - half), math.exp(middle + half))


def _most_informative(points: EncodedRuns, behind: Floats) -> Ints:
    """Prefers large runs and those near the best of their scale. A tenth of the room is for runs that diverged."""
    if len(points) <= _MOST_RUNS:
        return np.arange(len(points))
    diverged, stable = np.flatnonzero(np.isnan(behind)), np.flatnonzero(~np.isnan(behind))
    diverged = diverged[-max(_MOST_RUNS // 10, _MOST_RUNS - len(stable)) :]
    # A fixed jitter keeps some runs of every kind. The best alone would be the luckiest, and show no curvature.
    scatter = np.log1p(-(stable * 0.6180339887 % 1))
    merit = 0.5 * points.compute[stable] - behind[stable] / 0.05 - scatter + 3 * points.is_own[stable]
    return np.sort(np.concatenate([diverged, stable[np.argsort(-merit)[: _MOST_RUNS - len(diverged)]]]))
