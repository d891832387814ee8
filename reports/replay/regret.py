"""Replays the search on published sweeps, beside the formula and Optuna's samplers.

    python -m reports.replay.regret --data ../shared/data

Each part is saved to results.json as it ends and skipped on the next run. `--redo ours` forgets the
parts whose names start so.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from autotune.replay.runner import SweepRunner
from autotune.replay.sweep import Row, Sweep, describe, flops, read_sweep
from autotune.search.problem import Fidelity
from autotune.search.study import open_study
from reports.replay.rivals import SAMPLERS, carried, tune_smallest
from reports.replay.tables import render
from reports.replay.timing import time_choices

HERE = Path(__file__).parent
SEEDS = range(10)
TARGETS = (Fidelity(1.07e9, 56.9e9), Fidelity(537e6, 50e9), Fidelity(1.07e9, 20e9), Fidelity(215e6, 100e9))
SHIFTS = ((8, 1 / 4), (1 / 8, 4), (4, 4), (1 / 4, 1 / 4))
CONDITIONS = {"plain 25%": (0.25, ((1, 1),)), "shifted 25%": (0.25, SHIFTS), "shifted 100%": (1.0, SHIFTS)}
TILTS = tuple(product(("lr", "batch_tokens"), ("params", "tokens"), (-1, 1)))
TILTED = {"tilted 25%": (0.25, (0.3, 0.5, 0.7), range(3)), "tilted 100%": (1.0, (0.5,), range(1))}
"""The search's share, the powers and the seeds."""
# Other tables hold far fewer rates, so they get the rate alone, fewer seeds and their largest full cells.
OTHER_SEEDS = range(3)
MISFITTING = (Fidelity(1.18e9, 21e9), Fidelity(522e6, 12.6e9), Fidelity(419e6, 8.39e9), Fidelity(177e6, 12.6e9))
OPTIMIZERS = ("adamw", "lion", "muon", "soape")

Scores = dict[str, object]


def shifted(sweep: Sweep, factors: tuple[float, ...]) -> Sweep:
    def move(row: Row) -> Row:
        pairs = zip(sweep.varied, factors, strict=True)
        return replace(row, settings={name: row.settings[name] * factor for name, factor in pairs})

    return Sweep(sweep.varied, {cell: tuple(map(move, rows)) for cell, rows in sweep.cells.items()})


def tilted(sweep: Sweep, name: str, axis: str, power: float) -> Sweep:
    """One setting is multiplied by a power of the size or the tokens, over the smallest cell's."""
    least = getattr(min(sweep.cells, key=flops), axis)

    def move(cell: Fidelity, row: Row) -> Row:
        value = float(row.settings[name]) * (getattr(cell, axis) / least) ** power
        return replace(row, settings={**row.settings, name: value})

    return Sweep(sweep.varied, {cell: tuple(move(cell, row) for row in rows) for cell, rows in sweep.cells.items()})


def scores(sweep: Sweep, target: Fidelity, chosen: list[Row]) -> Scores:
    """Regrets in per cent."""
    best = min(row.loss for row in sweep.cells[sweep.find(target)] if not row.diverged)
    return {
        "regrets": [round(100 * ((row.loss or math.inf) / best - 1), 3) for row in chosen],
        "diverged": sum(row.diverged or row.loss > 1.5 * best for row in chosen),
    }


def ours(sweep: Sweep, target: Fidelity, share: float, seeds: range) -> Scores:
    chosen = []
    for seed in seeds:
        runner = SweepRunner(sweep, target)
        chosen.append(runner.run(open_study(runner.problem, None, seed), share * flops(runner.target)).chosen)
    return scores(sweep, target, chosen)


def formula(sweep: Sweep, target: Fidelity) -> Scores:
    runner = SweepRunner(sweep, target)
    return scores(sweep, target, [runner.run(open_study(runner.problem, None, 0), 0.0).formula])


def parts(data: Path) -> Iterator[tuple[str, Callable[[], Scores]]]:
    """Named `method|condition|cell`."""
    dense = read_sweep(data / "sweeps/steplaw_dense.csv", ["lr", "batch_tokens"])
    cells = [dense.find(target) for target in TARGETS]

    @cache
    def bought(sampler: str, seed: int) -> list[Row]:
        return tune_smallest(dense, sampler, seed, max(map(flops, cells)))

    def rival(sweep: Sweep, sampler: str, cell: Fidelity, share: float) -> Scores:
        count = int(share * flops(cell) / min(map(flops, dense.cells)))
        winners = [min(bought(sampler, seed)[:count], key=lambda row: row.loss) for seed in SEEDS]
        return scores(sweep, cell, [carried(sweep, row, cell) for row in winners])

    for observations in (200, 2000):
        yield f"ours|seconds|{observations}", partial(time_choices, observations)
    for condition, (share, shifts) in CONDITIONS.items():
        for cell in cells:
            for sampler in SAMPLERS:
                yield f"{sampler}|{condition}|{describe(cell)}", partial(rival, dense, sampler, cell, share)
            for shift in shifts:
                sweep, name = shifted(dense, shift), f"{condition}|{describe(cell)}|{shift[0]:g},{shift[1]:g}"
                yield f"formula|{name}", partial(formula, sweep, cell)
                yield f"ours|{name}", partial(ours, sweep, cell, share, SEEDS)
    for condition, (share, powers, seeds) in TILTED.items():
        for cell, (setting, axis, sign), power in product(cells, TILTS, powers):
            sweep = tilted(dense, setting, axis, sign * power)
            name = f"{condition}|{describe(cell)}|{setting},{axis},{sign * power}"
            for sampler in SAMPLERS:
                yield f"{sampler}|{name}", partial(rival, sweep, sampler, cell, share)
            yield f"formula|{name}", partial(formula, sweep, cell)
            yield f"ours|{name}", partial(ours, sweep, cell, share, seeds)

    misfitting = read_sweep(data / "sweeps/misfitting.csv", ["lr"])
    others = [("misfitting", describe(cell), misfitting, cell) for cell in MISFITTING]
    for optimizer in OPTIMIZERS:
        sweep = read_sweep(data / "sweeps/optimizers.csv", ["lr"], {"optimizer": optimizer})
        others.append(("optimizers", optimizer, sweep, Fidelity(537e6, 10.7e9)))
    for table, name, sweep, cell in others:
        for factor in (1, 8, 1 / 8):
            part = f"{table}, {'plain' if factor == 1 else 'shifted'}|{name}|{factor:g}"
            yield f"formula|{part}", partial(formula, shifted(sweep, (factor,)), cell)
            yield f"ours|{part}", partial(ours, shifted(sweep, (factor,)), cell, 0.25, OTHER_SEEDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sweeps/")
    parser.add_argument("--redo", metavar="PREFIX", help="measure these parts again")
    parser.add_argument("--only", metavar="PREFIX", nargs="+", default=[""], help="measure no other parts")
    arguments = parser.parse_args()

    saved = HERE / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if arguments.redo is not None:
        results = {name: part for name, part in results.items() if not name.startswith(arguments.redo)}
    everything = dict(parts(arguments.data))
    for name, measure in everything.items():
        if name not in results and name.startswith(tuple(arguments.only)):
            results[name] = measure()
            print(name, results[name], flush=True)
            lines = (f"{json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
            partial_file = saved.with_suffix(".tmp")
            partial_file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            partial_file.replace(saved)
    if missing := everything.keys() - results.keys():
        print(f"{len(missing)} parts are still to be measured, so results.md is left as it was.")
    else:
        (HERE / "results.md").write_text(render(results))


if __name__ == "__main__":
    main()
