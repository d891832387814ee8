"""How much the loss rises when the major hyperparameters are off their best values, under many hypotheses at once.

A hypothesis is a row of numbers, each in units of its own prior standard deviation.
"""

import math

import numpy as np
from numpy.typing import NDArray

from autotune.search.bayes.encoding import EncodedRuns, Encoder, Floats

Grid = NDArray[np.float32]
"""A row for each hypothesis and a column for each run. Single precision halves the time, and is exact enough."""

# A rule is right, roughly right or wrong: its errors in level and in exponents have these widths, in units of the prior
# spread. Or it holds for the smallest trials but has a wrong exponent, of size or of tokens.
_WIDTHS, _DRIFT_WIDTHS = (0.3, 1.0, 2.8), (0.5, 1.0, 1.0)
_WRONG_EXPONENT = 3.5
# Rules tend to fail together, as on a new model family, so each row of these odds applies to all of them at once.
_KIND_ODDS = np.array([[0.9, 0.1, 0, 0, 0], [0.3, 0.65, 0.05, 0, 0], [0.1, 0.4, 0.5, 0, 0], [0.5, 0, 0, 0.25, 0.25]])
_STATE_ODDS = np.array([0.25, 0.35, 0.2, 0.2])
# The usual error in a rule's exponents of size and tokens, in units of the prior spread.
_DRIFT = 0.2
# No power law holds all the way down: the best value bends away from it by this much, in the same
# units, times depth squared. Without it, the tiniest runs would seem to tell the drift best.
_BEND_SPREAD = 0.35
# How far one option's best value lies from another's, in units of the prior spread.
_OPTION_SPREAD = 0.8
_CURVATURE_SPREAD = 0.7
# Small runs are more sensitive to every setting: ln(curvature) rises so much per unit of depth.
_STEEPENING, _STEEPENING_SPREAD = 0.4, 0.4
# Beyond this distance from the best value, the penalty grows linearly and no longer quadratically.
_LINEAR_BEYOND = 3.0
# A run diverges about this far above the best value, and a little further in small runs.
_CLIFF, _CLIFF_SPREAD, _CLIFF_PER_DEPTH, _CLIFF_SOFTNESS = 2.0, 0.5, 0.3, 0.25

_OFFSET, _SIZE_DRIFT, _TOKEN_DRIFT, _BEND, _CURVATURE, _SKEW, _STEEPNESS = range(7)
_COLUMNS_EACH = 7


def _kinds_of_error(least_size: float, least_tokens: float) -> Floats:
    """Returns a matrix for each kind, which turns three standard normals into a rule's offset and its two drifts."""
    kinds = [np.diag([width, drift, drift]) for width, drift in zip(_WIDTHS, _DRIFT_WIDTHS, strict=True)]
    for column, least in ((_SIZE_DRIFT, least_size), (_TOKEN_DRIFT, least_tokens)):
        kinds.append(kind := kinds[0].copy())
        kind[[_OFFSET, column], column] = -_DRIFT * least * _WRONG_EXPONENT, _WRONG_EXPONENT
    return np.array(kinds)


