"""A user's own training loop as a task. Its tokens are slices of time, since nothing else is known of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from autotune.core.errors import InputError
from autotune.nn.specs.footprint import Footprint
from autotune.tasks.base import ENDLESS, ModelSpec, Scoring, TaskAdapter
from autotune.tasks.defaults import Defaults
from autotune.tasks.metric import Metric
from autotune.tasks.registry import LOOP, OWN_LOOP
from autotune.tasks.sizes import AnySize, Size

_TOKEN_SECONDS = 1e-3
"""For the largest model. A smaller one is taken to be faster in proportion."""


@dataclass(frozen=True)
class Scale:
    params: int | None
    """One of the space's `params`, if it lists any."""
    final: bool


@dataclass(frozen=True)
class Allowance:
    seconds: float
    """For the whole call: training, scoring and saving."""
    folder: Path | None
    """Where to save. With no `length`, only the final run has one."""
    seed: int
    started: float = field(default_factory=time.monotonic)
    length: int | float | None = None
    """How far to train, in the unit that `tune` was given as its `length`."""
    on_report: Callable[[Any, Mapping[str, Any]], None] = field(default=lambda *_: None, repr=False)

    def report(self, score: Any = None, /, **others: Any) -> None:
        """Adds a point to the curve. If the search has given up on this call, it does not return."""
        self.on_report(score, others)

    def spent(self) -> float:
        """The fraction of `seconds` that has passed."""
        return (time.monotonic() - self.started) / self.seconds


Trainable = Callable[[dict[str, Any], Scale, Allowance], Any]


class _LoopRules(Defaults):
    numeric_params, most_epochs = (), 1
    least_batch, fewest_trial_steps, fewest_trial_tokens = 1, 1, 100

    def __init__(self, largest: int, seconds: float) -> None:
        # The whole budget suits the largest size, and size and length shrink together.
        self.params = f"{largest * _TOKEN_SECONDS / seconds} * tokens"

    def most_params(self, unique_tokens: float) -> float:
        return float("inf")


class LoopTask(TaskAdapter):
    name, traits, fingerprint = OWN_LOOP, LOOP.traits, ""
    train_tokens = ENDLESS

    def __init__(self, function: Trainable, metric: Metric, sizes: Sequence[int], seconds: float) -> None:
        self.function, self.metric, self.has_dial = function, metric, bool(sizes)
        self.sizes = [Size(params=params) for params in sorted(set(sizes)) or [1]]
        self.rules = _LoopRules(self.sizes[-1].params, seconds)

    def seconds_per_token(self, size: AnySize) -> float:
        return _TOKEN_SECONDS * size.params / self.sizes[-1].params

    def footprint(self, model_spec: ModelSpec) -> Footprint:
        return Footprint(1, 0, 0, 0.0, 0.0, 0, 0.0, 0.0, seconds=self.seconds_per_token(model_spec.size))

    def scored_tokens(self, scoring: Scoring, seq_len: int) -> int:
        return 0

    def _is_the_users(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A user's own loop builds, feeds, scores and saves its model itself.")

    build = batches = held_out = score_batch = score = save = _is_the_users

    @classmethod
    def load(cls, folder: Path, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"Your own loop or script saved what is in {folder}, so load and score it with your own code.")

    @classmethod
    def evaluate(cls, folder: Path, *_: Any, **__: Any) -> NoReturn:
        cls.load(folder)
