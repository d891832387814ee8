"""The JSON Schema of recipe.yaml. `python -m autotune.recipe.schema` prints it."""

import inspect
import json
from dataclasses import Field
from typing import Any

from autotune.core.units import NUMBER
from autotune.recipe.model import SCRIPT_FIELDS, Recipe
from autotune.tasks.registry import OWN_LOOP, SCRIPT
from autotune.techniques.base import Technique
from autotune.techniques.catalogue import CATALOGUE, OWN, PARAMETERS, SLOTS, SWITCHES

_COUNTS = ("seq_len", "batch_tokens", "steps", "tokens")


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    keys = schema["properties"]
    for name in _COUNTS:
        ways = [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": f"^{NUMBER} ?[kKmMbBgGtT]?$"}]
        keys[name] = {"description": keys[name].get("description", keys[name]["title"]), "anyOf": ways}
    keys["techniques"] |= {"properties": _techniques(), "description": "Any other name is a technique of your own."}
    keys["model"]["anyOf"] = keys["model"].pop("oneOf")
    required = schema.pop("required")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "An autotune recipe",
        "required": [name for name in required if name not in SCRIPT_FIELDS],
        "if": {"properties": {"task": {"enum": [OWN_LOOP, SCRIPT]}}, "required": ["task"]},
        "else": {"required": required},
    }


def _summary(entry: type[Technique]) -> str:
    return (inspect.getdoc(entry) or "").partition("\n")[0]


def _parameter(field: Field[Any]) -> dict[str, Any]:
    about, kind = field.metadata, {bool: "boolean", int: "integer", float: "number", str: "string"}[type(field.default)]
    limits = {"minimum": about["low"], "maximum": about["high"]} if "low" in about else {}
    return {"type": kind, "default": field.default, **limits} | (
        {"enum": list(about["options"])} if "options" in about else {}
    )


def _techniques() -> dict[str, Any]:
    switches = [name for name in SWITCHES if name not in OWN]
    return {
        **{
            slot: {"enum": [entry.name for entry in entries if entry.name not in OWN]}
            for slot, entries in SLOTS.items()
        },
        **{name: {"type": "boolean", "description": _summary(CATALOGUE[name])} for name in switches},
        **{name: _parameter(field) for name, field in PARAMETERS.items() if name.partition(".")[0] not in OWN},
    }


def schema_text() -> str:
    """Returns the schema with a line for each key, so that a change is easy to read."""

    def written(value: Any, depth: int) -> str:
        if not isinstance(value, dict) or (len(flat := json.dumps(value)) < 200 and depth):
            return json.dumps(value)
        lines = (f"{'  ' * (depth + 1)}{json.dumps(key)}: {written(each, depth + 1)}" for key, each in value.items())
        return "{\n" + ",\n".join(lines) + "\n" + "  " * depth + "}" if value else flat

    return written(recipe_schema(), 0) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
