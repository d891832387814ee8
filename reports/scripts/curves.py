"""Replays the search of scripts, and other tuners, on tables of learning curves.

    python -m reports.scripts.curves ../shared/data/curves

Nothing is timed. Each result is kept in curves.json and skipped the next time. Optuna's largest budgets take some
tens of minutes. BOHB needs `pip install hpbandster`.
"""

import argparse
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from multiprocessing import Pool
from pathlib import Path
from statistics import fmean, stdev

from autotune.replay.curve_table import CurveTable, read_curves
from autotune.replay.curves import CurveMarket, replay_curves
from reports.pages import read_rows, write_page, write_rows
from reports.scripts.curve_rivals import RIVALS

RESULTS = Path(__file__).with_name("curves.json")
BUDGETS, SEEDS, OURS = (2, 4, 8, 16), range(5), "autotune"
OPTUNA = [name for name in RIVALS if "Optuna" in name]
BETTER_WHEN_LONG = "Optuna's TPE, median pruner"
"""From 8x on. Only this one is run for twice the largest budget."""
Rows = Mapping[str, list[float]]
"""Each tuner's mean regret over the seeds, on each table."""


@cache
def table_at(path: Path) -> CurveTable:
    return read_curves(path, "epoch", "accuracy")


def regret(tuner: str, path: Path, runs: int) -> float:
    table, found = table_at(path), []
    for seed in SEEDS:
        if tuner == OURS:
            found.append(replay_curves(table, True, runs * table.full, seed))
        else:
            RIVALS[tuner](market := CurveMarket(table, True, runs * table.full), seed)
            found.append(market.result())
    return round(fmean(each.regret for each in found), 4)


def page(rows: Rows) -> Iterator[str]:
    def line(title: str, cells: list[list[float]]) -> str:
        return f"| {title} | {' | '.join(f'{fmean(each):.3f}' if each else 'not run' for each in cells)} |"

    ours = [rows[f"{OURS}, {runs}x"] for runs in BUDGETS]
    doubled = ([rows[key] for name in OPTUNA if (key := f"{name}, {2 * runs}x") in rows] for runs in BUDGETS)
    targets = [min(each, key=fmean, default=[]) for each in doubled]
    yield f"""# The search of scripts, on learning curves

    python -m reports.scripts.curves ../shared/data/curves

The {len(ours[0])} tables are LCBench's (Zimmer, Lindauer and Hutter), as YAHPO Gym's surrogate gives them (Pfisterer,
Schneider et al.). Each has 1,000 settings of an MLP, with its accuracy at each of 50 epochs. A tuner is told the
ranges, and each proposal gets the nearest settings that it has not bought. A budget of 4x is 200 epochs. The *regret*
is the gap from the table's best accuracy to the best that was paid for, as a share of the gap to the median run's last.
Each figure is a mean over the tables and {len(SEEDS)} seeds.

| Tuner | {" | ".join(f"{each}x" for each in BUDGETS)} |
| --- |{" --- |" * len(BUDGETS)}"""
    for tuner in (OURS, *RIVALS):
        if all(f"{tuner}, {runs}x" in rows for runs in BUDGETS):
            yield line(tuner, [rows[f"{tuner}, {runs}x"] for runs in BUDGETS])
    yield line("The target: Optuna's better set-up with twice the budget", targets)
    gaps = [[a - b for a, b in zip(*pair, strict=False)] for pair in zip(ours, targets, strict=True)]
    errors = (f"{fmean(each):+.3f} ± {stdev(each) / len(each) ** 0.5:.3f}" if each else "" for each in gaps)
    yield f"| autotune less the target, with its standard error | {' | '.join(errors)} |"
    yield "\nautotune's constants were chosen on every second table, from the first. The rest were held out.\n"
    yield f"| On the held-out tables | {' | '.join(f'{each}x' for each in BUDGETS)} |\n| --- |{' --- |' * len(BUDGETS)}"
    yield line(OURS, [each[1::2] for each in ours])
    yield line("The target", [each[1::2] for each in targets])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="the folder of Parquet files")
    parser.add_argument("--tuners", nargs="*", choices=[OURS, *RIVALS], default=[OURS, *RIVALS])
    arguments = parser.parse_args()
    paths = sorted(arguments.tables.glob("*.parquet"))
    with Pool() as pool:
        for tuner, runs in product(arguments.tuners, (*BUDGETS, 2 * BUDGETS[-1])):
            if (name := f"{tuner}, {runs}x") not in read_rows(RESULTS) and (
                runs in BUDGETS or tuner == BETTER_WHEN_LONG
            ):
                found = pool.starmap(regret, [(tuner, path, runs) for path in paths], chunksize=1)
                write_rows(RESULTS, read_rows(RESULTS) | {name: found})
                print(name, f"{fmean(found):.3f}", flush=True)
    write_page(RESULTS.with_suffix(".md"), page(read_rows(RESULTS)))


if __name__ == "__main__":
    main()
