"""What the curves so far say of the score that a trial, or untried settings, would reach."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from autotune.journal.calls import FAILED, CallHistory
from autotune.script.goal import Requirement
from autotune.search.curves.cube import Floats, UnitCube
from autotune.search.curves.gp import CurveProcess, Places

_MOST_POINTS = 200
# Scores count as near the best up to this quantile of their gaps, or this share of the first points' mean gap. The
# second keeps a crowd of almost equal trials from making a small slope look steep.
_NEAR_QUANTILE, _NEAR_SHARE, _FIRST_POINTS, _FURTHEST = 0.2, 0.3, 10, 20.0
_STEP_AT_A_LIMIT = 0.3
_APART = 2.0
"""A trial's points are kept only if their lengths are this many times apart."""
_SHORTEST_PART_OF_A_WHOLE_RUN = 1 / 27

_Point = tuple[int, float, float]
"""A trial, a length, and a value."""


class Prospects(NamedTuple):
    """Forecasts of scores, on a scale where they are about standard normal and higher is better."""

    mean: Floats
    deviation: Floats
    allowed: Floats
    """The chance of meeting the requirements."""


class Outlook:
    def __init__(self, history: CallHistory, cube: UnitCube) -> None:
        self._history, self._cube, length = history, cube, history.goal.length
        self._shortest = length.least if length.least < length.full else _SHORTEST_PART_OF_A_WHOLE_RUN * length.full
        self._full = length.full
        self._score = CurveProcess(cube.groups)
        self._limits = {each: CurveProcess(cube.groups) for each in history.goal.requirements}
        self._known_limits: list[CurveProcess] = []
        self._points: dict[int, Floats] = {}
        self._thinned: dict[tuple[int, int], list[_Point]] = {}
        self.best = 0.0
        """The best score so far, on the scale of the forecasts."""

    def point_of(self, trial: int) -> Floats:
        if trial not in self._points:
            self._points[trial] = self._cube.point(self._history.trials[trial][0].settings)
        return self._points[trial]

    def points_of(self, trials: Sequence[int]) -> Floats:
        return np.array([*map(self.point_of, trials)]).reshape(len(trials), self._cube.dimensions)

    def update(self) -> None:
        """At least one call must have finished."""
        history, sign = self._history, self._history.goal.sign
        points = self._most_telling([point for trial in history.trials for point in self._curve_of(trial)])
        values = np.array([value for *_, value in points])
        best = next((sign * (each.score or 0.0) for each in history.ranked(history.finished)), None)
        warped = _warped(np.append(values, np.median(values[np.isfinite(values)]) if best is None else best))
        self.best, pending = warped[-1], self._places([(each.trial, each.length, 0.0) for each in history.running])
        self._score.condition(self._places(points), warped[:-1], pending)
        self._known_limits = [
            process for requirement, process in self._limits.items() if self._condition(process, requirement)
        ]

    def _curve_of(self, trial: int) -> list[_Point]:
        """A failure counts as worse than any score."""
        history = self._history
        ended = [each for each in history.trials[trial] if each.status != "running"]
        if (key := (trial, len(ended))) not in self._thinned:
            found = {at: history.goal.sign * value for each in ended for at, value in history.points(each)}
            # A short call has finished its own schedule, so its end says more than a longer call's middle.
            found |= {each.length: history.goal.sign * (each.score or 0) for each in ended if each.status == "finished"}
            found |= {each.length: -math.inf for each in ended[-1:] if each.status in FAILED}
            kept: list[_Point] = []
            for at in sorted(found, reverse=True):
                if not kept or self._shortest <= at <= kept[-1][1] / _APART:
                    kept.append((trial, at, found[at]))
            self._thinned[key] = kept
        return self._thinned[key]

    def _most_telling(self, points: list[_Point]) -> list[_Point]:
        """Past a limit, it keeps the trials whose latest scores are best, and an even sample of the others."""
        if len(points) <= _MOST_POINTS:
            return points
        furthest = {trial: value for trial, _, value in reversed(points)}
        ranked = sorted(points, key=lambda point: (-furthest[point[0]], -point[1]))
        best, rest = ranked[: _MOST_POINTS // 2], ranked[_MOST_POINTS // 2 :]
        return sorted(best + [rest[at] for at in np.linspace(0, len(rest) - 1, _MOST_POINTS // 2).astype(int)])

    def _condition(self, process: CurveProcess, requirement: Requirement) -> bool:
        known = (each for each in self._history.finished if math.isfinite(each.others.get(requirement.name, math.nan)))
        calls = [*known][-_MOST_POINTS:]
        if points := [(each.trial, each.length, requirement.excess(each.others[requirement.name])) for each in calls]:
            # Far from the limit, only the order of magnitude counts.
            values = np.arcsinh(np.array([value for *_, value in points]) / (abs(requirement.limit) or 1.0))
            # A step at the limit keeps a near miss from looking like an even chance.
            step = np.where([requirement.holds(each.others) for each in calls], -_STEP_AT_A_LIMIT, _STEP_AT_A_LIMIT)
            process.condition(
                self._places(points), values / (np.sqrt((values**2).mean()) or 1.0) + step, self._places([])
            )
        return bool(points)

    def _places(self, points: Sequence[_Point]) -> Places:
        trials = [trial for trial, *_ in points]
        return self._at(self.points_of(trials), np.array([at for _, at, _ in points]), trials)

    def _at(self, points: Floats, lengths: Floats, trials: Sequence[int]) -> Places:
        """What a curve has still to change is taken to fall as one over its length."""
        to_come, at_the_end = (self._shortest / np.maximum(each, self._shortest) for each in (lengths, self._full))
        return Places(self._cube.features(points), (1 - to_come) / (1 - at_the_end), np.array(trials, dtype=np.int64))

    def of(self, points: Floats, lengths: Floats, trials: Sequence[int]) -> Prospects:
        places, allowed = self._at(points, lengths, trials), np.ones(len(points))
        for process in self._known_limits:
            excess, deviation = process.predict(places)
            allowed *= ndtr(-excess / deviation)
        return Prospects(*self._score.predict(places), allowed)

    def revisions(self, points: Floats, ends: Floats, lengths: Floats, trials: Sequence[int]) -> Floats:
        """How far training for these `lengths` would move the forecasts for those `ends`."""
        return self._score.revisions(self._at(points, ends, trials), self._at(points, lengths, trials))


def improvement(lead: Floats, deviation: Floats) -> Floats:
    """The expected excess over zero of a normal variable with this mean."""
    z = lead / deviation
    return np.asarray(np.maximum(deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)), 1e-200))


def _warped(values: Floats) -> Floats:
    """Linear near the best value and logarithmic far below it, where a bad run may be any distance from the rest."""
    gaps = values.max() - np.maximum(values, values[np.isfinite(values)].min())
    near = float(np.quantile(gaps[gaps > 0], _NEAR_QUANTILE)) if gaps.any() else 1.0
    first = np.sort(gaps[:_FIRST_POINTS])[1:-1] if len(gaps) > 2 else gaps
    logs = -np.log1p(np.minimum(gaps / max(near, _NEAR_SHARE * first.mean()), _FURTHEST)) - np.isinf(values)
    return np.asarray((logs - logs.mean()) / (logs.std() or 1.0))
