"""Which runs are likely to crash or run out of memory, judging by those that did.

Each failure has suspects: one of its options, a pair of them, a dial as high or as low as it had,
its size, or plain bad luck. A run that met a suspect's condition and ended well clears it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.search.coordinates import Floats, Ints

Mask = NDArray[np.bool_]

_BAD_LUCK = 0.05
_CLOSE = 0.1
_MOST_FAILURES = 24


@dataclass(frozen=True)
class Traits:
    """What might make runs fail: ln(params), ln(each dial's value), and the options taken."""

    size: Floats
    dials: Floats
    picks: Ints

    def joined(self, other: "Traits") -> "Traits":
        return Traits(
            np.concatenate([self.size, other.size]),
            np.concatenate([self.dials, other.dials]),
            np.concatenate([self.picks, other.picks]),
        )


def failure_risk(past: Traits, crashed: Mask, out_of_memory: Mask, runs: Traits) -> Floats:
    """The chance that each of `runs` fails as some past run did."""
    failed = crashed | out_of_memory
    everything, count = past.joined(runs), len(failed)
    risk = np.zeros(len(runs.size))
    for failure in np.flatnonzero(failed)[-_MOST_FAILURES:]:
        priors, conditions = zip(*_suspects(everything, failure, out_of_memory[failure]), strict=True)
        met = np.array(conditions)
        cleared = met[:, :count][:, ~failed].any(axis=1)
        explained = np.minimum(met[:, :count][:, failed].sum(axis=1), 50)
        # Each failure that a suspect explains is one less to put down to luck.
        odds = np.where(cleared, 0.0, np.array(priors) / _BAD_LUCK**explained)
        luck = 0.1 if out_of_memory[failure] else 1.0
        risk = np.maximum(risk, odds @ met[:, count:] / (odds.sum() + luck))
        # Whatever has been cleared, the very same run is not worth a second try.
        risk = np.maximum(risk, met[0, count:])
    return risk


def _suspects(runs: Traits, failure: int, of_memory: bool) -> Iterator[tuple[float, Mask]]:
    """Each suspect's prior odds, and the runs that meet its condition."""
    same = runs.picks == runs.picks[failure]
    higher = runs.dials >= runs.dials[failure] - _CLOSE
    lower = runs.dials <= runs.dials[failure] + _CLOSE
    larger = runs.size >= runs.size[failure] - _CLOSE
    same_size = larger & (runs.size <= runs.size[failure] + _CLOSE)
    unusual = np.flatnonzero(runs.picks[failure])

    yield 0.02, same_size & same.all(axis=1) & (higher & lower).all(axis=1)
    # Memory grows with size whatever else is to blame; a fault in the code does not.
    scope = larger if of_memory else np.ones_like(larger)
    yield (0.1 if of_memory else 0.0002), scope
    if not of_memory:
        yield 0.005, same_size
    for position in range(same.shape[1]):
        yield (0.1 if position in unusual else 0.002), scope & same[:, position]
    for first, second in itertools.combinations(unusual, 2):
        yield 0.01, scope & same[:, first] & same[:, second]
    for dial in range(higher.shape[1]):
        yield (0.05 if of_memory else 0.005), scope & higher[:, dial]
        if not of_memory:
            yield 0.005, lower[:, dial]
