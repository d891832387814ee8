"""Fits the final run to its allowance, for `tune` and for a `train` that rescales."""

import math
from functools import partial
from typing import TYPE_CHECKING

from autotune.api.final import MOSTLY_USED
from autotune.api.run import Run
from autotune.core.budget import Budget, describe_amount
from autotune.core.errors import RunError
from autotune.core.units import format_count
from autotune.recipe.model import Recipe
from autotune.recipe.origin import Origin
from autotune.search.final import as_final, recipe_within
from autotune.search.measure import Gauge
from autotune.search.planner import Planner
from autotune.search.problem import Settings
from autotune.tasks.sizes import AnySize

if TYPE_CHECKING:
    from autotune.cluster.pool import Pool

_MEASURING_SHARE = 0.02
_SHARE_OF_SEARCH_BUDGET = 0.08
_LONGEST_PROBE_SHARE = 0.1
_LONGEST_START_SHARE = 0.25
_LONGEST_MEASURING = 600.0
_SHORT_RUN_SECONDS = 600.0


class Sizer:
    """Fits the final run to its allowance by timing real steps of it."""

    def __init__(self, run: Run, pool: "Pool", planner: Planner) -> None:
        self._run, self._pool, self._planner = run, pool, planner
        longest_probe = _LONGEST_PROBE_SHARE * min(run.allowances.main.amount, run.allowances.search or math.inf)
        self._gauge = Gauge(planner, run.ledger, partial(run.run_job, pool, seconds=longest_probe))
        self._measured: AnySize | None = None
        self._put_off = 0.0

    def measure(self, allowance: float, searches: bool = False) -> None:
        """Choose the system on the formula's recipe, and say if the data cannot use the whole allowance.

        A short run affords only a few steps of each, which cold workers would spoil. It compares them after its search.
        """
        run, planner = self._run, self._planner
        run.ledger.enter("measuring")
        size = self._measured = planner.final_size(allowance)
        # One batch for every candidate, whatever their speeds turn out to be.
        tokens = planner.tokens_for(size, {}, planner.system, allowance, planner.held_out_tokens)
        spend = _MEASURING_SHARE * min(allowance, planner.useful_cost())
        spend = min(spend, _LONGEST_MEASURING if run.timed else math.inf)
        spend = min(spend, _SHARE_OF_SEARCH_BUDGET * (run.allowances.search or math.inf))
        if searches and run.timed and run.allowances.search is None and allowance < _SHORT_RUN_SECONDS:
            self._put_off, spend = spend, 0.0
        self._gauge.choose_system(partial(planner.recipe, size, tokens, {}), spend)
        if (useful := planner.useful_cost()) < MOSTLY_USED * allowance:
            run.ends_early = True
            run.note(
                f"The data can use only about {describe_amount(useful, run.ledger.total.unit)} of training: beyond "
                f"{planner.epochs:g} passes over its {format_count(planner.subject.train_tokens)} "
                f"{planner.subject.unit} a model mostly learns them by heart. The run may end early. More data, or "
                "--set epochs, would put the whole budget to use."
            )

    def confirm(self, size: AnySize, settings: Settings, allowance: float) -> None:
        """A few steps of what was chosen: they show that it fits, and how fast it really is."""
        run, planner = self._run, self._planner
        run.ledger.enter("measuring")
        recipe_on = partial(recipe_within, planner, size, settings, allowance)
        if size != self._measured or settings or self._put_off:
            planner.use(planner.system_for(size, settings, allowance))
            if self._put_off:
                tokens = planner.tokens_for(size, settings, planner.system, allowance, planner.held_out_tokens)
                self._gauge.choose_system(partial(planner.recipe, size, tokens, settings), self._put_off)
            spend = _MEASURING_SHARE * min(allowance, run.allowances.search or math.inf)
            self._gauge.choose_system(recipe_on, spend, explore=False)
        if run.timed:
            seconds = min(allowance, planner.useful_cost())
            longest = min(_LONGEST_MEASURING, _LONGEST_START_SHARE * seconds, run.ledger.left - run.closing)
            self._gauge.add_slow_starters(
                recipe_on, seconds, longest, partial(run.run_job, self._pool, seconds=longest)
            )

    def final_recipe(self, size: AnySize, settings: Settings, allowance: float, budget: Budget) -> Recipe:
        planner = self._planner
        recipe = recipe_within(planner, size, settings, allowance, planner.system)
        if recipe is None:
            raise RunError("Too little of the budget is left to train and score a model. Raise --budget.")
        origin = Origin(basis="measured", devices=self._run.devices.describe(), trials=self._run.past.finished_trials)
        return as_final(planner, recipe, allowance, budget).replace(origin=origin)
