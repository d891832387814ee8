"""Reads a sweep configuration of Weights & Biases."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.core.errors import InputError, unknown
from autotune.space.domains import Domain, number, read_domain, unquoted

_OWN_KEYS = ("method", "program", "metric", "early_terminate")
_SPECIFIERS = ("value", "values", "distribution", "min", "max")
_DISTRIBUTIONS = (
    *("int_uniform", "uniform", "log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values"),
    *("normal", "log_normal"),
)
_USUAL_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_DEVIATIONS = 3


@dataclass(frozen=True)
class WandbSweep:
    domains: Mapping[str, Domain]
    metric: str | None
    maximizes: bool
    program: str | None
    template: Sequence[str]

    def arguments(self, names: Sequence[str], macro: str = "${args}") -> list[str]:
        """With placeholders for these parameters, as W&B's agent would pass them."""
        dashes = "--" if macro == "${args}" else ""
        return [f"{dashes}{name}={{{name}}}" for name in names]

    def command(self, names: Sequence[str]) -> list[str]:
        words = {"${env}": [], "${interpreter}": ["python"], "${program}": [self.program or ""]}
        words |= {macro: self.arguments(names, macro) for macro in ("${args}", "${args_no_hyphens}")}
        if other := next((each for each in self.template if each.startswith("${") and each not in words), None):
            raise InputError(f"The sweep's command has {other}, which is not supported. Give the command after --.")
        return [word for each in self.template for word in words.get(each, [each])]


def is_sweep(given: Mapping[str, Any]) -> bool:
    if not isinstance(parameters := given.get("parameters"), Mapping):
        return False
    has_own_key = any(isinstance(given.get(key), str | Mapping) and "low" not in given[key] for key in _OWN_KEYS)
    specifies = any(isinstance(each, Mapping) and {*_SPECIFIERS} & each.keys() for each in parameters.values())
    return specifies or (has_own_key and all(isinstance(each, Mapping) for each in parameters.values()))


def read_sweep(given: Mapping[str, Any]) -> WandbSweep:
    metric, command = given.get("metric") or {}, given.get("command") or _USUAL_COMMAND
    if not isinstance(metric, Mapping) or (goal := metric.get("goal", "minimize")) not in ("minimize", "maximize"):
        raise InputError("metric should have a name, and a goal that is minimize or maximize.")
    if isinstance(command, str) or not isinstance(command, Sequence):
        raise InputError("command should be a list, with one argument on each line.")
    name, program = (None if each is None else str(each) for each in (metric.get("name"), given.get("program")))
    return WandbSweep(dict(_domains(given["parameters"])), name, goal == "maximize", program, [*map(str, command)])


def _domains(parameters: Any, prefix: str = "") -> Iterator[tuple[str, Domain]]:
    for name, each in parameters.items():
        if not isinstance(each, Mapping):
            raise InputError(f"{name} should have a value, a list of values, or a min and a max.")
        if isinstance(each.get("parameters"), Mapping):
            yield from _domains(each["parameters"], f"{prefix}{name}.")
        elif "value" in each or "values" in each:
            values = each["values"] if isinstance(each.get("values"), list) else [each.get("value", each.get("values"))]
            yield f"{prefix}{name}", read_domain(str(name), [*map(_argument, values)])
        else:
            yield f"{prefix}{name}", read_domain(str(name), _range(str(name), each))


def _argument(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else "None" if value is None else unquoted(value)


def _range(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    def read(key: str, default: float | None = None) -> float:
        if (value := number(given[key]) if key in given else default) is None:
            raise InputError(f"{name} needs a number as its {key}.")
        return value

    is_whole = all(isinstance(given.get(key), int) for key in ("min", "max"))
    named = str(given.get("distribution", "int_uniform" if is_whole else "uniform"))
    kind, step = named.removeprefix("q_"), read("q", 1) if named.startswith("q_") else None
    if kind not in _DISTRIBUTIONS:
        raise InputError(f"{name}: {unknown('distribution', named, _DISTRIBUTIONS)}")
    if kind.endswith("normal"):
        low, high = (read("mu", 0) + sign * _DEVIATIONS * read("sigma", 1) for sign in (-1, 1))
    else:
        low, high = read("min"), read("max")
    if "log" in kind and not kind.endswith("_values"):  # the bounds are logarithms
        low, high = sorted(math.exp(min(700, -each if "inv" in kind else each)) for each in (low, high))
    if kind == "int_uniform" or step:
        step = step or 1  # W&B rounds to multiples of it
        low, high = (round(each / step) * step for each in (max(low, step) if "log" in kind else low, high))
        return {"low": low, "high": high, "log": "log" in kind, "step": step}
    return {"low": float(low), "high": float(high), "log": "log" in kind}
