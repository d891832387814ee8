"""A finished run in a few lines: what was chosen, what it cost, and where the files are."""

import shlex
from pathlib import Path

from autotune.api.display import describe_forecast
from autotune.api.result import Result
from autotune.core.budget import describe_amount
from autotune.core.units import format_count
from autotune.recipe.model import Recipe


def describe_model(recipe: Recipe) -> str:
    shape = recipe.model
    sizes = f"{format_count(shape.params)} parameters ({format_count(recipe.architecture.weights)} with embeddings)"
    return f"{sizes}, width {shape.width}, depth {shape.layers}"


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def summarise(result: Result) -> str:
    rows: list[tuple[str, str]] = []
    if result.test is not None:
        rows.append(("Result", f"{result.test:.3f} bits per byte on test, {result.validation:.3f} on validation"))
    if result.forecast:
        rows.append(("Forecast", f"{describe_forecast(result.forecast)} on validation"))
    if recipe := result.recipe:
        tokens = format_count(result.tokens) if result.tokens else f"about {format_count(recipe.tokens or 0)}"
        rows += [
            ("Model", f"{describe_model(recipe)}, tokenizer {recipe.data.tokenizer}"),
            (
                "Training",
                f"{tokens} tokens in batches of {recipe.batch_tokens}, sequences of {recipe.seq_len}",
            ),
            ("", f"lr {recipe.lr:g}, weight decay {recipe.weight_decay:g}"),
            ("Techniques", ", ".join(each.name for each in recipe.stack.techniques if not each.always)),
            ("Layout", recipe.layout.describe()),
        ]
    if result.trials or result.failed_trials:
        rows.append(
            (
                "Trials",
                f"{result.trials} finished" + f", {result.failed_trials} failed" * bool(result.failed_trials),
            )
        )
    budget, folder = result.budget, _shown(result.folder)
    rows += [
        (
            "Spent",
            f"{describe_amount(budget.spent, budget.unit)} of {describe_amount(budget.total, budget.unit)}",
        ),
        (
            "",
            ", ".join(
                f"{name} {describe_amount(amount, budget.unit)}" for name, amount in budget.phases.items() if amount
            ),
        ),
    ]
    rows += [("Note", note) for note in result.notes]
    files = [name for name in ("recipe.yaml", "model/", "result.json", "logs/") if (result.folder / name).exists()]
    rows.append(("Files", f"{folder}: {', '.join(files)}"))
    if result.status == "searched":
        rows.append(("Next", f"autotune train {shlex.quote(str(folder / 'recipe.yaml'))}"))
    return "\n".join(f"{label:<11} {text}" for label, text in rows)
