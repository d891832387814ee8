"""What the search of a script aims for: --maximize or --minimize, --require, and --length."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.core.errors import InputError
from autotune.core.units import NUMBER, parse_count

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_REQUIREMENT = re.compile(rf"\s*([^<>=]+?)\s*([<>]=?)\s*([-+]?{NUMBER})\s*", re.IGNORECASE)
_SHORTEST_SHARE = 1 / 81


@dataclass(frozen=True)
class Requirement:
    name: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (match := _REQUIREMENT.fullmatch(text)):
            raise InputError(f"Cannot read --require {text!r}. Write a name, < or >, and a number: 'latency_ms < 20'.")
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.name} {self.comparison} {self.limit:.12g}"

    def holds(self, readings: Mapping[str, float]) -> bool:
        return bool(_COMPARISONS[self.comparison](readings.get(self.name, math.nan), self.limit))

    def excess(self, value: float) -> float:
        """How far the value is on the wrong side of the limit. It is negative on the right side."""
        return value - self.limit if "<" in self.comparison else self.limit - value


@dataclass(frozen=True)
class Length:
    """The script's own measure of how long it trains."""

    name: str
    full: int | float
    least: int | float

    @classmethod
    def parse(cls, given: str | Mapping[str, object]) -> "Length":
        """Reads `epochs=14`, or `steps=500..10000` to give the shortest run as well."""
        text = ",".join(f"{name}={each}" for name, each in given.items()) if isinstance(given, Mapping) else str(given)
        name, _, amounts = map(str.strip, text.partition("="))
        try:
            *least, full = ends = [parse_count(each) for each in amounts.split("..")]
        except ValueError:
            ends = []
        if not name or len(ends) not in (1, 2) or not 0 < ends[0] <= ends[-1]:
            raise InputError(f"Cannot read --length {text}. Write its name and its value for a whole run: epochs=14.")
        if all(each.is_integer() for each in ends) and not re.search(r"\.0+(\.\.|$)", amounts):
            return cls(name, int(full), int(least[0]) if least else math.ceil(_SHORTEST_SHARE * full))
        return cls(name, full, least[0] if least else float(f"{_SHORTEST_SHARE * full:.2g}"))

    def at_most(self, wanted: float) -> int | float:
        """The longest length that the script can be given, up to `wanted`. It may be below the least."""
        if wanted >= self.full:
            return self.full
        return math.floor(wanted + 1e-9) if isinstance(self.full, int) else float(f"{wanted:.3g}")

    def describe(self, amount: float) -> str:
        return f"{self.name} {amount:g}" if self.name else "a whole run"


WHOLE_RUNS = Length("", 1, 1)
"""For a script that has no --length."""


@dataclass(frozen=True)
class Goal:
    metric: str
    """A name, or a regular expression with one group."""
    maximizes: bool
    length: Length = WHOLE_RUNS
    requirements: tuple[Requirement, ...] = ()

    @property
    def sign(self) -> int:
        """The metric times this is higher for a better model."""
        return 1 if self.maximizes else -1

    def allows(self, readings: Mapping[str, float]) -> bool:
        return all(each.holds(readings) for each in self.requirements)

    def shortfall(self, readings: Mapping[str, float]) -> float:
        """The largest share by which the readings miss a limit."""
        shares = (each.excess(readings.get(each.name, math.nan)) / (abs(each.limit) or 1) for each in self.requirements)
        return max((math.inf if math.isnan(each) else each for each in shares), default=0.0)
