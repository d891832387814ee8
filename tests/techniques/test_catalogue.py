"""What holds for every technique."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from autotune.cost.flops import Workload
from autotune.nn.decoder import Decoder
from autotune.nn.roles import parameter_roles
from autotune.recipe.job import Job
from autotune.recipe.model import Recipe
from autotune.tasks.lm import TRAITS
from autotune.techniques.catalogue import CATALOGUE, OWN, SLOTS, lacking
from autotune.techniques.stack import Stack
from tests.support import ROOT, as_subject, make_recipe, run_here, selecting

SELECTABLE = [entry for entry in CATALOGUE.values() if not entry.always and not lacking(entry, TRAITS)]
every_technique = pytest.mark.parametrize("entry", SELECTABLE, ids=lambda entry: entry.name)
# Small enough to act within ten steps.
STRONG = {"clipping.norm": 0.05, "warmup.fraction": 0.3}


def without(entry):
    if not entry.slot:
        return {entry.name: False}
    return {entry.slot: next(other.name for other in SLOTS[entry.slot] if other is not entry)}


@every_technique
def test_it_trains_and_changes_the_losses_unless_only_speed_is_at_stake(entry, store):
    if entry.name == "fp16":
        pytest.skip("DeepSpeed refuses fp16 on a CPU")
    on, off = (
        run_here(Job(make_recipe(STRONG | settings)), store).first_losses
        for settings in (selecting(entry), without(entry))
    )
    assert on[-1] < 0.85 * on[0]
    if entry.chosen_by_speed:
        assert on == pytest.approx(off, rel=0.01)
    else:
        assert on != pytest.approx(off, rel=1e-5)


def test_bf16_really_lowers_the_precision(store):
    low, high = (run_here(Job(make_recipe({"precision": each})), store) for each in ("bf16", "fp32"))
    assert low.first_losses != pytest.approx(high.first_losses, rel=1e-5)


@every_technique
def test_its_flops_are_what_torch_counts(entry, store):
    recipe = make_recipe(selecting(entry))
    with torch.device("meta"):
        model = Decoder(recipe.architecture)
        tokens = torch.zeros(recipe.layout.sequences, recipe.seq_len, dtype=torch.long)
    optimizer = recipe.stack.optimizer.build(parameter_roles(model), 0.01, 0.1, recipe.stack)
    for group in optimizer.param_groups:
        group["fused"] = False
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
        optimizer.step()
    assert Workload.of(recipe, as_subject(store)).step_flops == counter.get_total_flops()
    assert recipe.architecture.weights == sum(each.numel() for each in model.parameters())


@every_technique
def test_it_survives_a_recipes_round_trip(entry, tmp_path):
    recipe = make_recipe(selecting(entry))
    recipe.save(tmp_path / "recipe.yaml")
    loaded = Recipe.load(tmp_path / "recipe.yaml")
    assert entry.name in loaded.stack
    assert loaded == recipe


@pytest.mark.parametrize("entry", SLOTS["schedule"], ids=lambda entry: entry.name)
def test_a_schedule_falls_from_its_peak_to_zero_as_the_budget_is_spent(entry):
    factors = [Stack.of(selecting(entry)).lr_factor(step / 100) for step in range(101)]
    assert factors == sorted(factors, reverse=True)
    assert (factors[0], factors[-1]) == (1, 0)


def test_the_manual_lists_every_technique():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    built_in = [name for name, entry in CATALOGUE.items() if not entry.always and name not in OWN]
    assert [name for name in built_in if f"`{name}`" not in manual] == []
