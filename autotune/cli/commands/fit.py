"""`autotune fit`."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from autotune.cli.output import JsonFlag, print_json
from autotune.core.units import format_count

if TYPE_CHECKING:
    from autotune.api.fit import FitResult, RunForecast
    from autotune.scaling.loss_law import CredibleInterval

_Repeatable = Annotated[list[str] | None, Parameter(json_list=False)]


def command(
    table: Path,
    /,
    *,
    predict: _Repeatable = None,
    budget: str | None = None,
    where: _Repeatable = None,
    columns: _Repeatable = None,
    plot: Path | None = None,
    json: JsonFlag = False,
) -> None:
    """Fit scaling laws to a table of finished runs.

    Parameters
    ----------
    table
        A CSV or TSV file with params, tokens and loss columns.
    predict
        Forecast the run PARAMS,TOKENS, such as 7B,140B. A third count gives unique tokens. May repeat.
    budget
        Find the best size for this much compute, such as 1e21flops.
    where
        Use only rows with COLUMN=VALUE, such as dataset=c4. May repeat.
    columns
        Which column holds what, as ROLE=NAME, such as loss=eval/ce. May repeat.
    plot
        Draw the runs, the laws and the forecasts in this PNG, SVG or PDF file.
    """
    from autotune.api.fit import fit

    result = fit(table, predict=predict or (), budget=budget, where=where or (), columns=columns or (), plot=plot)
    if json:
        print_json(result.as_json())
    else:
        print("\n".join(_describe(result)), flush=True)
    for note in result.notes:
        print(f"Note: {note}", file=sys.stderr)


def _describe(result: "FitResult") -> Iterator[str]:
    laws = result.laws
    finished = int((~laws.runs.failed).sum())
    yield f"Laws from {finished} runs at {len(laws.cells)} scales (N parameters, D tokens)"
    yield f"  {laws.runs.table.header('loss')} = {laws.loss.formula}"
    if laws.cells.points.epochs.max() > 1:
        yield f"  repeats add at most {laws.loss.formula.repeat_limit:.3g} passes' worth of fresh data to D"
    if laws.cells.points.context.min() < 1:
        yield f"  a quarter of the context multiplies it by {math.exp(laws.loss.formula.context_gain):.3f}"
    for name, law in laws.settings.items():
        yield f"  {name} = {law}  (from {len(law.points)} scales)"
    for prediction in result.predictions:
        yield f"\n{_name(prediction)}"
        yield from _forecasts(prediction)
    if result.best:
        yield f"\nBest for {result.best.flops:.3g} FLOPs: {_name(result.best.run)}"
        yield _line("params", result.best.params)
        yield from _forecasts(result.best.run)


def _name(run: "RunForecast") -> str:
    unique = f" ({format_count(run.unique_tokens)} unique)" if run.unique_tokens < run.tokens else ""
    return f"{format_count(run.params)} parameters x {format_count(run.tokens)} tokens{unique}"


def _forecasts(run: "RunForecast") -> Iterator[str]:
    for name, interval in {"loss": run.loss, **run.settings}.items():
        yield _line(name, interval)


def _line(name: str, interval: "CredibleInterval") -> str:
    write = "{:#.4g}".format if name == "loss" else format_count
    return f"  {name} {write(interval.value)}  (90%: {write(interval.low)} to {write(interval.high)})"
