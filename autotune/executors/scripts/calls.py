"""What passes between the search of a script and the places where its calls run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from autotune.script.goal import Goal
from autotune.space.values import Settings

MARK = "\x1eautotune "
"""Begins a line in which a function's host reports to its launcher."""


@dataclass(frozen=True)
class Program:
    """What every call of a run shares."""

    goal: Goal
    command: Sequence[str]
    """With its placeholders. It is empty for a function."""
    payload: Path | None
    """The file that holds a function."""
    working_folder: Path
    environment: Mapping[str, str] | None
    """The user's own, from before Ray changed it. On a cluster it is None, and each node's is used."""
    cpus: int
    gpus: float
    seed: int


@dataclass(frozen=True)
class Call:
    name: str
    settings: Settings
    """With the length, under its own name."""
    folder: Path
    log: Path
    seconds: float
    """Until it will be told to stop."""


@dataclass(frozen=True)
class Exit:
    status: int
    seconds: float
    was_stopped: bool = False
    last_lines: Sequence[str] = ()
    nearest_lines: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each reading that never came, the lines that are most like it."""


@dataclass(frozen=True)
class Update:
    readings: Sequence[tuple[str, float, float]] = ()
    """Each has its name, its seconds into the call, and its value."""
    exit: Exit | None = None
    refusal: str | None = None
    """Why the run cannot go on."""


class CallSource(Protocol):
    slots: int
    """How many calls can run at once."""

    @property
    def is_over(self) -> bool:
        """No call is running and none will be asked for, or else there is no time to wait for them."""

    def next_call(self) -> Call | None: ...

    def report(self, name: str, update: Update) -> None: ...

    def lose(self, name: str, cause: str) -> None:
        """The process or the node that ran the call has died."""

    def grace(self, name: str) -> float | None:
        """If the call is to be stopped, the seconds that it may take to save."""

    def interrupt(self) -> None:
        """After this every call is to be stopped."""
