"""recipe.yaml."""

from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from autotune.core.errors import InputError
from autotune.core.files import explain, read_yaml_mapping, write_atomically
from autotune.core.layout import Layout
from autotune.recipe.model import FORMAT, TRAINERS_OWN, Data, Forecast, Recipe
from autotune.tasks.catalogue import OWN_LOOP
from autotune.tasks.shapes import Shape
from autotune.tasks.sizes import Size

_HEADER = "# An autotune recipe. Run it with: autotune train recipe.yaml\n"
_COMMENTS = {
    "budget": "What `autotune train` spends when given no --budget.",
    "steps": "Exact under a FLOP budget; under a time budget, only an upper limit.",
    "tokens": "How many the run was planned to see.",
    "layout": "Changes speed and memory only. dp x micro_batch x grad_accum x seq_len = batch_tokens.",
    "forecast": "The validation score, with a 90% interval, predicted before training.",
}
_FOR_EXAMPLES = {"seq_len": "This task counts whole examples: batch_tokens and tokens are numbers of examples."}
_PARTS: list[tuple[str, type[BaseModel]]] = [
    ("data", Data),
    ("model", Shape),
    ("model", Size),
    ("layout", Layout),
    ("forecast", Forecast),
]
_KEYS = [
    *Recipe.model_fields,
    *(f"{name}.{key}" for name, part in _PARTS for key in part.model_fields),
]


def save_recipe(recipe: Recipe, path: Path) -> None:
    text, comments = _HEADER, _COMMENTS | (_FOR_EXAMPLES if recipe.seq_len == 1 else {})
    unused = set(TRAINERS_OWN) if recipe.task == OWN_LOOP else None
    for key, value in recipe.model_dump(mode="json", exclude_none=True, exclude=unused).items():
        if key in ("data", "model"):
            value = {name: each for name, each in value.items() if each != {}}
        if key in ("parameters", "limits") and not value:
            continue
        if key in comments:
            text += f"# {comments[key]}\n"
        text += yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=1000)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text)


def load_recipe(path: Path) -> Recipe:
    if path.is_dir():
        path /= "recipe.yaml"
    document = read_yaml_mapping(path)
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has recipe format {version}, and this version reads {FORMAT}. Upgrade autotune.")
    try:
        return Recipe.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error, _KEYS)}") from None
