"""Times a few real steps of the full-size model to choose the fastest system that fits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from autotune.core.errors import RunError
from autotune.core.ledger import Ledger
from autotune.cost.flops import Workload, job_flops
from autotune.recipe.job import Job, Outcome
from autotune.recipe.model import Recipe
from autotune.search.planner import Planner
from autotune.search.system import System, kernel_options, system_on

_STEPS = 4
# The chosen recipe is timed for longer, since its speed goes into the forecast.
_MOST_CONFIRMING_STEPS = 40
# Timings this short are noisy; a change has to win clearly.
_CLEAR_GAIN = 0.95


class Gauge:
    def __init__(self, planner: Planner, ledger: Ledger, run: Callable[[Job], Outcome]) -> None:
        self._planner, self._ledger, self._run = planner, ledger, run
        self._count = 0

    def choose_system(
        self, recipe_on: Callable[[System], Recipe | None], allowance: float, explore: bool = True
    ) -> None:
        """Set the planner's system: first one that fits, then one change at a time while the allowance lasts."""
        planner, end = self._planner, self._ledger.spent + allowance
        if "trainer" not in planner.subject.traits:
            return
        fitting = self._first_that_fits(recipe_on, allowance, _STEPS if explore else _MOST_CONFIRMING_STEPS)
        if fitting is None:
            return
        best, seconds = fitting
        for change in self._changes(best) if explore else ():
            system = change(planner.system)
            recipe = recipe_on(system)
            if recipe is None or (recipe.layout, recipe.techniques) == (best.layout, best.techniques):
                continue
            cost = _STEPS * (seconds if planner.timed else Workload.of(recipe, planner.subject).step_flops)
            if self._ledger.spent + cost > end:
                break
            step = self._probe(recipe, _STEPS).step_seconds
            if step and step / recipe.batch_tokens < _CLEAR_GAIN * seconds / best.batch_tokens:
                planner.system, best, seconds = system, recipe, step
        planner.speed.observe(Workload.of(best, planner.subject), seconds, _STEPS, anchor=not explore)

    def _first_that_fits(
        self, recipe_on: Callable[[System], Recipe | None], allowance: float, most_steps: int
    ) -> tuple[Recipe, float] | None:
        planner, error = self._planner, None
        while recipe := recipe_on(planner.system):
            # Speed does not size a FLOP budget's run, so a tiny one is not spent on measuring it.
            if not planner.timed and _STEPS * Workload.of(recipe, planner.subject).step_flops > allowance:
                return None
            affordable = (
                int(allowance / planner.step_cost(Workload.of(recipe, planner.subject))) if planner.timed else 0
            )
            outcome = self._probe(recipe, max(_STEPS, min(most_steps, affordable // 2)))
            if outcome.status == "crashed":
                raise RunError(f"Training fails here:\n{outcome.error}")
            if outcome.status == "out_of_time":
                raise RunError("The budget ran out in the model's first step. Raise --budget, or pin a smaller params.")
            if outcome.status != "out_of_memory":
                planner.setup_seconds = outcome.setup_seconds
                return (recipe, outcome.step_seconds) if outcome.step_seconds else None
            error, layout, pins = str(outcome.error), recipe.layout, planner.space.pins
            if layout.micro_batch > 1 and "layout.micro_batch" not in pins:
                planner.system = replace(planner.system, micro_tokens=layout.micro_batch // 2 * recipe.seq_len)
            elif layout.zero < 3 and layout.dp > 1 and "layout.zero" not in pins:
                planner.system = replace(planner.system, zero=layout.zero + 1)
            else:
                break
        if error is None:
            return None  # there is no such recipe, which whoever asks for it next will explain
        raise RunError(f"The model does not fit in memory. Pin a smaller params or seq_len.\n{error}")

    def _changes(self, first: Recipe) -> Iterator[Callable[[System], System]]:
        """Those likeliest to matter come first."""
        devices, space = self._planner.devices, self._planner.space

        def kernel(name: str, option: object) -> Callable[[System], System]:
            return lambda system: replace(system, techniques={**system.techniques, name: option})  # type: ignore[dict-item]

        def ranks(count: int) -> Callable[[System], System]:
            return lambda system: system_on(count, devices, system)

        def changed(**fields: int) -> Callable[[System], System]:
            return lambda system: replace(system, **fields)  # type: ignore[arg-type]

        for name, options in kernel_options(devices, space).items():
            yield from (kernel(name, option) for option in options[1:])
        if "layout.dp" not in space.pins:
            yield from (ranks(first.layout.dp >> halvings) for halvings in range(1, first.layout.dp.bit_length()))
        if "layout.micro_batch" not in space.pins:
            micro_tokens = first.layout.micro_batch * first.seq_len
            yield changed(micro_tokens=math.ceil(micro_tokens / 2))
            yield changed(micro_tokens=micro_tokens * 2)
        if "layout.zero" not in space.pins and first.layout.dp > 1:
            yield from (changed(zero=stage) for stage in range(first.layout.zero + 1, 4))

    def _probe(self, recipe: Recipe, steps: int) -> Outcome:
        self._count += 1
        name = f"probe-{self._count}"
        job = Job(recipe.replace(steps=steps))
        self._ledger.reserve(name, job_flops(job, self._planner.subject), recipe=job.recipe.model_dump(mode="json"))
        outcome = self._run(job)
        self._ledger.settle(name, outcome.flops, **outcome.record())
        return outcome
