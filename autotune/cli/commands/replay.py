"""`autotune replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from autotune.cli.output import JsonFlag, print_json
from autotune.core.errors import InputError
from autotune.core.units import format_count

if TYPE_CHECKING:
    from autotune.replay.runner import Replay
    from autotune.replay.sweep import Row
    from autotune.space.values import Settings


def command(
    table: Path,
    /,
    *,
    target: str | None = None,
    vary: str = "lr,batch_tokens",
    search_budget: str = "25%",
    where: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    columns: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    length: str | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    budget: str | None = None,
    seed: int = 0,
    json: JsonFlag = False,
) -> None:
    """Try the search on a finished sweep, or on a table of learning curves.

    The search buys rows outside the target's cell at 6 x params x tokens each, then chooses settings
    for the target without having seen its losses. With --length, the search of scripts buys points of curves instead.

    Parameters
    ----------
    table
        CSV or TSV with columns params, tokens, loss and the settings to vary.
    target
        The cell to choose settings for, as PARAMS,TOKENS: 1.07B,20B.
    vary
        The columns to search, separated by commas.
    search_budget
        A percentage of the target's cost, or FLOPs: 25%, 1e20flops.
    where
        Use only rows with COLUMN=VALUE. Repeats.
    columns
        Which column holds what, as ROLE=NAME, such as loss=eval/ce. May repeat.
    length
        In a table of curves, CSV or Parquet, the column that holds the length, such as epoch.
    maximize
        The curves' metric. Every other column is a parameter.
    minimize
        The same, for a metric that is better when lower.
    budget
        For curves, the cost of so many whole runs: 4x.
    seed
        Seed of the search.
    """
    if length or maximize or minimize or budget:
        if target or where or columns or not (length and budget) or bool(maximize) == bool(minimize):
            raise InputError("For curves, give --length, --budget, and --maximize or --minimize, but no --target.")
        _replay_curves(table, length, maximize or minimize or "", bool(maximize), budget, seed, json)
        return
    if not target:
        raise InputError("Give the --target of a sweep, such as 1.07B,20B, or the --length of a table of curves.")
    from autotune.api.replay import replay
    from autotune.scaling.runs import read_conditions

    result = replay(table, target, vary.split(","), search_budget, seed, read_conditions(where or ()), columns or ())
    if json:
        print_json(_document(result))
    else:
        print("\n".join(_lines(result)))


def _replay_curves(table: Path, length: str, metric: str, maximizes: bool, budget: str, seed: int, json: bool) -> None:
    from autotune.api.replay import replay_table_of_curves

    found = replay_table_of_curves(table, length, metric, maximizes, budget, seed)
    if json:
        print_json(vars(found))
        return
    print(f"Spent {found.spent:g} of {length} on {found.trials} trial(s).")
    chosen = ", ".join(f"{name}={each}" for name, each in found.chosen.items())
    print(f"Reached {found.reached:g} {metric}, with {chosen}.")
    print(f"The table's best is {found.best:g}. The regret is {found.regret:.3f}.")


def _document(result: "Replay") -> dict[str, object]:
    return {
        "chosen": _plain(result.chosen.settings),
        "regret": result.regret(result.chosen),
        "search_flops": result.search_flops,
        "diverged": result.chosen.diverged,
        "best": _plain(result.best.settings),
        "formula_regret": result.regret(result.formula),
        "stop_reason": result.stop_reason,
        "purchases": [
            {
                "line": each.row.line,
                "params": each.row.scale.params,
                "tokens": each.row.scale.tokens,
                "settings": _plain(each.row.settings),
                "loss": each.row.loss,
                "reason": each.reason,
            }
            for each in result.purchases
        ],
    }


def _lines(result: "Replay") -> list[str]:
    lines = []
    for number, each in enumerate(result.purchases, 1):
        lines += [f"{number:3}. {each.reason}", f"     Got {_row(each.row)}"]
    share = result.search_flops / (6 * result.target.params * result.target.tokens)
    lines += [
        result.stop_reason,
        f"Spent {result.search_flops:.3g} FLOPs, {share:.0%} of the target's cost.",
        "",
    ]
    lines.append(f"At {format_count(result.target.params)},{format_count(result.target.tokens)}:")
    for label, row in (("Chosen", result.chosen), ("Formula", result.formula), ("Best", result.best)):
        regret = "" if row.loss is None or label == "Best" else f", regret {result.regret(row):.2%}"
        lines.append(f"  {label:8}{_row(row)}{regret}")
    return lines


def _row(row: "Row") -> str:
    settings = ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in _plain(row.settings).items()
    )
    return f"line {row.line}, {settings}: {'diverged' if row.diverged else f'loss {row.loss:.4f}'}"


def _plain(settings: "Settings") -> dict[str, object]:
    """Counts as whole numbers."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.items()
    }
