"""The part of ln(loss) that is not linear in its unknowns: the scaling law plus the hyperparameter penalty."""

import math

import numpy as np

from autotune.scaling.form import Shape
from autotune.scaling.prior import CONTEXT_GAIN
from autotune.search.bayes.encoding import EncodedRuns, Encoder, Floats
from autotune.search.bayes.penalty import Grid, HyperparameterPenalty

# The priors of the law span Chinchilla's form and Kaplan's, which has no floor and k near a tenth.
# Two numbers describe it at the final run: the fall in ln(loss) when size and tokens each grow e-fold,
# and the logit of the share of the loss that is above the floor. Both are larger for small runs: the first
# of each pair is from runs of minutes on a CPU, the second from published laws at a billion parameters.
_LOG_PARAM_TOKENS = (math.log(2e12), math.log(2e19))
_SLOPES, _SLOPE_SPREAD = (0.14, 0.1), 0.35
_REDUCIBLES, _REDUCIBLE_SPREAD = (1.8, -0.4), 1.3
# Any other metric may still be falling fast, or be all but at its floor.
_OTHER_SLOPE, _OTHER_SLOPE_SPREAD, _OTHER_REDUCIBLE = 0.03, 1.1, -1.0
# Published exponents lie between a tenth and a half.
_STEEPEST = 0.6
# k is the exponent of the whole over that of the terms inside, which both laws put between 1/3 and 1.
_INNER_EXPONENT, _INNER_SPREAD = 0.55, 0.4
_SKEW_SPREAD = 0.2
# At the best size both terms fall equally fast. The formula's size is held to be near it; a final
# scale that is simply given may be anywhere.
_IMBALANCE_OF_FORMULA, _IMBALANCE_OF_GIVEN = 0.4, 0.8
# No run does much worse than guessing by frequencies, so the law flattens into a ceiling: for
# language, about this far above the final run's ln(loss).
_CEILING, _CEILING_SPREAD, _CEILING_SHARPNESS = 1.1, 0.35, 5.0
# The prior's noise is that of language models. Another metric's may be several times more, or less.
_NOISE_SPREAD, _OTHER_NOISE_SPREAD = 0.6, 1.2

_STEEPNESS, _FLOOR, _COUPLING, _SKEW, _IMBALANCE, _CONTEXT, _HEADROOM, _NOISE = range(8)
_OWN = 8


class MeanFunction:
    """Each hypothesis is a row. This class reads the first columns, and `HyperparameterPenalty` reads the rest."""

    def __init__(self, encoder: Encoder) -> None:
        self._penalty = HyperparameterPenalty(encoder)
        self._imbalance = _IMBALANCE_OF_FORMULA if encoder.chooses_size else _IMBALANCE_OF_GIVEN
        compute = math.log(encoder.origin.params * encoder.origin.tokens)
        self._slope = float(np.interp(compute, _LOG_PARAM_TOKENS, _SLOPES))
        self._reducible = float(np.interp(compute, _LOG_PARAM_TOKENS, _REDUCIBLES))
        self._slope_spread, self._noise_spread = _SLOPE_SPREAD, _NOISE_SPREAD
        if not encoder.problem.is_pretraining:
            self._slope, self._slope_spread, self._reducible = _OTHER_SLOPE, _OTHER_SLOPE_SPREAD, _OTHER_REDUCIBLE
            self._noise_spread = _OTHER_NOISE_SPREAD
        self.width = _OWN + self._penalty.width

    def draw(self, count: int, random: np.random.Generator) -> Floats:
        return np.hstack([random.standard_normal((count, _OWN)), self._penalty.draw(count, random)])

    def log_prior(self, hypotheses: Floats) -> Floats:
        own = -0.5 * (hypotheses[:, :_OWN] ** 2).sum(axis=1)
        return np.asarray(own + self._penalty.log_prior(hypotheses[:, _OWN:]))

    def noise_factor(self, hypotheses: Floats) -> Floats:
        """The noise's variance, relative to its prior."""
        return np.exp(2 * self._noise_spread * hypotheses[:, _NOISE])

    def law(self, hypotheses: Floats, points: EncodedRuns) -> Grid:
        """Returns ln(loss) with the best hyperparameters, relative to that of the formula's final run."""
        own = np.clip(hypotheses[:, :_OWN], -4, 4)[:, :, None]
        slope = np.minimum(self._slope * np.exp(self._slope_spread * own[:, _STEEPNESS]), 0.99 * _STEEPEST)
        reducible = 1 / (1 + np.exp(_REDUCIBLE_SPREAD * own[:, _FLOOR] - self._reducible))
        reducible = np.maximum(reducible, slope / _STEEPEST)
        exponent, skew = np.log(slope / reducible), 2 * _SKEW_SPREAD * own[:, _SKEW]
        shape = Shape(
            floor=np.log(1 / reducible - 1),
            balance=self._imbalance * own[:, _IMBALANCE] - skew,
            exponent=exponent,
            skew=skew,
            coupling=exponent - math.log(_INNER_EXPONENT) - _INNER_SPREAD * own[:, _COUPLING],
            context=CONTEXT_GAIN[0] + CONTEXT_GAIN[1] * own[:, _CONTEXT],
        )
        # Runs share a few scales, so the law is worked out once for each.
        _, first, index = np.unique(points.size + 1j * points.fresh_tokens, return_index=True, return_inverse=True)
        rise = shape.rise(points.size[first], points.fresh_tokens[first], points.context[first])
        ceiling = _CEILING * np.exp(_CEILING_SPREAD * own[:, _HEADROOM])
        capped = -np.logaddexp(-_CEILING_SHARPNESS * rise, -_CEILING_SHARPNESS * ceiling) / _CEILING_SHARPNESS
        return np.asarray(capped.astype(np.float32)[:, index])

    def penalty(self, hypotheses: Floats, points: EncodedRuns) -> tuple[Grid, Grid]:
        return self._penalty.evaluate(hypotheses[:, _OWN:], points)

    def centres(self, hypotheses: Floats, points: EncodedRuns) -> list[Grid]:
        return self._penalty.centres(hypotheses[:, _OWN:], points)

    def curvatures(self, hypotheses: Floats, points: EncodedRuns) -> list[Grid]:
        return self._penalty.curvatures(hypotheses[:, _OWN:], points)
