"""What people do today: tune the smallest model with an off-the-shelf sampler, and scale its best point.

Unlike our policy these are told the grid's bounds, so a shifted grid makes no difference to them.
"""

import math
from collections.abc import Sequence

import optuna

from autotune.replay.runner import SweepRunner
from autotune.replay.sweep import Row, Sweep, flops
from autotune.search.problem import Fidelity, Settings
from autotune.search.study import quiet_optuna

SAMPLERS = {
    "random": optuna.samplers.RandomSampler,
    "tpe": optuna.samplers.TPESampler,
    "gp": optuna.samplers.GPSampler,
}


def nearest(rows: Sequence[Row], wanted: Settings) -> Row:
    return min(rows, key=lambda row: sum(math.log(row.settings[k] / v) ** 2 for k, v in wanted.items()))


def carried(sweep: Sweep, best: Row, target: Fidelity) -> Row:
    """Scales the smallest cell's best row by the exponents of the rules that our policy starts from."""
    smallest, dials = min(sweep.cells, key=flops), SweepRunner(sweep, target).problem.dials
    factors = {each.name: each.rule(target, {}) / each.rule(smallest, {}) for each in dials}
    return nearest(sweep.cells[target], {name: float(best.settings[name]) * by for name, by in factors.items()})


def tune_smallest(sweep: Sweep, sampler: str, seed: int, allowance: float) -> list[Row]:
    """The rows bought, in order. A smaller allowance would have bought the first of the same rows."""
    cell = min(sweep.cells, key=flops)
    rows = sweep.cells[cell]
    space = {
        name: optuna.distributions.FloatDistribution(
            min(row.settings[name] for row in rows), max(row.settings[name] for row in rows), log=True
        )
        for name in sweep.varied
    }
    bought = []
    with quiet_optuna():
        study = optuna.create_study(sampler=SAMPLERS[sampler](seed=seed))
        for _ in range(int(allowance / flops(cell))):
            trial = study.ask(space)
            bought.append(nearest(rows, trial.params))
            study.tell(trial, bought[-1].loss)
    return bought
