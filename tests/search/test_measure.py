"""Choosing a system. A scripted clock stands for machines that are not here."""

from functools import partial

import pytest

from autotune.core.devices import Devices
from autotune.core.errors import RunError
from autotune.recipe.job import Outcome
from autotune.search.measure import Gauge
from tests.support import make_ledger, make_planner


def choose(store, tmp_path, machine, pins=(), allowance=1e13):
    planner, ledger = make_planner(store, pins, Devices(2, cpu_has_bf16=True)), make_ledger(tmp_path, 1e14)
    recipe_on = partial(planner.recipe, planner.sizes[3], 1e6, {})
    Gauge(planner, ledger, lambda job: machine(job.recipe)).choose_system(recipe_on, allowance)
    return recipe_on(planner.system), ledger


def test_the_fastest_precision_kernel_and_stage_win(store, tmp_path):
    def machine(recipe):
        slowness = (9 if "bf16" in recipe.stack else 1) * (2 if "fused_attention" in recipe.stack else 1)
        seconds = slowness * (0.8 if recipe.layout.zero == 2 else 1) / recipe.layout.dp
        return Outcome("finished", step_seconds=seconds * recipe.batch_tokens)

    recipe, _ = choose(store, tmp_path, machine)
    assert (recipe.techniques["precision"], recipe.techniques["fused_attention"]) == ("fp32", False)
    assert (recipe.layout.dp, recipe.layout.zero) == (2, 2)


def test_running_out_of_memory_shrinks_the_micro_batch_and_then_shards(store, tmp_path):
    def machine(recipe):
        fits = recipe.layout.micro_batch == 1 and recipe.layout.zero >= 2
        return Outcome("finished", step_seconds=1.0) if fits else Outcome("out_of_memory", "no room")

    recipe, _ = choose(store, tmp_path, machine)
    assert (recipe.layout.micro_batch, recipe.layout.zero) == (1, 2)
    with pytest.raises(RunError, match="does not fit"):
        choose(store, tmp_path, machine, {"layout.zero": 1})


def test_measuring_keeps_to_its_allowance(store, tmp_path):
    _, ledger = choose(store, tmp_path, lambda _: Outcome("finished", step_seconds=1.0), allowance=1e10)
    assert 0 < ledger.spent <= 1e10


def test_a_crash_shows_its_real_cause(store, tmp_path):
    with pytest.raises(RunError, match="the real cause"):
        choose(store, tmp_path, lambda _: Outcome("crashed", "the real cause"))