class HyperparameterPenalty:
    def __init__(self, encoder: Encoder) -> None:
        self._major = encoder.major
        self._numerics = numerics = [encoder.numerics[at] for at in encoder.major]
        ends = [encoder.smallest_trial, encoder.largest_trial]
        trials = encoder.place(ends, [encoder.formula_picks] * 2, [encoder.formula_offsets] * 2)
        self._top_depth = float(trials.depth[1])
        self._kinds = _kinds_of_error(float(trials.size[0]), float(trials.tokens[0]))
        self._whiteners = np.linalg.inv(self._kinds).transpose(0, 2, 1)
        self._densities = _KIND_ODDS / np.linalg.det(self._kinds)
        self.width = _COLUMNS_EACH * len(numerics)
        self._cliffs = {index: self._reserve(1) for index, numeric in enumerate(numerics) if numeric.can_diverge}
        self._options = {
            index: (position, self._reserve(len(choice.options) - 1), len(choice.options) - 1)
            for index, numeric in enumerate(numerics)
            for position, choice in enumerate(encoder.choices)
            if choice.name == numeric.per_choice
        }
        # One coupling for each pair is enough to orient a quadratic penalty in any direction.
        order = sorted(range(len(numerics)), key=lambda i: (bool(numerics[i].follows), numerics[i].can_diverge))
        self._couplings = [
            (follower, leader, self._reserve(1))
            for position, follower in enumerate(order)
            for leader in order[:position]
        ]

    def _reserve(self, count: int) -> int:
        self.width += count
        return self.width - count

    def draw(self, count: int, random: np.random.Generator) -> Floats:
        hypotheses = random.standard_normal((count, self.width))
        states = random.choice(len(_STATE_ODDS), size=count, p=_STATE_ODDS)
        for start in range(0, _COLUMNS_EACH * len(self._numerics), _COLUMNS_EACH):
            kinds = (random.random((count, 1)) > _KIND_ODDS.cumsum(axis=1)[states, :-1]).sum(axis=1)
            errors = hypotheses[:, start : start + _BEND]
            errors[:] = np.einsum("hij,hj->hi", self._kinds[kinds], errors)
        return hypotheses

    def log_prior(self, hypotheses: Floats) -> Floats:
        total = -0.5 * (hypotheses**2).sum(axis=1)
        by_state = np.log(_STATE_ODDS) + np.zeros((len(hypotheses), 1))
        for start in range(0, _COLUMNS_EACH * len(self._numerics), _COLUMNS_EACH):
            errors = hypotheses[:, start : start + _BEND]
            total += 0.5 * (errors**2).sum(axis=1)
            density = np.exp(-0.5 * ((errors @ self._whiteners) ** 2).sum(axis=2))
            by_state += np.log((self._densities @ density).T + 1e-300)
        return np.asarray(total + np.logaddexp.reduce(by_state, axis=1))

    def centres(self, hypotheses: Floats, points: EncodedRuns) -> list[Grid]:
        """Returns each hyperparameter's best offset, at each run's scale and with its choices."""
        drifts = _DRIFT * points.size, _DRIFT * points.tokens, _BEND_SPREAD * points.depth**2
        basis = np.stack([np.ones(len(points)), *drifts])
        centres = []
        for index, numeric in enumerate(self._numerics):
            start = index * _COLUMNS_EACH
            centre = hypotheses[:, start : start + len(basis)] @ (numeric.spread * basis)
            if index in self._options:
                position, first, count = self._options[index]
                taken = points.picks[:, position] == np.arange(1, count + 1)[:, None]
                centre += hypotheses[:, first : first + count] @ (_OPTION_SPREAD * numeric.spread * taken)
            centres.append(centre.astype(np.float32))
        return centres

    def curvatures(self, hypotheses: Floats, points: EncodedRuns) -> list[Grid]:
        """Returns each hyperparameter's rise in ln(loss) at a factor of e from its best value."""
        below = points.depth - min(self._top_depth, 1.0) / 2
        basis = np.stack([np.full(len(points), _CURVATURE_SPREAD), _STEEPENING_SPREAD * below])
        curvatures = []
        for index, numeric in enumerate(self._numerics):
            columns = [index * _COLUMNS_EACH + _CURVATURE, index * _COLUMNS_EACH + _STEEPNESS]
            usual = math.log(max(numeric.curvature, 1e-9)) + _STEEPENING * below
            curvatures.append(np.exp((hypotheses[:, columns] @ basis + usual).astype(np.float32)))
        return curvatures

    def evaluate(self, hypotheses: Floats, points: EncodedRuns) -> tuple[Grid, Grid]:
        """Returns the rise in ln(loss) over the best hyperparameters, and the chance of diverging."""
        single = hypotheses.astype(np.float32)
        offsets = points.offsets[:, self._major].astype(np.float32)
        apart = [offsets[:, i] - centre for i, centre in enumerate(self.centres(hypotheses, points))]
        tilted = list(apart)
        for follower, leader, column in self._couplings:
            numeric = self._numerics[follower]
            usual = dict(numeric.follows).get(self._numerics[leader].name, 0.0)
            exponent = usual + (0.25 if numeric.can_diverge else 0.12) * single[:, column, None]
            tilted[follower] = tilted[follower] - exponent * apart[leader]

        excess = np.zeros((len(hypotheses), len(points)), dtype=np.float32)
        survival = np.ones_like(excess)
        for index, curvature in enumerate(self.curvatures(hypotheses, points)):
            distance = tilted[index]
            lean = 0.4 * self._numerics[index].can_diverge
            skew = np.tanh(lean + 0.6 * single[:, index * _COLUMNS_EACH + _SKEW, None])
            square = distance * distance
            flattening = 1 / np.sqrt(1 + square / _LINEAR_BEYOND**2)
            excess += curvature * square * flattening * (1 + (skew / _LINEAR_BEYOND) * distance * flattening)
            if index in self._cliffs:
                cliff = _CLIFF + _CLIFF_SPREAD * single[:, self._cliffs[index], None]
                beyond = distance - cliff - (_CLIFF_PER_DEPTH * points.depth).astype(np.float32)
                survival *= 0.5 - 0.5 * np.tanh(beyond / (2 * _CLIFF_SOFTNESS))
        return excess, 1 - survival
