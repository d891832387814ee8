"""What a setting may be: one value, a list, or a range; from YAML, Optuna or Ray Tune."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.core.errors import InputError, unknown
from autotune.core.units import parse_count
from autotune.techniques.stack import Value

RANGE_KEYS = ("low", "high", "log", "step", "default")
_WIDE = 10


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    step: float | None = None
    whole: bool = False
    default: float | None = None
    values: tuple[float, ...] = ()
    """If given, only these are allowed."""

    @property
    def start(self) -> float:
        """Where a search begins, if there is no rule for it."""
        middle = math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2
        return self.nearest(middle if self.default is None else self.default)

    def nearest(self, wanted: float) -> float:
        if self.values:
            scale = math.log if self.log and wanted > 0 else float
            return min(self.values, key=lambda value: abs(scale(value) - scale(wanted)))
        if not self.step:
            value = min(self.high, max(self.low, float(f"{wanted:.4g}")))
            return round(value) if self.whole else value
        steps = min(
            math.floor((self.high - self.low) / self.step + 1e-9), max(0, round((wanted - self.low) / self.step))
        )
        value = float(f"{self.low + steps * self.step:.12g}")
        return round(value) if self.whole else value


Domain = Value | tuple[Value, ...] | Range


def is_range(given: object) -> bool:
    return isinstance(given, Mapping) and not {"low", "high"}.isdisjoint(given)


def read_domain(name: str, given: Any) -> Domain:
    library = type(given).__module__.partition(".")[0]
    if library == "optuna":
        given = _from_optuna(given)
    elif library == "ray":
        given = _from_tune(name, given)
    elif isinstance(given, Mapping) and set(given) == {"grid_search"}:
        given = given["grid_search"]
    if isinstance(given, Range):
        return given
    if isinstance(given, Mapping):
        return _read_range(name, given)
    if isinstance(given, list | tuple | range):
        if not given:
            raise InputError(f"{name} has an empty list. Give at least one value.")
        values = tuple(dict.fromkeys(_plain(name, each) for each in given))
        return values if len(values) > 1 else values[0]
    return _plain(name, given)


def _plain(name: str, given: Any) -> Value:
    given = given.item() if type(given).__module__ == "numpy" and given.ndim == 0 else given
    if not isinstance(given, bool | int | float | str):
        raise InputError(
            f"{name} is {given!r}, which a recipe cannot hold. Give a number, a word, true or false, "
            "a list of those, or a range such as {low: 0, high: 1}."
        )
    return given


def number(given: object) -> float | None:
    """Returns None if it is not a number. Text is parsed, since YAML reads 3e-4 and 1M as text."""
    if isinstance(given, int | float):
        return given if math.isfinite(given) and not isinstance(given, bool) else None
    text = str(given).strip()
    try:
        return -parse_count(text[1:]) if text.startswith("-") else parse_count(text)
    except ValueError:
        return None


def unquoted(given: Any) -> Any:
    """YAML reads 3e-4 as text. Any other text stays as it is written, as a version such as "3.10" must."""
    if isinstance(given, list):
        return [*map(unquoted, given)]
    return (
        float(given)
        if isinstance(given, str) and re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d\d?", given) and number(given) is not None
        else given
    )


def _read_range(name: str, given: Mapping[str, Any]) -> Domain:
    for key in given:
        if key not in RANGE_KEYS:
            raise InputError(f"{name}: {unknown('key', key, RANGE_KEYS)}")
    numbers = {key: number(value) for key, value in given.items() if key != "log" and value is not None}
    for key in ("low", "high", *numbers):
        if numbers.get(key) is None:
            raise InputError(f"{name} needs a number as its {key}, as in {{low: 0, high: 1}}.")
    low, high, step, default = numbers["low"] or 0, numbers["high"] or 0, numbers.get("step"), numbers.get("default")
    # Bounds of 0 and 1 nearly always mean a fraction.
    whole = all(isinstance(each, int) for each in numbers.values()) and ((low, high) != (0, 1) or step is not None)
    log = given.get("log", low > 0 and high >= _WIDE * low)
    if not isinstance(log, bool):
        raise InputError(f"{name} has log: {log!r}. Give true or false.")
    if low > high or not low <= (low if default is None else default) <= high:
        raise InputError(f"{name} runs from {low:g} to {high:g}. Put low below high, and any default between them.")
    if (log and low <= 0) or (step is not None and step <= 0):
        raise InputError(f"{name} needs a step above zero, and with log: true a low above zero. Raise it.")
    return low if low == high else Range(low, high, log, step, whole, default)


def _from_optuna(given: Any) -> Any:
    if hasattr(given, "choices"):
        return given.choices
    return {key: getattr(given, key, None) for key in ("low", "high", "log", "step")}


def _from_tune(name: str, given: Any) -> Any:
    if hasattr(given, "categories"):
        return given.categories
    low, high = getattr(given, "lower", math.inf), getattr(given, "upper", math.inf)
    if not math.isfinite(low) or not math.isfinite(high):
        raise InputError(f"{name} is a Ray Tune domain with no bounds. Use uniform, loguniform, randint or choice.")
    sampler = given.get_sampler()
    step = getattr(sampler, "q", None)
    log = type(getattr(sampler, "sampler", sampler)).__name__.endswith("LogUniform")
    if type(given).__name__ != "Integer":
        return {"low": float(low), "high": float(high), "log": log, "step": step}
    # randint leaves its upper bound out; qrandint keeps it, unless its step is one.
    if step in (None, 1):
        return {"low": low, "high": high - 1, "log": log, "step": 1}
    return {"low": math.ceil(low / step) * step, "high": high, "log": log, "step": step}
