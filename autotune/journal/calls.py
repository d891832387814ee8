"""The trials of a user's script. A trial has fixed settings and a folder, and is one or more ever longer calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from autotune.script.goal import Goal
from autotune.techniques.stack import Value

CallStatus = Literal["running", "finished", "stopped", "out_of_time", "interrupted", "lost", "diverged", "crashed"]
"""`stopped` means that its curve was hopeless. The three after it say nothing of its settings."""
FAILED, CUT_SHORT = ("diverged", "crashed"), ("out_of_time", "interrupted", "lost")

_MOST_READINGS = 400
_EXTRA_READINGS = (0, 1, 2)
"""How many a script may print whatever its length, such as one before training and one after."""


@dataclass
class CallRecord:
    trial: int
    settings: dict[str, Value]
    length: int | float
    start: int | float = 0
    """The length that its folder had been trained for."""
    is_retry: bool = False
    """Whether its folder also holds what a call that was cut short left there."""
    reason: str = ""
    began: float = 0.0
    """In the run's seconds."""
    status: CallStatus = "running"
    seconds: float = 0.0
    readings: list[tuple[int, float, float]] = field(default_factory=list)
    """The number of each, from 1, its seconds into the call, and its value. A long curve is thinned."""
    others: dict[str, float] = field(default_factory=dict)
    """The last value of each other reading."""
    error: str | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.trial}"

    @property
    def count(self) -> int:
        return self.readings[-1][0] if self.readings else 0

    @property
    def score(self) -> float | None:
        return self.readings[-1][2] if self.readings and math.isfinite(self.readings[-1][2]) else None

    @property
    def refused_its_folder(self) -> bool:
        """Whether it crashed in a used folder before any reading. It is then tried again in an empty one."""
        return self.status == "crashed" and bool(self.start or self.is_retry) and not self.readings

    def add(self, seconds: float, value: float) -> None:
        number = self.count + 1
        stride = 1 << (number // _MOST_READINGS).bit_length()
        if stride > 1:
            self.readings = [each for each in self.readings if not each[0] % stride]
        self.readings.append((number, round(seconds, 3), value))


class CallHistory:
    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.calls: list[CallRecord] = []
        self.trials: dict[int, list[CallRecord]] = {}
        self.resumes: bool | None = None
        """Whether the script goes on from what it finds in its folder. None while the readings leave that open."""
        self._per_unit: float | None = None

    def begin(self, call: CallRecord) -> None:
        self.calls.append(call)
        self.trials.setdefault(call.trial, []).append(call)

    def learn(self) -> None:
        """Call this when a call has ended."""
        clean = [each for each in self.finished if not each.is_retry]
        went_on = [each for each in self.calls if each.start and each.status in ("finished", "crashed")]
        if went_on and not any(each.readings for each in went_on):  # it refuses a folder that has been used
            self.resumes = False
        elif any(each.start for each in clean):
            resumed, restarted = (_misfit(clean, resumes) for resumes in (True, False))
            self.resumes = None if math.isclose(resumed, restarted, abs_tol=1e-6) else resumed < restarted
        self._per_unit = median(each.count / self.trained(each) for each in clean) if clean else None

    @property
    def finished(self) -> list[CallRecord]:
        return [each for each in self.calls if each.status == "finished"]

    @property
    def running(self) -> list[CallRecord]:
        return [each for each in self.calls if each.status == "running"]

    def reached(self, trial: int) -> int | float:
        return max((each.length for each in self.trials.get(trial, ()) if each.status == "finished"), default=0)

    def trained(self, call: CallRecord) -> float:
        """How much of its length the call trains itself."""
        return call.length - (call.start if self.resumes else 0)

    def expected_count(self, call: CallRecord) -> float | None:
        return self._per_unit and self._per_unit * self.trained(call)

    def points(self, call: CallRecord) -> list[tuple[float, float]]:
        """Its finite readings, each with how far the training had come. They are taken to be evenly spaced."""
        is_whole = call.status == "finished"
        count = call.count if is_whole and not call.is_retry else max(call.count, self.expected_count(call) or 0)
        last = call.count if is_whole else count
        return [
            (call.length - self.trained(call) * (last - number) / count, value)
            for number, _, value in call.readings
            if math.isfinite(value)
        ]

    def curve(self, trial: int) -> list[tuple[float, float]]:
        """Where two calls cover the same part of the training, it is the later one's."""
        found: list[tuple[float, float]] = []
        for points in filter(None, map(self.points, self.trials[trial])):
            found = [each for each in found if each[0] < points[0][0] - 1e-9] + points
        return found

    def calls_behind(self, call: CallRecord) -> list[CallRecord]:
        """Those that made the files that it left, in order."""
        earlier = (each for each in reversed(self.trials[call.trial]) if each.status == "finished")
        before = next((each for each in earlier if each.length == call.start and self.resumes is not False), None)
        return [*self.calls_behind(before), call] if before else [call]

    def ranked(self, calls: Iterable[CallRecord]) -> list[CallRecord]:
        """Those that meet the requirements, the best first. Of equals, the longer comes first."""
        allowed = (each for each in calls if each.score is not None and self.goal.allows(each.others))
        return sorted(allowed, key=lambda each: (-self.goal.sign * (each.score or 0.0), -each.length))


def _misfit(calls: list[CallRecord], resumes: bool) -> float:
    """A script that resumes prints readings only for the part that is new. This is how badly the counts fit that."""
    units = [each.length - (each.start if resumes else 0) for each in calls]
    misfits = []
    for extra in _EXTRA_READINGS:
        rate = max(0.0, median((each.count - extra) / unit for each, unit in zip(calls, units, strict=True)))
        misfits.append(sum(abs(each.count - extra - rate * unit) for each, unit in zip(calls, units, strict=True)))
    return min(misfits)
