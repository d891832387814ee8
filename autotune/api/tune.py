"""The main job: measure, search, write the recipe, train it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.api.corpus import prepare_data, read_corpus
from autotune.api.request import (
    LEAST_SECONDS,
    Allowances,
    Assignments,
    BudgetLike,
    PathLike,
    Paths,
    check_folder,
    read_seed,
    read_sources,
)
from autotune.api.result import Result
from autotune.api.run import Run
from autotune.api.stages import Sizer, commit, train_final
from autotune.cluster.embedded import usable_devices
from autotune.core.budget import Budget
from autotune.core.devices import Devices
from autotune.core.errors import InputError, unknown
from autotune.cost.speed import nominal_flops_per_second
from autotune.data.sources import Corpus
from autotune.data.vocabulary import BYTES, check_tokenizer
from autotune.recipe.model import Data
from autotune.search.planner import Planner
from autotune.search.system import first_system
from autotune.space.formula import Formula, choose_tokenizer
from autotune.space.space import read_space

if TYPE_CHECKING:
    from autotune.cluster.pool import Pool

# The policy stops sooner when more trials are worth less than the training they displace.
_MOST_SEARCH_SHARE = 1 / 8
# A very short run may give more, or starting the trials would take all of it.
_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE = 12.0, 0.2
_SLOW_TOKENIZER_BYTES_PER_CORE_SECOND = 1.5e6
_MOST_TOKENIZING_SHARE = 0.15


def tune(
    *,
    budget: BudgetLike,
    data: Paths = None,
    gpus: int | None = None,
    cpus: int | None = None,
    search_budget: BudgetLike | None = None,
    no_train: bool = False,
    no_search: bool = False,
    task: str = "lm",
    tokenizer: PathLike | None = None,
    space: PathLike | None = None,
    set: Assignments = (),
    out: PathLike | None = None,
    seed: int = 0,
    quiet: bool = False,
    _started: float | None = None,
) -> Result:
    """Find and train the best model that the budget buys. The keywords are the command's options.

    A time budget counts from this call. Raises InputError for bad input and RunError if the run fails.
    """
    started = _started or time.monotonic()
    if task != "lm":
        raise unknown("task", task, ["lm"])
    if no_search and search_budget is not None:
        raise InputError("--no-search leaves nothing to spend --search-budget on. Drop one of the two.")
    devices, seed, sources = usable_devices(gpus, cpus), read_seed(seed), read_sources(data)
    allowances = Allowances.read(budget, search_budget, devices)
    settings = read_space(None if space is None else Path(space).expanduser(), set)
    first_system(devices, settings)
    folder, corpus = check_folder(out), read_corpus(sources, allowances)
    name = (
        _default_tokenizer(allowances.main, devices, corpus) if tokenizer is None else check_tokenizer(str(tokenizer))
    )
    run = Run(allowances, devices, folder, started, quiet)

    def work() -> None:
        store = prepare_data(run, sources, corpus, name)
        described = Data(sources=sources, tokenizer=name, fingerprint=corpus.fingerprint)
        planner = Planner(store, described, devices, settings, Formula(), run.timed, seed)
        planner.final_shape(allowances.main.amount)  # refuses a budget that is too small for this data
        with run.workers() as pool:
            _Tuning(run, pool, planner, searches=not no_search, trains=not no_train).carry_out()

    return run.execute(work)


def _default_tokenizer(budget: Budget, devices: Devices, corpus: Corpus) -> str:
    if not budget.is_time:
        return choose_tokenizer(budget.amount, corpus.size)
    if corpus.size / (devices.cpus * _SLOW_TOKENIZER_BYTES_PER_CORE_SECOND) > _MOST_TOKENIZING_SHARE * budget.amount:
        return BYTES
    return choose_tokenizer(budget.amount * nominal_flops_per_second(devices), corpus.size)


@dataclass
class _Tuning:
    run: Run
    pool: "Pool"
    planner: Planner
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
        shape, settings = (
            (choice.shape, choice.settings) if choice else (planner.final_shape(self.final_allowance()), {})
        )
        sizer.confirm(shape, settings, self.final_allowance())
        allowance = self.final_allowance()
        recipe = sizer.final_recipe(shape, settings, allowance, self.recipe_budget(allowance))
        if choice:
            recipe = recipe.with_forecast(choice.forecast_for(recipe))
        commit(run, recipe)
        if self.trains:
            train_final(run, self.pool, recipe, planner.store, allowance)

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
        run = self.run
        if run.allowances.search is None:
            usable = min(run.ledger.left - run.closing, self.planner.useful_cost())
            short = min(_SHORT_SEARCH_SECONDS, _SHORT_SEARCH_SHARE * usable) if run.timed else 0.0
            return max(_MOST_SEARCH_SHARE * usable, short)
        # A search budget also pays for all that came before it, and for confirming its choice.
        return min(0.975 * run.allowances.search - run.ledger.spent, 2 * self.planner.useful_cost())

    def recipe_budget(self, allowance: float) -> Budget:
        """What `autotune train` needs to give the recipe the training it gets here."""
        run = self.run
        if not self.shares_budget:
            return run.allowances.given
        needed = allowance + run.closing + self.start_up
        return Budget(max(LEAST_SECONDS, float(math.ceil(needed))), run.allowances.main.unit)
