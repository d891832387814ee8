"""Maps a script's settings to points of the unit cube, and back."""

import math

import numpy as np
from numpy.typing import NDArray

from autotune.space.domains import Range
from autotune.space.script_space import ScriptSpace
from autotune.space.values import Settings, Value

Floats = NDArray[np.float64]


class UnitCube:
    """A point has one coordinate for each searched parameter. A list's values divide theirs equally."""

    def __init__(self, space: ScriptSpace) -> None:
        self._space, self._domains = space, {name: _ordered(each) for name, each in space.searched.items()}
        self.dimensions = len(self._domains)
        self._widths = [
            len(each) if isinstance(each, tuple) and _is_unordered(each) else 1 for each in self._domains.values()
        ]
        self.groups = np.repeat(np.arange(self.dimensions), self._widths)
        """The parameter of each feature."""

    def point(self, settings: Settings) -> Floats:
        """A parameter that is not in use has NaN."""
        return np.array([_share(each, settings.get(name)) for name, each in self._domains.items()], dtype=float)

    def settings(self, point: Floats) -> dict[str, Value] | None:
        """Returns None if they break a constraint."""
        pairs = zip(self._domains.items(), point.tolist(), strict=True)
        return self._space.realise({name: _value(each, share) for (name, each), share in pairs})

    def features(self, points: Floats) -> Floats:
        """Words have no order, so each gets a feature of its own."""
        columns = [np.zeros((len(points), 0))]
        for shares, width, domain in zip(points.T, self._widths, self._domains.values(), strict=True):
            if isinstance(domain, tuple):
                index = np.minimum(np.floor(shares * len(domain)), len(domain) - 1)[:, None]
                column = (index == np.arange(width)) / math.sqrt(2) if width > 1 else index / (len(domain) - 1)
            else:
                column = shares[:, None]
            columns.append(np.nan_to_num(column, nan=0.5))
        return np.hstack(columns)


def _is_unordered(domain: tuple[Value, ...]) -> bool:
    return any(isinstance(each, str | bool) for each in domain)


def _ordered(domain: Range | tuple[Value, ...]) -> Range | tuple[Value, ...]:
    if isinstance(domain, Range):
        return tuple(sorted(domain.values)) or domain
    return domain if _is_unordered(domain) else tuple(sorted(domain))


def _ends(domain: Range) -> tuple[float, float]:
    """The first and the last of a few steps get as wide a share as the others."""
    half = (domain.step or domain.whole) / 2
    low, high = max(domain.low - half, domain.low / 2) if domain.log else domain.low - half, domain.high + half
    return (math.log(low), math.log(high)) if domain.log else (low, high)


def _share(domain: Range | tuple[Value, ...], value: Value | None) -> float:
    if value is None:
        return math.nan
    if isinstance(domain, tuple):
        return (domain.index(value) + 0.5) / len(domain)
    low, high = _ends(domain)
    return ((math.log(float(value)) if domain.log else float(value)) - low) / (high - low)


def _value(domain: Range | tuple[Value, ...], share: float) -> Value:
    if isinstance(domain, tuple):
        return domain[min(int(share * len(domain)), len(domain) - 1)]
    low, high = _ends(domain)
    place = low + share * (high - low)
    return domain.nearest(math.exp(place) if domain.log else place)
