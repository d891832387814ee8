"""The part of ln(loss) that is not linear in its unknowns: the loss law and the dials' bowls."""

import numpy as np

from autotune.search.bowls import Bowls, Grid
from autotune.search.coordinates import Coordinates, Floats, Points

# Published laws put their exponents near a third, and at a compute-optimal run leave about a
# seventh of the loss to be won by more parameters and as much by more tokens.
_EXPONENT, _EXPONENT_SPREAD = 0.33, 0.3
_SHARE, _SHARE_SPREAD = 0.2, 0.6
"""Each term of the law at the final run, relative to the irreducible loss."""
# At the best size both terms fall equally fast. The formula's size is held to be near it; a final
# scale that is simply given may be anywhere.
_IMBALANCE_OF_FORMULA, _IMBALANCE_OF_GIVEN = 0.3, 0.8
_NOISE_SPREAD = 0.6

_ALPHA, _BETA, _TOKEN_SHARE, _IMBALANCE, _NOISE = range(5)
_OWN = 5


class Surface:
    """Hypotheses are rows: this class reads the first columns, and `Bowls` the rest."""

    def __init__(self, coordinates: Coordinates) -> None:
        self._bowls = Bowls(coordinates)
        self._imbalance = _IMBALANCE_OF_FORMULA if coordinates.chooses_size else _IMBALANCE_OF_GIVEN
        self.width = _OWN + self._bowls.width

    def draw(self, count: int, random: np.random.Generator) -> Floats:
        return np.hstack([random.standard_normal((count, _OWN)), self._bowls.draw(count, random)])

    def log_prior(self, hypotheses: Floats) -> Floats:
        own = -0.5 * (hypotheses[:, :_OWN] ** 2).sum(axis=1)
        return np.asarray(own + self._bowls.log_prior(hypotheses[:, _OWN:]))

    def noise_factor(self, hypotheses: Floats) -> Floats:
        """The noise's variance, relative to its prior."""
        return np.exp(2 * _NOISE_SPREAD * hypotheses[:, _NOISE])

    def law(self, hypotheses: Floats, points: Points) -> Grid:
        """ln(loss) with the best dials, relative to that of the formula's final run."""
        own = np.clip(hypotheses[:, :_OWN], -6, 6).astype(np.float32)[:, :, None]
        alpha = _EXPONENT * np.exp(_EXPONENT_SPREAD * own[:, _ALPHA])
        beta = _EXPONENT * np.exp(_EXPONENT_SPREAD * own[:, _BETA])
        token_share = _SHARE * np.exp(_SHARE_SPREAD * own[:, _TOKEN_SHARE])
        size_share = token_share * beta / alpha * np.exp(self._imbalance * own[:, _IMBALANCE])
        size_term = size_share * np.exp(-alpha * points.size.astype(np.float32))
        token_term = token_share * np.exp(-beta * points.fresh_tokens.astype(np.float32))
        return np.asarray(np.log((1 + size_term + token_term) / (1 + size_share + token_share)))

    def bowls(self, hypotheses: Floats, points: Points) -> tuple[Grid, Grid]:
        return self._bowls.evaluate(hypotheses[:, _OWN:], points)

    def centres(self, hypotheses: Floats, points: Points) -> list[Grid]:
        return self._bowls.centres(hypotheses[:, _OWN:], points)

    def curvatures(self, hypotheses: Floats, points: Points) -> list[Grid]:
        return self._bowls.curvatures(hypotheses[:, _OWN:], points)
