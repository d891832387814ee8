"""How what is left of a budget is shared among small trials, forks and the final run."""

import math
from dataclasses import dataclass

from autotune.core.budget import Budget
from autotune.planning.recipe_builder import RecipeBuilder
from autotune.planning.sizing import useful_cost
from autotune.run.budget import LEAST_FLOPS, LEAST_SECONDS
from autotune.run.context import RunContext

# Either search stops sooner when more of it is worth less than the training that it displaces.
MOST_SEARCH_SHARE, _MOST_FORKS_SHARE = 1 / 8, 1 / 3
# A very short run may give more, or starting the trials would take all of it.
_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE = 12.0, 0.2
# When the data cannot use the budget, the search may take what is spare.
_FINAL_RUN_MARGIN, _LEAST_SPARE_SECONDS = 1.3, 60.0
_TRIALS_SHARE_OF_FREE = 0.6
_SPARE_FOR_EPOCHS = 1.5
"""The epochs are searched if so many final runs can be dropped. One of them is kept back for that."""


@dataclass(frozen=True)
class ForkBudget:
    final: float
    """What the final run would have with no forks."""
    allowance: float
    """The most that may go on work that is dropped."""
    reserve: float
    """The part of that for forks that are whole runs."""
    is_free: bool
    """Whether the allowance takes nothing from the final run."""

    @property
    def price(self) -> float:
        return 0.0 if self.is_free else 1 / self.final


class Allowances:
    """Every amount is in seconds or FLOPs, and holds for the moment at which it is asked for."""

    def __init__(self, context: RunContext, builder: RecipeBuilder) -> None:
        self._context, self._builder, self._trains = context, builder, not context.config.no_train
        self.ends_early = False
        """Whether the data cannot use the whole budget."""
        self._search_until = self._reserve = 0.0

    @property
    def _shares_budget(self) -> bool:
        return self._trains and self._context.budget.search is None

    @property
    def _is_free(self) -> bool:
        """Whether the search has an allowance that the final run could not use."""
        return self.ends_early or not self._shares_budget

    def final(self, kept: float = 0.0) -> float:
        """`kept` is the part of it that a fork has already spent."""
        context, whole = self._context, self._context.budget.main.amount
        usable = min(whole, context.ledger.left + kept) if self._trains else whole - context.timing.start_up
        return usable - context.timing.closing

    def taken_from_final(self, searched: float) -> float:
        return searched if self._shares_budget else 0.0

    def begin_search(self, ends_early: bool) -> None:
        self.ends_early, useful = ends_early, useful_cost(self._builder)
        self._search_until = self._context.ledger.spent + (search := self._search())
        may_overfit = ends_early and "epochs" not in self._builder.space.pins
        self._reserve = useful if may_overfit and search >= _SPARE_FOR_EPOCHS * useful else 0.0

    def small_trials(self, forks_follow: bool) -> float:
        if forks_follow and self._is_free:
            return _TRIALS_SHARE_OF_FREE * (self._search() - self._reserve)
        return self._search()

    def forks(self) -> ForkBudget:
        final, free = self.final(), self._search_until - self._context.ledger.spent
        allowance = free if self._is_free else _MOST_FORKS_SHARE * final
        return ForkBudget(min(final, useful_cost(self._builder)), allowance, self._reserve, self._is_free)

    def _search(self) -> float:
        context, useful = self._context, useful_cost(self._builder)
        spare = self._builder.task.rules.spare_search * useful
        spare = max(spare, _LEAST_SPARE_SECONDS) if spare and context.timed else spare
        if context.budget.search is None:
            left = context.ledger.left - context.timing.closing
            usable = min(left, useful)
            short = min(_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE * usable) if context.timed else 0.0
            return max(MOST_SEARCH_SHARE * usable, short, min(0.95 * left - _FINAL_RUN_MARGIN * useful, spare))
        # A search budget also pays for all that came before it, and for confirming its choice.
        return min(0.975 * context.budget.search - context.ledger.spent, max(2 * useful, spare))

    def recipe_budget(self, final: float) -> Budget:
        """What `autotune train` needs to give the recipe the training that it gets here."""
        budget, timing = self._context.budget, self._context.timing
        if not self._shares_budget:
            return budget.given
        needed = float(math.ceil(final + timing.closing + timing.start_up))
        return Budget(max(LEAST_SECONDS if budget.main.is_time else LEAST_FLOPS, needed), budget.main.unit)
