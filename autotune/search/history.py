"""The trials that have ended, and all that is concluded from them."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.search.belief import Belief
from autotune.search.coordinates import Coordinates, Floats, Run
from autotune.search.hazards import Traits, failure_risk
from autotune.search.problem import Observation, Scale, Status


class History:
    def __init__(self, coordinates: Coordinates, random: np.random.Generator) -> None:
        self._coordinates = coordinates
        self._belief = Belief(coordinates, random)
        self._points = coordinates.points([])
        self._traits = self._traits_of([])
        self._log_losses: list[float] = []
        self._statuses: list[Status] = []
        self._unread: list[Run] = []
        self.finished_scales: set[Scale] = set()

    def __len__(self) -> int:
        return len(self._statuses)

    def add(self, observation: Observation) -> None:
        status = outcome(observation)
        self._statuses.append(status)
        self._unread.append((observation.scale, observation.settings))
        if status == "finished" and observation.loss is not None:
            self._log_losses.append(math.log(observation.loss))
            self.finished_scales.add(observation.scale)
        else:
            self._log_losses.append(math.nan)

    @property
    def belief(self) -> Belief:
        self._catch_up()
        return self._belief

    def failure_risk(self, runs: Sequence[Run]) -> Floats:
        """The chance that each run crashes or runs out of memory."""
        self._catch_up()
        crashed, out_of_memory = self._ended("crashed"), self._ended("out_of_memory")
        if not (crashed | out_of_memory).any():
            return np.zeros(len(runs))
        return failure_risk(self._traits, crashed, out_of_memory, self._traits_of(runs))

    def _ended(self, status: Status) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return np.array([each == status for each in self._statuses], dtype=bool)

    def _catch_up(self) -> None:
        if not self._unread:
            return
        self._points = self._points.joined(self._coordinates.points(self._unread))
        self._traits = self._traits.joined(self._traits_of(self._unread))
        trained = self._ended("finished") | self._ended("diverged")
        if trained[-len(self._unread) :].any():
            self._belief.update(self._points.take(trained), np.array(self._log_losses)[trained])
        self._unread.clear()

    def _traits_of(self, runs: Sequence[Run]) -> Traits:
        dials, choices = self._coordinates.dials, self._coordinates.choices
        values = [[float(settings.get(dial.name, 1.0)) for dial in dials] for _, settings in runs]
        picks = [self._coordinates.picks(settings) for _, settings in runs]
        return Traits(
            np.log(np.array([scale.params for scale, _ in runs], dtype=float)),
            np.log(np.maximum(np.array(values, dtype=float).reshape(len(runs), len(dials)), 1e-300)),
            np.array(picks, dtype=np.int64).reshape(len(runs), len(choices)),
        )


def outcome(observation: Observation) -> Status:
    """The status, with a finished run that has no usable loss counted as diverged."""
    usable = observation.loss is not None and 0 < observation.loss < math.inf
    return "diverged" if observation.status == "finished" and not usable else observation.status
