"""Chooses the size, the length and a first system of the run that spends a whole allowance."""

import math

from autotune.core.budget import Budget
from autotune.core.errors import InputError
from autotune.core.units import format_count
from autotune.cost.flops import Workload, affordable_steps
from autotune.planning.diagnostics import why_nothing_runs
from autotune.planning.recipe_builder import RecipeBuilder
from autotune.planning.shortlist import shortlist
from autotune.planning.system import System
from autotune.recipe.model import Recipe
from autotune.space.values import Settings
from autotune.tasks.defaults import NUMERIC_PARAMS
from autotune.tasks.sizes import AnySize, nearest_size

_LAYOUT_ROUNDS = 3


def useful_sizes(builder: RecipeBuilder) -> list[AnySize]:
    """Returns the sizes that the space allows and that there is enough data for."""
    task, space, cap = builder.task, builder.space, builder.space.count("max_params")
    if not (sizes := [size for size in builder.sizes if not cap or task.total_weights(size) <= cap]):
        least = format_count(task.total_weights(builder.sizes[0]))
        raise InputError(f"The smallest model has {least} parameters, embeddings included. Raise --max-params.")
    if params := space.count("params"):
        return [nearest_size(sizes, params)]
    if allowed := space.ranges.get("params"):
        named = {nearest_size(sizes, each) for each in allowed.values}
        inside = [size for size in sizes if (size in named if named else allowed.low <= size.params <= allowed.high)]
        sizes = inside or [nearest_size(sizes, allowed.start)]
    return [size for size in sizes if size.params <= task.rules.most_params(task.train_tokens)] or sizes[:1]


def useful_cost(builder: RecipeBuilder) -> float:
    """Returns the cost of the largest run that there is enough data for."""
    workload = builder.workload(useful_sizes(builder)[-1], builder.most_tokens, {}, builder.system)
    if workload is None:
        return math.inf
    steps, meter = builder.most_tokens / workload.batch_tokens, builder.meter
    return steps * meter.step_cost(workload) + meter.scoring_cost(workload, builder.held_out_tokens)


def formula_size(
    builder: RecipeBuilder, options: list[AnySize], system: System, allowance: float, scored: int = 0
) -> AnySize | None:
    """Returns the size that is nearest to what the formula gives for the tokens it could train on."""
    best, least = None, math.inf
    for size in options:
        if (tokens := builder.tokens_for(size, {}, system, allowance, scored)) > 0:
            distance = math.log(builder.formula.params(tokens) / size.params)
            # A run that the data cuts short leaves budget unused, so a larger model is better.
            if abs(distance) < least or tokens >= builder.most_tokens:
                best, least = size, abs(distance)
            elif distance < 0:
                break
    return best


def final_size(builder: RecipeBuilder, allowance: float) -> AnySize:
    """Raises InputError, with the reason, if no size can run."""
    options, devices = useful_sizes(builder), builder.devices
    leaves_gpus = builder.system.ranks < len(devices.gpus) and not devices.undivided and "dp" not in builder.fitter.pins
    size = formula_size(builder, options, builder.system, allowance, builder.held_out_tokens)
    if size and not leaves_gpus:
        return size
    raise InputError(why_nothing_runs(builder, options[0]))


def use_predicted_system(builder: RecipeBuilder, allowance: float) -> None:
    """It iterates, since the size depends on the speed, and the best layout and whether to compile on the size."""
    if "trainer" not in builder.task.traits:
        return
    options, last, scored = useful_sizes(builder), None, builder.held_out_tokens
    for _ in range(_LAYOUT_ROUNDS):
        system = builder.system
        if (size := formula_size(builder, options, system, allowance, scored) or options[0]) == last:
            return
        tokens = builder.tokens_for(size, {}, system, allowance, scored) or 10.0 * size.params
        builder.use(builder.compiler.applied(system, builder.seconds_of(size, tokens, system), is_final=True))
        builder.use(next(iter(shortlist(builder, size, tokens)), builder.system))
        last = size


def first_guess(builder: RecipeBuilder, budget: float) -> Workload | None:
    """Guesses the final run before anything is timed. Raises InputError if nothing can run."""
    use_predicted_system(builder, budget)
    size = final_size(builder, builder.meter.unmeasured_margin * budget)
    return builder.workload(size, 10.0 * size.params, {}, builder.system)


def recipe_within(
    builder: RecipeBuilder, size: AnySize, settings: Settings, allowance: float, system: System
) -> Recipe | None:
    tokens = builder.tokens_for(size, settings, system, allowance, builder.held_out_tokens)
    return builder.recipe(size, tokens, settings, system) if tokens else None


def as_final(builder: RecipeBuilder, recipe: Recipe, allowance: float, budget: Budget) -> Recipe:
    """Gives the recipe its budget, its steps, and the rules by which it can later be rescaled."""
    formula, most = builder.formula, max(1, builder.most_tokens // recipe.batch_tokens)
    scaled = ["params"] if len(builder.sizes) > 1 and "trainer" in builder.task.traits else []
    scaled += [name for name in builder.task.rules.numeric_params if name in NUMERIC_PARAMS]
    earlier = formula.recipe.scaling if formula.recipe else {}
    scaled += [name for name in recipe.techniques if name in builder.space.ruled or name in earlier]
    rules = {name: formula.rule(name, recipe.techniques) for name in scaled}
    recipe = recipe.replace(scaling=rules, limits=builder.limits)
    if builder.meter.is_time:  # the clock ends the run, so only the data limits its steps
        return recipe.replace(budget=str(budget), steps=most)
    steps = min(most, affordable_steps(recipe, builder.task, allowance))
    return recipe.replace(budget=str(budget), steps=steps, tokens=steps * recipe.batch_tokens)
