"""The main job: measure, search, write the recipe, train it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autotune.api.assignment import Assignment, Work, dimensions_for, read_model
from autotune.api.request import (
    LEAST_SECONDS,
    Allowances,
    BudgetLike,
    Columns,
    PathLike,
    Paths,
    check_folder,
    described_by,
    read_columns,
    read_seed,
    read_sources,
)
from autotune.api.result import Result
from autotune.api.run import Run
from autotune.api.stages import Sizer, commit, train_final
from autotune.cluster.embedded import usable_devices
from autotune.core.budget import Budget
from autotune.core.cards import HardwareLike
from autotune.core.errors import InputError
from autotune.search.planner import Planner
from autotune.space.formula import Formula
from autotune.space.reading import Assignments, SpaceLike, read_space
from autotune.space.space import Space
from autotune.tasks.base import Request, Subject
from autotune.tasks.metric import own_metric
from autotune.tasks.own_loop import Trainable
from autotune.tasks.user_task import TaskLike

if TYPE_CHECKING:
    from autotune.cluster.pool import Pool

# The policy stops sooner when more trials are worth less than the training they displace.
_MOST_SEARCH_SHARE = 1 / 8
# A very short run may give more, or starting the trials would take all of it.
_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE = 12.0, 0.2
# When the data cannot use the budget, the search may take what is spare.
_FINAL_RUN_MARGIN, _LEAST_SPARE_SECONDS = 1.3, 60.0


def tune(
    *,
    budget: BudgetLike,
    data: Paths = None,
    gpus: int | None = None,
    cpus: int | None = None,
    hardware: HardwareLike | None = None,
    search_budget: BudgetLike | None = None,
    no_train: bool = False,
    no_search: bool = False,
    task: TaskLike | PathLike | None = None,
    model: PathLike | None = None,
    tokenizer: PathLike | None = None,
    columns: Columns = (),
    max_params: int | float | str | None = None,
    space: SpaceLike | None = None,
    set: Assignments = (),
    trainable: Trainable | None = None,
    metric: str = "loss",
    higher_is_better: bool = False,
    best: float = 0.0,
    out: PathLike | None = None,
    seed: int = 0,
    quiet: bool = False,
    _started: float | None = None,
) -> Result:
    """Find and train the best model that the budget buys. The keywords are the command's options.

    `trainable` is your own training loop, in place of a task; `metric`, `higher_is_better` and `best` are as a Task's.
    A time budget counts from this call. Raises InputError for bad input and RunError if the run fails.
    """
    started = _started or time.monotonic()
    if no_search and search_budget is not None:
        raise InputError("--no-search leaves nothing to spend --search-budget on. Drop one of the two.")
    if trainable is None and (metric != "loss" or higher_is_better or best):
        raise InputError("metric, higher_is_better and best describe a trainable. Drop them: a task states its own.")
    devices = replace(described_by(usable_devices(gpus, cpus), hardware), undivided=trainable is not None)
    seed = read_seed(seed)
    allowances, folder = Allowances.read(budget, search_budget, devices), check_folder(out)
    work = Work.read(task, trainable, own_metric(metric, higher_is_better, best))
    wanted = work.space | read_space(space, set, work.space.parameters)
    wanted |= Space() if max_params is None else Space(max_params=max_params)
    named_tokenizer = None if tokenizer is None else str(tokenizer)
    request = Request(read_sources(data), read_columns(columns), read_model(model), named_tokenizer, None, devices)
    assignment = Assignment(work, request, wanted, allowances)
    run = Run(allowances, devices, folder, started, quiet)

    def carry_out() -> None:
        with assignment.opened(run) as subject:
            dimensions, formula = dimensions_for(run, wanted, subject), Formula(rules=subject.rules)
            planner = Planner(subject, assignment.data(subject), devices, dimensions, formula, run.timed, seed)
            planner.check(allowances.main.amount)
            with run.workers(subject) as pool:
                _Tuning(run, pool, planner, subject, searches=not no_search, trains=not no_train).carry_out()

    return run.execute(carry_out)


@dataclass
class _Tuning:
    run: Run
    pool: "Pool"
    planner: Planner
    subject: Subject
    searches: bool
    trains: bool
    start_up: float = 0.0

    def carry_out(self) -> None:
        run, planner = self.run, self.planner
        if self.searches:
            from autotune.api.search import search  # Tune and Optuna load while the workers do
        run.wait_for(self.pool)
        self.start_up = run.ledger.by_phase().get("start-up", 0.0)
        sizer = Sizer(run, self.pool, planner)
        sizer.measure(self.final_allowance())
        choice = None
        if self.searches:
            choice = search(run, self.pool, planner, self.search_allowance(), self.final_allowance_after())
        size, settings = (choice.size, choice.settings) if choice else (planner.final_size(self.final_allowance()), {})
        sizer.confirm(size, settings, self.final_allowance())
        allowance = self.final_allowance()
        recipe = sizer.final_recipe(size, settings, allowance, self.recipe_budget(allowance))
        if choice:
            recipe = recipe.with_forecast(choice.forecast_for(recipe))
        commit(run, recipe, self.subject)
        if self.trains:
            start = choice.start_for(recipe) if choice else None
            train_final(run, self.pool, recipe, self.subject, allowance, start)

    @property
    def shares_budget(self) -> bool:
        """Whether what the search spends is taken from the final run."""
        return self.trains and self.run.allowances.search is None

    def final_allowance(self) -> float:
        run = self.run
        whole = run.allowances.main.amount
        return (min(whole, run.ledger.left) if self.trains else whole - self.start_up) - run.closing

    def final_allowance_after(self) -> Callable[[float], float]:
        now = self.final_allowance()
        return lambda searched: now - searched if self.shares_budget else now

    def search_allowance(self) -> float:
        run, useful = self.run, self.planner.useful_cost()
        spare = self.planner.subject.rules.spare_search * useful
        spare = max(spare, _LEAST_SPARE_SECONDS) if spare and run.timed else spare
        if run.allowances.search is None:
            left = run.ledger.left - run.closing
            usable = min(left, useful)
            short = min(_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE * usable) if run.timed else 0.0
            return max(_MOST_SEARCH_SHARE * usable, short, min(0.95 * left - _FINAL_RUN_MARGIN * useful, spare))
        # A search budget also pays for all that came before it, and for confirming its choice.
        return min(0.975 * run.allowances.search - run.ledger.spent, max(2 * useful, spare))

    def recipe_budget(self, allowance: float) -> Budget:
        """What `autotune train` needs to give the recipe the training it gets here."""
        run = self.run
        if not self.shares_budget:
            return run.allowances.given
        needed = allowance + run.closing + self.start_up
        return Budget(max(LEAST_SECONDS, float(math.ceil(needed))), run.allowances.main.unit)
