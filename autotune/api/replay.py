"""Tries the search on a finished sweep."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.core.budget import Budget, parse_allowance
from autotune.core.errors import InputError
from autotune.core.units import NUMBER, parse_count
from autotune.replay.curve_table import read_curves
from autotune.replay.curves import CurveReplay, replay_curves
from autotune.replay.runner import Replay, SweepRunner
from autotune.replay.sweep import describe, flops, read_sweep
from autotune.scaling.runs import Pairs
from autotune.search.problem import Fidelity
from autotune.search.study import open_study


def replay(
    table: Path | str,
    target: str,
    vary: Sequence[str],
    search_budget: str = "25%",
    seed: int = 0,
    where: Mapping[str, str] | None = None,
    columns: Pairs = (),
) -> Replay:
    """Choose the `vary` settings for the runs at `target`, buying only the table's other rows."""
    scale = _parse_target(target)
    runner = SweepRunner(read_sweep(table, vary, where, columns), scale)
    allowance = parse_allowance(search_budget, Budget(flops(runner.target), "flops")).amount
    cheapest = min(runner.problem.trial_scales(), key=flops)
    if allowance < flops(cheapest):
        raise InputError(
            f"--search-budget {search_budget} is {allowance:.3g} FLOPs, and the cheapest run, at "
            f"{describe(cheapest)}, costs {flops(cheapest):.3g}. Give more, or a larger --target."
        )
    return runner.run(open_study(runner.problem, None, seed), allowance)


def replay_table_of_curves(
    table: Path | str, length: str, metric: str, maximizes: bool, budget: str, seed: int = 0
) -> CurveReplay:
    """`budget` is a number of whole runs, such as `4x`."""
    if not (match := re.fullmatch(rf"\s*({NUMBER})\s*[x\u00d7]\s*", budget.lower())):
        raise InputError(f"Cannot read --budget {budget}. Give a number of whole runs, such as 4x.")
    curves = read_curves(Path(table).expanduser(), length, metric)
    return replay_curves(curves, maximizes, float(match[1]) * curves.full, seed)


def _parse_target(text: str) -> Fidelity:
    try:
        params, tokens = map(parse_count, text.split(","))
    except ValueError:
        params = tokens = 0.0
    if not (params and tokens):
        raise InputError(f"Cannot read --target {text!r}. Write PARAMS,TOKENS, such as 1.07B,20B.")
    return Fidelity(params, tokens)
