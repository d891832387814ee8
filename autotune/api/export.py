"""Writes a run's recipe, model or trials for another tool."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.api.load import locate_model
from autotune.core.errors import InputError, unknown
from autotune.core.extras import require
from autotune.exports.deepspeed_json import deepspeed_json
from autotune.exports.trainer_args import trainer_args
from autotune.exports.trials_csv import trials_csv
from autotune.io.jsonio import to_json
from autotune.io.textfile import read_json
from autotune.journal.file import read_state
from autotune.recipe.model import Recipe
from autotune.run.config import PathLike
from autotune.space.reading import SpaceLike, read_space

FORMATS = ("deepspeed", "transformers", "trainer-args", "csv")


@dataclass(frozen=True)
class Export:
    format: str
    out: Path
    left_out: tuple[str, ...] = ()
    """What the format cannot express."""
    notes: tuple[str, ...] = ()


def export(
    run: PathLike, *, format: str, out: PathLike, adapter: bool = False, space: SpaceLike | None = None
) -> Export:
    """`run` is a run's folder or, for `deepspeed` and `trainer-args`, also a recipe. Nothing is overwritten.

    With `adapter`, LoRA is not merged. `space` is the one that has any techniques of your own.
    """
    name, source, target = str(format).strip().lower().replace("_", "-"), Path(run).expanduser(), Path(out).expanduser()
    if name not in FORMATS:
        raise unknown("format", format, FORMATS)
    if adapter and name != "transformers":
        raise InputError("--adapter is for --format transformers. Drop it.")
    if target.exists() and (name != "transformers" or not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--out {out} already exists, and nothing is overwritten. Choose another.")
    read_space(space)  # which makes its techniques known
    if name == "transformers":
        return _model(source, target, adapter)
    if name == "csv":
        state = read_state(run)
        _write(target, trials_csv(state), "utf-8-sig")  # Excel needs the mark
        return Export(name, target, notes=() if state.trials or state.calls else ("The run has no trials.",))
    recipe = Recipe.load(source)
    made = (deepspeed_json if name == "deepspeed" else trainer_args)(recipe.without_history(), _steps(recipe, source))
    made.left_out += ["changes: the last learning rate holds throughout"] if recipe.changes else []
    _write(target, to_json(made.values, indent=2) + "\n", "utf-8")
    return Export(name, target, tuple(made.left_out))


def _steps(recipe: Recipe, run: Path) -> int:
    """Other trainers count steps, not time: as many as the run took, or else as were planned."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        result = read_json(run / "result.json")
        if result["status"] == "finished" and (recipe.forecast is None or recipe.forecast_holds):
            return max(1, int(result["tokens"]) // recipe.batch_tokens)
    return max(1, min(recipe.steps, recipe.planned_tokens // recipe.batch_tokens))


def _cannot_write(target: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {target}: {error.strerror or error}. Choose another --out.")


def _write(target: Path, text: str, encoding: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(text.encode(encoding, "replace"))
    except OSError as error:
        raise _cannot_write(target, error) from None


def _model(run: Path, target: Path, adapter: bool) -> Export:
    from autotune.tasks.saved import MANIFEST

    saved, caveats = locate_model(run)
    if not any((saved / name).is_file() for name in (MANIFEST, "model.safetensors")):
        raise InputError(f"There is no saved model in {run}. Give a run that has saved one, or a checkpoint.")
    require("transformers", "--format transformers")
    from autotune.exports.transformers_folder import write_transformers
    from autotune.tasks.hf import hub

    hub.silence_logs()
    partial = target.absolute().with_name(f".{target.absolute().name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise _cannot_write(target, error) from None
    try:
        notes, left_out = write_transformers(saved, partial, adapter)
        for weights in partial.glob("*.safetensors"):
            weights.chmod(partial.stat().st_mode & 0o666)  # the library writes them owner-only
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Export("transformers", target, tuple(left_out), (*caveats, *notes))
