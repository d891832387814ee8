"""Writes results.md from the measured parts."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

Results = Mapping[str, Mapping[str, Any]]

METHODS = {"ours": "Ours", "formula": "Formula", "random": "Random", "tpe": "TPE", "gp": "GP"}
GOALS = {
    "plain 25%": ("As published (Step Law in-sample), search at 25%", 0.15),
    "shifted 25%": ("Shifted, search at 25%", 0.5),
    "shifted 100%": ("Shifted, search at 100%", 0.2),
}
TILTED = {"tilted 25%": "Tilted, search at 25%", "tilted 100%": "Tilted, search at 100%"}
OTHERS = ("misfitting, plain", "misfitting, shifted", "optimizers, plain", "optimizers, shifted")
TIME_GOALS = {200: 0.2, 2000: 2.0}

TEMPLATE = """\
# Replay on published sweeps

    python -m reports.replay.regret --data ../shared/data --redo ""

Regret is the chosen run's loss over the best in the target's cell, less one. Counts in brackets are
choices that diverged.

## Rate and batch on the Step Law grid

Means over four target cells and ten seeds; the search costs a share of the target's FLOPs. Data: Li et
al., step-law/steplaw. The formula, which is also our prior, was fitted on this grid. A shifted grid has
every rate and batch multiplied by (8, 1/4), (1/8, 4), (4, 4) or (1/4, 1/4), so that the prior is wrong.
A tilted grid has the rate or the batch multiplied by a power of the size or the tokens over the smallest cell's,
so that an exponent is wrong. At 25% the powers are 0.3, 0.5 and 0.7 of either sign, with three seeds. At 100% they are
0.5 of either sign, with one seed. The target at 25% is half the regret of the formula and of TPE.

{main}

Random search and Optuna's TPE and GP tune the smallest cell and scale its best point by the formula's exponents. They
are told the grid's bounds, which ours is not, so shifting does not affect them. TPE and GP sample their first
ten trials at random, and 25% of three of the four targets buys fewer.

Ours, by target:

{cells}

## The rate on other sweeps

Search at 25%, three seeds; shifted by 8 and by 1/8. `misfitting` (Li, Kudugunta and Zettlemoyer) is
scored on four large cells, `optimizers` (Marin's "Fantastic Pretraining Optimizers") on AdamW, Lion, Muon
and SOAP at 537M parameters. Cells hold two to a handful of rates, so the nearest row forgives much.

{others}

## Time to choose a trial

Processor seconds on one core to take in a result and choose the next trial, with four hyperparameters and ten
choices. "From cold" takes in the whole history at once, as on reopening a journal.

{times}

## What was seen in development

The policy's constants were set from first principles and papers; none was searched for. Its
structure was developed on synthetic problems; on four other cells of the Step Law grid (268M,80B; 429M,50B;
429M,40B; 537M,28.4B) with the same shifts and the four scored cells removed; and on the other two sweeps,
including the cells scored above, which are therefore not held out. Those trials led to two changes: best
values may bend away from a power law in tiny runs, and a tight allowance spends nothing on the forecast.

The priors of the loss law were judged on forecasts for small runs on the Python standard library, the other two sweeps
and the scaling tables. The prior for a wrong exponent was tried at three weights on the four development cells, with
powers of 0.6 of either sign. No weight halved the regret at 25%, and nor did buying only larger runs: that share pays
for about six of the smallest runs, or two that are long enough to show a tilt.
"""


def render(results: Results) -> str:
    main = [
        [
            label,
            *(_summary(results, f"{method}|{condition}|") for method in METHODS),
            _verdict(_mean(results, f"ours|{condition}|") <= goal, f"{goal}%"),
        ]
        for condition, (label, goal) in GOALS.items()
    ]
    for condition, label in TILTED.items():
        goal = min(_mean(results, f"{method}|{condition}|") for method in ("formula", "tpe")) / 2
        verdict = _verdict(_mean(results, f"ours|{condition}|") <= goal, f"{goal:.2f}%") if "25%" in condition else ""
        main.append([label, *(_summary(results, f"{method}|{condition}|") for method in METHODS), verdict])
    labels = {condition: label for condition, (label, _) in GOALS.items()} | TILTED
    cells = sorted({name.split("|")[2] for name in results if name.startswith("ours|plain 25%|")})
    by_cell = [
        [label, *(_summary(results, f"ours|{condition}|{cell}|") for cell in cells)]
        for condition, label in labels.items()
    ]
    others = [[name, *(_summary(results, f"{each}|{name}|") for each in ("ours", "formula"))] for name in OTHERS]
    times = []
    for count, goal in TIME_GOALS.items():
        part = results[f"ours|seconds|{count}"]
        seconds = (f"{part[key]:.2f}" for key in ("median", "slowest", "first"))
        times.append([f"{count:,}", *seconds, _verdict(part["median"] < goal, f"{goal:g}")])
    return TEMPLATE.format(
        main=_table(["Grid", *METHODS.values(), "Target"], main),
        cells=_table(["Grid", *cells], by_cell),
        others=_table(["Table", "Ours", "Formula"], others),
        times=_table(["Observations", "Median", "Slowest", "From cold", "Target for the median"], times),
    )


def _mean(results: Results, prefix: str) -> float:
    return statistics.mean(
        regret for name, part in results.items() if name.startswith(prefix) for regret in part["regrets"]
    )


def _summary(results: Results, prefix: str) -> str:
    parts = [part for name, part in results.items() if name.startswith(prefix)]
    diverged, count = sum(part["diverged"] for part in parts), sum(len(part["regrets"]) for part in parts)
    return f"{_mean(results, prefix):.2f}%" + (f" ({diverged} of {count})" if diverged else "")


def _verdict(met: bool, goal: str) -> str:
    return f"{goal}, {'met' if met else '**missed**'}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
