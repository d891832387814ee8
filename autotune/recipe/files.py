"""Writes a recipe's values as recipe.yaml, with comments and without rarely used defaults."""

from pathlib import Path
from typing import Any

from autotune.core.layout import Layout
from autotune.io.files import write_atomically
from autotune.io.yamlfile import to_yaml

_HEADER = "# An autotune recipe. Run it with: autotune train recipe.yaml\n"
_COMMENTS = {
    "budget": "What `autotune train` spends when given no --budget.",
    "script": "The command is run with each of the lengths in turn, in one folder, which is {out}.",
    "steps": "Exact under a FLOP budget; under a time budget, only an upper limit.",
    "tokens": "How many the run was planned to see.",
    "layout": "Changes speed and memory only. dp x micro_batch x grad_accum x seq_len = batch_tokens.",
    "techniques": "`autotune techniques NAME` explains each. A switch that is not listed is off.",
    "early_schedule": "The first steps follow the schedule of a run of another length, as the search's fork did.",
    "changes": "Each holds once so many steps are done.",
    "scaling": "Given another budget or other devices, each of these keeps its ratio to its rule.",
    "origin": "Where this recipe came from.",
    "forecast": "The validation score, with a 90% interval, predicted before training.",
}
_FOR_EXAMPLES = {"seq_len": "This task counts whole examples: batch_tokens and tokens are numbers of examples."}
_SELDOM_USED = ("tp", "pp", "sp", "ep", "recompute", "offload", "half_weights")


def write_recipe(values: dict[str, Any], path: Path) -> None:
    text, comments = _HEADER, _COMMENTS | (_FOR_EXAMPLES if values.get("seq_len", 1) == 1 else {})
    for key, value in values.items():
        if key == "script":
            value = {name: each for name, each in value.items() if each or name == "maximizes"}
        if key in ("data", "model"):
            value = {name: each for name, each in value.items() if each != {}}
        if key == "layout":
            usual = {name: Layout.model_fields[name].default for name in _SELDOM_USED}
            value = {name: each for name, each in value.items() if name not in usual or each != usual[name]}
        if key in ("parameters", "limits", "scaling") and not value:
            continue
        if key in comments:
            text += f"# {comments[key]}\n"
        text += to_yaml({key: value}, compact=key in ("origin", "script"))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text)
