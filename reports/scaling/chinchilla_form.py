"""The baseline: E + A / N^alpha + B / D^beta, by Huber loss on log loss from many starts."""

from itertools import product

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

from autotune.scaling.form import Points
from autotune.scaling.runs import Floats

_HUBER_DELTA = 1e-3
_STARTS = list(product((-1, 0.5), (3, 8), (3, 10), (0.2, 0.5), (0.2, 0.5)))


def fit_chinchilla_form(points: Points, loss: Floats) -> dict[str, float]:
    size, data = points.logs[:, :2].T

    def terms(x: Floats) -> Floats:
        return np.array([np.full_like(size, x[0]), x[1] - x[3] * size, x[2] - x[4] * data])

    def residuals(x: Floats) -> Floats:
        return np.asarray(np.logaddexp.reduce(terms(x)) - np.log(loss))

    def slopes(x: Floats) -> Floats:
        shares = softmax(terms(x), axis=0)
        return np.column_stack([*shares, -shares[1] * size, -shares[2] * data])

    def solve(start: Floats, **options: object) -> tuple[float, Floats]:
        found = least_squares(residuals, start, slopes, f_scale=_HUBER_DELTA, **options)
        return found.cost, found.x

    # The smooth stand-in for Huber's loss finds the basin far sooner; the true loss then finishes.
    basins = [solve(np.array(start, dtype=float), loss="soft_l1", max_nfev=150) for start in _STARTS]
    _, x = solve(min(basins, key=lambda each: each[0])[1], loss="huber", ftol=1e-14, gtol=1e-14, max_nfev=5000)
    return dict(zip(("e", "a", "b", "alpha", "beta"), map(float, [*np.exp(x[:3]), *x[3:]]), strict=True))


def chinchilla_loss(fit: dict[str, float], points: Points) -> Floats:
    return fit["e"] + fit["a"] / points.params ** fit["alpha"] + fit["b"] / points.tokens ** fit["beta"]
