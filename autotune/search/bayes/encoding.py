"""Translates between a problem's settings and the numbers the model works in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from autotune.scaling.repeats import effective_tokens
from autotune.search.problem import Fidelity, NumericParam, Problem, Settings, TransferNoise, Value

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Picks = tuple[int, ...]
"""One option's index for each choice."""
Run = tuple[Fidelity, Settings]

# An offset beyond this (a factor of 3,000) says no more than "very far".
_LARGEST_OFFSET = 8.0
# Up to so many hyperparameters are all major. Of more, only a few are.
_ALL_MAJOR, _FEW_MAJOR = 24, 8
_CACHED_SCALES = 4096


@dataclass(frozen=True)
class EncodedRuns:
    """Runs as arrays. Sizes and tokens are logarithms, relative to the formula's final run."""

    size: Floats
    tokens: Floats
    fresh_tokens: Floats
    """The same as `tokens`, but with repeated data discounted."""
    context: Floats
    """The sequence length that the rule gives at this scale. Any other is an offset."""
    offsets: Floats
    """ln(value / rule), with a column for each numeric hyperparameter."""
    picks: Ints
    transfer_noise: Floats
    """A `TransferNoise` in each row. It is zero except for the trials of an earlier run."""

    def __len__(self) -> int:
        return len(self.size)

    @property
    def compute(self) -> Floats:
        return self.size + self.tokens

    @property
    def depth(self) -> Floats:
        """How far each run is below the final run. It is 1 at a hundredth of the final run's compute."""
        return np.clip(-self.compute / math.log(100), 0.0, None)

    @property
    def is_own(self) -> Mask:
        return np.asarray(self.transfer_noise[:, 0] == 0)

    def take(self, rows: Ints | Mask | slice) -> "EncodedRuns":
        return EncodedRuns(*(column[rows] for column in vars(self).values()))

    def joined(self, *others: "EncodedRuns") -> "EncodedRuns":
        return EncodedRuns(*map(np.concatenate, zip(*(vars(part).values() for part in (self, *others)), strict=True)))


class Encoder:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.numerics = tuple(problem.dials)
        ranked = sorted(range(len(self.numerics)), key=lambda at: _importance(self.numerics[at]), reverse=True)
        count = _ALL_MAJOR if len(ranked) <= _ALL_MAJOR else _FEW_MAJOR
        self.major, self.minor = sorted(ranked[:count]), sorted(ranked[count:])
        """Positions in `numerics`. Particles model the major ones, at a cost that grows as the fourth power of their
        number. Each minor one is a parabola in the Gaussian process, at a cost that is linear."""
        self.choices = tuple(problem.choices)
        length = next((each.rule for each in self.numerics if each.name == "seq_len"), lambda *_: 1.0)
        self._context = lru_cache(_CACHED_SCALES)(lambda scale: length(scale, {}))
        self.formula_picks: Picks = (0,) * len(self.choices)
        self.formula_offsets: Floats = np.zeros(len(self.numerics))
        self._option_index = [
            {option.value: index for index, option in enumerate(choice.options)} for choice in self.choices
        ]
        # With no room for trials, there may still be another run's to choose by.
        scales = problem.trial_scales() or problem.final_scales({}, 0.0)[:1]
        scales = sorted(scales, key=lambda scale: scale.params * scale.tokens)
        self.smallest_trial, self.largest_trial = scales[0], scales[-1]
        self.origin, settings = self.final_run(self.formula_picks, self.formula_offsets, 0.0, near=scales[-1])
        self.origin, settings = self.final_run(self.formula_picks, self.formula_offsets, 0.0, self.origin)
        self.chooses_size = len(problem.final_scales(settings, 0.0)) > 1

    def settings(self, scale: Fidelity, picks: Picks, offsets: Floats) -> dict[str, Value]:
        settings: dict[str, Value] = {
            choice.name: choice.options[pick].value for choice, pick in zip(self.choices, picks, strict=True)
        }
        for numeric, offset in zip(self.numerics, offsets.tolist(), strict=True):
            settings[numeric.name] = numeric.moved(numeric.rule(scale, settings), offset)
        return settings

    def realise(self, scale: Fidelity, picks: Picks, offsets: Floats) -> Settings | None:
        return self.problem.realise(scale, self.settings(scale, picks, offsets))

    def final_run(self, picks: Picks, offsets: Floats, spent: float, near: Fidelity) -> Run:
        """Returns the final run of the formula's size. Scale and settings depend on each other, so it iterates."""
        for _ in range(2):
            wanted = self.settings(near, picks, offsets)
            settings = self.problem.realise(near, wanted) or wanted
            near = self.problem.final_scales(settings, spent)[0]
        return near, settings

    def picks(self, settings: Settings) -> Picks:
        return tuple(
            index.get(settings.get(choice.name, choice.options[0].value), 0)
            for choice, index in zip(self.choices, self._option_index, strict=True)
        )

    def offsets(self, scale: Fidelity, settings: Settings) -> list[float]:
        offsets = []
        for numeric in self.numerics:
            rule = numeric.rule(scale, settings)
            offsets.append(numeric.offset(rule, float(settings.get(numeric.name, rule))))
        return offsets

    def points(self, runs: Sequence[Run]) -> EncodedRuns:
        return self.place(
            [scale for scale, _ in runs],
            [self.picks(settings) for _, settings in runs],
            [self.offsets(scale, settings) for scale, settings in runs],
        )

    def place(
        self, scales: Sequence[Fidelity], picks: Sequence[Picks], offsets: Sequence[Sequence[float] | Floats]
    ) -> EncodedRuns:
        params = np.array([scale.params for scale in scales], dtype=float)
        tokens = np.array([scale.tokens for scale in scales], dtype=float)
        unique = self.problem.unique_tokens
        fresh = effective_tokens(tokens, unique) / effective_tokens(self.origin.tokens, unique)
        shaped = np.array(offsets, dtype=float).reshape(len(scales), len(self.numerics))
        return EncodedRuns(
            size=np.log(params / self.origin.params),
            tokens=np.log(tokens / self.origin.tokens),
            fresh_tokens=np.log(fresh),
            context=np.log([self._context(scale) / self._context(self.origin) for scale in scales]),
            offsets=np.clip(shaped, -_LARGEST_OFFSET, _LARGEST_OFFSET),
            picks=np.array(picks, dtype=np.int64).reshape(len(scales), len(self.choices)),
            transfer_noise=np.zeros((len(scales), len(TransferNoise._fields))),
        )


def _importance(numeric: NumericParam) -> tuple[bool, float]:
    """Those that a parabola cannot describe come first, and then those whose rule is expected to lose the most."""
    return bool(numeric.can_diverge or numeric.per_choice or numeric.follows), numeric.curvature * numeric.spread**2
