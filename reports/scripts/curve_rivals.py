"""Other tuners on a table of learning curves. Each is the library's own code, told the same ranges as autotune."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna

from autotune.replay.curves import CurveMarket
from autotune.search.studies.distributions import distribution_of

_REDUCTION = 3


def _optuna(market: CurveMarket, sampler: Any, pruner: Any) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(study_name="rival", direction="maximize", sampler=sampler, pruner=pruner)
    space = {name: distribution_of(each) for name, each in market.space.searched.items()}
    while market.left >= 1 and (row := market.nearest((trial := study.ask(space)).params)) is not None:
        value, is_pruned = None, False
        while not is_pruned and (point := market.buy(row)):
            trial.report(value := point[1], round(point[0]))
            is_pruned = trial.should_prune()
        study.tell(trial, state=optuna.trial.TrialState.PRUNED) if is_pruned else study.tell(trial, value)


def tpe_halving(market: CurveMarket, seed: int) -> None:
    _optuna(market, optuna.samplers.TPESampler(seed=seed), optuna.pruners.SuccessiveHalvingPruner(1, _REDUCTION))


def tpe_median(market: CurveMarket, seed: int) -> None:
    _optuna(market, optuna.samplers.TPESampler(seed=seed), optuna.pruners.MedianPruner())


def _random_rows(market: CurveMarket, seed: int) -> Any:
    for index in np.random.default_rng(seed).permutation(len(market.table.settings)):
        if market.left >= 1 and (row := market.nearest(market.table.settings[index])) is not None:
            yield row
        else:
            return


def random_search(market: CurveMarket, seed: int) -> None:
    for row in _random_rows(market, seed):
        while market.buy(row):
            pass


@dataclass
class _TuneTrial:
    """All that Tune's scheduler reads of a trial."""

    trial_id: int


def asha(market: CurveMarket, seed: int) -> None:
    from ray.tune.schedulers import ASHAScheduler

    scheduler: Any = ASHAScheduler("length", "score", "max", market.table.full, reduction_factor=_REDUCTION)
    for row in _random_rows(market, seed):
        scheduler.on_trial_add(None, trial := _TuneTrial(row))
        while point := market.buy(row):
            if scheduler.on_trial_result(None, trial, {"length": point[0], "score": point[1]}) == scheduler.STOP:
                break


def bohb(market: CurveMarket, seed: int) -> None:
    """Its authors' model chooses the settings for Hyperband's brackets, and a promoted run goes on where it paused."""
    import ConfigSpace
    from hpbandster.core.dispatcher import Job
    from hpbandster.optimizers.config_generators.bohb import BOHB

    np.random.seed(seed)
    space = ConfigSpace.ConfigurationSpace(seed=seed)
    for name, each in market.space.searched.items():
        if isinstance(each, tuple):
            space.add(ConfigSpace.Categorical(name, each))
        else:
            space.add(
                (ConfigSpace.Integer if each.whole else ConfigSpace.Float)(name, (each.low, each.high), log=each.log)
            )
    model, full = BOHB(space), market.table.full
    brackets = int(math.log(full, _REDUCTION))
    for halvings in itertools.cycle(range(brackets, -1, -1)):
        count, alive = (brackets + 1) // (halvings + 1) * _REDUCTION**halvings, {}
        for rung in range(halvings + 1):
            length = round(full / _REDUCTION ** (halvings - rung))
            promoted = sorted(alive, key=lambda row: -alive[row][1])[: len(alive) // _REDUCTION or 1]
            earlier, alive = alive, {}
            for row in promoted if rung else [None] * count:
                config = earlier[row][0] if rung else model.get_config(length)[0]
                row = row if rung else market.nearest(config)
                if row is None or not (points := [*iter(lambda: market.buy(row, length), None)]):  # noqa: B023
                    return
                alive[row], job = (config, points[-1][1]), Job(row, config=config, budget=length)
                job.result = {"loss": -points[-1][1]}
                model.new_result(job)


RIVALS: dict[str, Callable[[CurveMarket, int], None]] = {
    "Optuna's TPE, successive halving": tpe_halving,
    "Optuna's TPE, median pruner": tpe_median,
    "Ray Tune's ASHA": asha,
    "BOHB": bohb,
    "Random search, whole runs": random_search,
}
