"""What the user has pinned or narrowed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.core.errors import InputError, unknown
from autotune.core.files import read_yaml_mapping
from autotune.core.units import parse_count
from autotune.techniques.catalogue import CATALOGUE, PARAMETERS, SETTING_NAMES, SLOTS, SWITCHES
from autotune.techniques.stack import Value, read_setting

# name: (lowest, highest, whole)
_NUMBERS = {
    "params": (1e3, 1e12, True),
    "seq_len": (2, 2**20, True),
    "batch_tokens": (2, 2**30, True),
    "lr": (1e-12, 1e6, False),
    "weight_decay": (0, 1e3, False),
    "layout.dp": (1, 2**20, True),
    "layout.zero": (0, 3, True),
    "layout.micro_batch": (1, 2**20, True),
}
_ALSO_KNOWN_AS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    **{name: entry.settings[0] for name, entry in CATALOGUE.items() if entry.settings},
}


@dataclass(frozen=True)
class Space:
    """The default space, less what is pinned, with some slots narrowed to a list of their entries."""

    pins: dict[str, Value] = field(default_factory=dict)
    narrowed: dict[str, tuple[Value, ...]] = field(default_factory=dict)

    def options(self, name: str, by_speed: bool = False) -> tuple[Value, ...]:
        """What a slot or switch may be, the formula's first.

        Speed decides some and loss the rest; `by_speed` says whose options are wanted.
        """
        if name in SLOTS:
            entry = SLOTS[name][0]
            every: tuple[Value, ...] = tuple(each.name for each in SLOTS[name] if each.searched or each.in_formula)
        else:
            entry = SWITCHES[name]
            every = (entry.in_formula, not entry.in_formula) if entry.searched else (entry.in_formula,)
        if entry.chosen_by_speed != by_speed:
            return ()
        return (self.pins[name],) if name in self.pins else self.narrowed.get(name, every)

    def choices(self, by_speed: bool = False) -> dict[str, tuple[Value, ...]]:
        return {name: options for name in (*SLOTS, *SWITCHES) if (options := self.options(name, by_speed))}

    def starting_point(self) -> dict[str, Value]:
        """What is pinned, and the first option of every choice that loss decides."""
        return {name: options[0] for name, options in self.choices().items()} | self.pins

    def count(self, name: str) -> int | None:
        return int(self.pins[name]) if name in self.pins else None


def read_space(file: Path | None, assignments: Mapping[str, object] | Sequence[str] | str) -> Space:
    """From `--space` and `--set`. In a file a list narrows a slot; `--set` wins over the file."""
    pins: dict[str, Value] = {}
    narrowed: dict[str, tuple[Value, ...]] = {}
    written = flatten(read_yaml_mapping(file)) if file else {}
    for origin, settings in ((f"{file}: ", written), ("", read_assignments(assignments))):
        for name, given in settings.items():
            try:
                if isinstance(given, list | tuple) and given and (name in SLOTS or name in SWITCHES):
                    narrowed[name] = tuple(dict.fromkeys(read_setting(name, each) for each in given))
                else:
                    pins[name] = _read(name, given)
            except InputError as error:
                raise InputError(f"{origin}{error}") from None
    _pin_owners(pins)
    return Space(pins, narrowed)


def read_assignments(assignments: Mapping[str, object] | Sequence[str] | str) -> dict[str, object]:
    if isinstance(assignments, Mapping):
        return flatten(assignments)
    settings: dict[str, object] = {}
    for text in [assignments] if isinstance(assignments, str) else assignments:
        name, equals, value = str(text).partition("=")
        if not equals:
            raise InputError(f"--set {text} has no value. Write it as NAME=VALUE, such as lr=3e-4.")
        settings |= flatten({name: value})
    return settings


def flatten(settings: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """`layout: {zero: 1}` and `layout.zero: 1` are one setting, as are `seq-len` and `seq_len`."""
    flat: dict[str, object] = {}
    for key, value in settings.items():
        name = prefix + str(key).strip().lower().replace("-", "_")
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _read(name: str, given: object) -> Value:
    if name in SETTING_NAMES:
        return read_setting(name, given)
    if name in CATALOGUE and CATALOGUE[name].slot:
        raise InputError(f"{name} fills a slot. Set {CATALOGUE[name].slot}={name}.")
    if name in _ALSO_KNOWN_AS:
        raise InputError(f"Unknown setting {name!r}. Did you mean {_ALSO_KNOWN_AS[name]!r}?")
    if name not in _NUMBERS:
        raise unknown("setting", name, [*_NUMBERS, *SETTING_NAMES])
    low, high, whole = _NUMBERS[name]
    try:
        number = parse_count(str(given))
    except ValueError:
        number = math.nan
    if not low <= number <= high or (whole and abs(number - round(number)) > 1e-3):
        raise InputError(f"{name} is {given!r}. Give one {'whole ' if whole else ''}number from {low:g} to {high:g}.")
    return round(number) if whole else number


def _pin_owners(pins: dict[str, Value]) -> None:
    """Setting `wsd.decay` asks for that schedule."""
    for name in [name for name in pins if name in PARAMETERS]:
        owner = CATALOGUE[name.partition(".")[0]]
        selector, wanted = (owner.slot, owner.name) if owner.slot else (owner.name, True)
        if pins.setdefault(selector, wanted) != wanted:
            raise InputError(f"{name} has no effect with {selector}={pins[selector]}. Drop one of the two.")
