"""A line search for the learning rate, and the rate for a whole run that its short forks imply."""

import math
from collections.abc import Mapping

Levels = Mapping[float, float]
"""ln(loss) by the factor on the rate's rule. It is infinite where the fork diverged."""

_FIRST_STEP, _LATER_STEP, _NEAR = 3.0, 4.0, 1.5
_HORIZON_POWER = 0.3
"""The best rate for a fork is higher than for the whole run, by this power of the ratio of their lengths."""
_MEASURING_ERROR, _LEAST_CHANGE = 0.5, 1.3


def next_rates(levels: Levels, tie: float, strides: int = 1) -> list[float]:
    """Returns what to try next, and then what to try if that cannot run: up to `strides` steps, or the other way.

    It is empty once the best is found, or two are within `tie`.
    """
    best = min(sorted(levels), key=levels.__getitem__)
    return [best * step**stride for step in _steps(levels, best, tie) for stride in range(1, strides + 1)]


def _steps(levels: Levels, best: float, tie: float) -> list[float]:
    rates = sorted(levels)
    if levels[best] == math.inf:
        return [1 / _LATER_STEP]
    if len(rates) == 1:  # a short run bears a higher rate, so even a right rule ties with this one
        return [_FIRST_STEP, 1 / _FIRST_STEP]
    if rates[0] < best < rates[-1] or _is_tie(levels, tie):
        return []
    if (vertex := _vertex(levels)) and abs(math.log(vertex / best)) < math.log(_NEAR):
        return []
    return [1 / _LATER_STEP] if best == rates[0] else [_FIRST_STEP]


def _best_in_forks(levels: Levels, tie: float) -> float:
    best = min(sorted(levels), key=levels.__getitem__)
    if _is_tie(levels, tie):
        return math.sqrt(min(levels) * max(levels))
    beyond = best * math.sqrt(_FIRST_STEP) if best == max(levels) else best  # the search stopped while it was gaining
    return min(best * _FIRST_STEP, max(best / _FIRST_STEP, _vertex(levels) or beyond))


def for_whole_run(levels: Levels, tie: float, spent: float, start: float, prior_width: float) -> float:
    """Returns `start` unless the forks point well away from it. The further they point, the more they are believed."""
    if _is_tie(levels, tie) and start in levels:
        return start
    shift = math.log(_best_in_forks(levels, tie) * spent**_HORIZON_POWER / start)
    shift *= shift**2 / (shift**2 + (_MEASURING_ERROR / prior_width) ** 2)
    return start * math.exp(shift) if abs(shift) > math.log(_LEAST_CHANGE) else start


def _is_tie(levels: Levels, tie: float) -> bool:
    return len(levels) == 2 and max(levels.values()) - min(levels.values()) < tie


def _vertex(levels: Levels) -> float | None:
    """The bottom of the parabola through the best rate and the two beside it, if there is one."""
    rates = sorted(levels)
    middle = min(max(1, rates.index(min(rates, key=levels.__getitem__))), len(rates) - 2)
    three = rates[middle - 1 : middle + 2]
    if len(rates) < 3 or any(levels[each] == math.inf for each in three):
        return None
    (a, b, c), (at_a, at_b, at_c) = map(math.log, three), (levels[each] for each in three)
    left, right = (at_b - at_a) / (b - a), (at_c - at_b) / (c - b)
    if right <= left:
        return None
    return math.exp(min(c + 10, max(a - 10, (a + b) / 2 - left * (c - a) / (2 * (right - left)))))
