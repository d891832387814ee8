"""How long a call takes: a start-up that all share, and a pace for each unit of length that depends on the settings."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median

import numpy as np

from autotune.journal.calls import CallHistory, CallRecord
from autotune.search.curves.cube import Floats, UnitCube

_RIDGE, _MOST_OVERHEAD = 0.1, 0.9
_LEAST_SECONDS = 1e-6


class CallTiming:
    """At least one call must have finished."""

    def __init__(self, history: CallHistory, cube: UnitCube, point_of: Callable[[int], Floats]) -> None:
        self._cube, finished = cube, history.finished
        calls = [each for each in finished if not each.is_retry] or finished
        overheads = [*_overheads(history, calls)]
        self.knows_overhead = bool(overheads)
        self.overhead = min(median(overheads or [0.0]), _MOST_OVERHEAD * min(map(_seconds, calls)))
        self._paces = {each.trial: (_seconds(each) - self.overhead) / history.trained(each) for each in calls}
        self.usual_pace = median(self._paces.values())
        features = cube.features(np.array([*map(point_of, self._paces)]).reshape(len(self._paces), cube.dimensions))
        logs = np.log([*self._paces.values()])
        self._centre, self._level = features.mean(axis=0), logs.mean()
        features = features - self._centre
        gram = features.T @ features + _RIDGE * np.eye(features.shape[1])
        self._slopes = np.linalg.solve(gram, features.T @ (logs - self._level))

    def paces(self, points: Floats, trials: list[int]) -> Floats:
        """A trial's is measured if it can be. Others' come from a ridge regression on the logarithm."""
        predicted = np.exp(self._level + (self._cube.features(points) - self._centre) @ self._slopes)
        return np.array([self._paces.get(trial, pace) for trial, pace in zip(trials, predicted, strict=True)])


def _seconds(call: CallRecord) -> float:
    return max(call.seconds, _LEAST_SECONDS)


def _overheads(history: CallHistory, calls: list[CallRecord]) -> Iterator[float]:
    """From two calls of one trial, or else from the time between a call's readings."""
    for trial in history.trials.values():
        for short, long in pairwise(each for each in trial if each.status == "finished" and not each.is_retry):
            if (more := history.trained(long) - history.trained(short)) > history.trained(short) / 2:
                yield max(0.0, short.seconds - history.trained(short) * max(0.0, long.seconds - short.seconds) / more)
    for call in calls:
        if len(call.readings) > 2 or call.count == history.trained(call) == 2:  # any other second may be a repeat
            pace = median((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(call.readings))
            yield max(0.0, call.seconds - pace * call.count)
