"""Every technique, in the order their hooks run, and the settings that select them."""

import inspect
from dataclasses import Field, fields
from typing import Any

from autotune.techniques import model, optimization, schedules, system
from autotune.techniques.base import Technique

CATALOGUE: dict[str, type[Technique]] = {
    entry.name: entry
    for module in (model, optimization, schedules, system)
    for entry in vars(module).values()
    if inspect.isclass(entry) and issubclass(entry, Technique) and hasattr(entry, "name")
}

SLOTS: dict[str, list[type[Technique]]] = {
    entry.slot: sorted((each for each in CATALOGUE.values() if each.slot == entry.slot), key=lambda e: not e.in_formula)
    for entry in CATALOGUE.values()
    if entry.slot
}
"""Each slot's entries, the formula's first."""

SWITCHES = {name: entry for name, entry in CATALOGUE.items() if not entry.slot and not entry.always}

PARAMETERS: dict[str, Field[Any]] = {
    f"{name}.{field.name}": field for name, entry in CATALOGUE.items() for field in fields(entry)
}

SETTING_NAMES = (*SLOTS, *SWITCHES, *PARAMETERS)


def describe(entry: type[Technique]) -> dict[str, Any]:
    """An entry as `autotune techniques --json` gives it."""
    selector = f"{entry.slot}={entry.name}" if entry.slot else f"{entry.name}=true"
    return {
        "name": entry.name,
        "family": entry.family,
        "searched_by_default": entry.searched,
        "summary": inspect.getdoc(entry),
        "set": list(entry.settings) if entry.always else [selector],
        "parameters": {
            f"{entry.name}.{field.name}": {"default": field.default, **field.metadata} for field in fields(entry)
        },
    }
