"""What holds for every technique."""

import random
from contextlib import suppress

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from autotune.core.errors import InputError
from autotune.core.layout import Layout
from autotune.cost.flops import Workload
from autotune.nn.decoder import Decoder
from autotune.nn.roles import parameter_roles
from autotune.recipe.job import Job
from autotune.recipe.model import Recipe
from autotune.tasks.base import Scoring
from autotune.tasks.lm import TRAITS
from autotune.techniques.catalogue import CATALOGUE, SLOTS, lacking
from autotune.techniques.stack import Stack
from reports.techniques.page import page
from tests.support import ROOT, as_subject, make_recipe, run_here, selecting

SELECTABLE = [entry for entry in CATALOGUE.values() if not entry.always and not lacking(entry, TRAITS)]
every_technique = pytest.mark.parametrize("entry", SELECTABLE, ids=lambda entry: entry.name)
# Small enough to act within ten steps.
STRONG = {
    "clipping.norm": 0.05, "warmup.fraction": 0.3, "sliding_window.tokens": 4, "adaptive_clipping.share": 0.002,
    "ema.horizon": 0.2, "lawa.spacing": 0.1, "soap.interval": 3,
}  # fmt: skip
# Large enough that Adam does not hide a wrong gradient scale, or magnify a rounding.
STEADY = {"muon.eps": 1e-3, "adamw.eps": 1e-3, "adan.eps": 1e-3, "zero_init": False}
SCORINGS = {"validation": Scoring("validation", most_tokens=256, span=16)}
ROUNDS_COARSELY = {"bf16", "fp8", "lion", "soap", "adamw_8bit"}
"""Signs, eigenvectors and short numbers turn a difference in the last digit into one in the third."""


def without(entry):
    if not entry.slot:
        return {entry.name: False}
    return {entry.slot: next(other.name for other in SLOTS[entry.slot] if other is not entry)}


def recipe_with(settings, layout=None):
    """At the optimizer's own rate."""
    settings = STRONG | {"zero_init": settings.get("optimizer") not in ("lamb", "lars")} | settings
    optimizer = Stack.of({"optimizer": "muon"} | settings).optimizer
    lr = 0.02 if optimizer.searched else optimizer.formula_lr(2e5, 1e5, 128)
    return make_recipe(settings, layout, lr=lr)


def numbers(outcome):
    return (*outcome.first_losses, outcome.scores["validation"])


def runnable(entry):
    if entry.name == "fp16":
        pytest.skip("DeepSpeed refuses fp16 on a CPU")


@every_technique
def test_it_trains_and_changes_the_result_unless_only_speed_is_at_stake(entry, store):
    runnable(entry)
    on, off = (
        run_here(Job(recipe_with(settings), scorings=SCORINGS), store)
        for settings in (selecting(entry), without(entry))
    )
    assert on.first_losses[-1] < 0.85 * on.first_losses[0]
    if entry.chosen_by_speed:
        assert numbers(on) == pytest.approx(numbers(off), rel=0.01)
    else:
        assert numbers(on) != pytest.approx(numbers(off), rel=1e-5)


@every_technique
def test_two_ranks_match_one_with_the_most_sharding_that_it_allows(entry, store, ranks):
    runnable(entry)
    one = recipe_with(STEADY | selecting(entry)).replace(steps=4)
    layouts = (Layout(dp=2, micro_batch=2, grad_accum=2, zero=zero) for zero in (3, 2, 0))
    two = one.replace(layout=next(each for each in layouts if not one.stack.conflict(each)))
    alone = run_here(Job(one, scorings=SCORINGS), store)
    shared = ranks.run(Job(two, scorings=SCORINGS), as_subject(store))
    assert numbers(shared) == pytest.approx(numbers(alone), rel=0.01 if entry.name in ROUNDS_COARSELY else 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_valid_combination_trains(seed, store):
    chance, usable = random.Random(seed), [each for each in SELECTABLE if each.slot != "precision"]
    while True:
        settings = {name: value for each in chance.sample(usable, 8) for name, value in selecting(each).items()}
        with suppress(ValueError, InputError):
            recipe = recipe_with(settings)
            if not recipe.stack.conflict(recipe.layout):
                break
    outcome = run_here(Job(recipe), store)
    assert outcome.status == "finished", settings
    assert outcome.first_losses[-1] < outcome.first_losses[0], settings


@pytest.mark.parametrize(
    ("settings", "layout", "reason"),
    [
        ({"optimizer": "adafactor"}, {"zero": 1}, "whole weights"),
        ({"centralization": True}, {"tp": 2}, "whole weights"),
        ({"optimizer": "lamb", "zero_init": True}, {}, "zero_init=false"),
        ({"layer_scale": True, "layer_scale.start": 0.0, "zero_init": True}, {}, "zero_init=false"),
        ({"ema": True}, {"zero": 3}, "ZeRO-3"),
        ({"ema": True, "swa": True}, {}, "same job"),
        ({"mixup": True, "cutmix": True}, {}, "same job"),
        ({"gradient_noise": True}, {"pp": 2}, "layout.pp=1"),
    ],
    ids=str,
)
def test_what_would_be_silently_wrong_is_refused(settings, layout, reason):
    assert reason in Stack.of({"optimizer": "adamw"} | settings).conflict(Layout(micro_batch=1, **layout))


def test_a_recipe_does_not_list_what_is_off_and_never_searched():
    settings = make_recipe().stack.settings()
    assert settings["clipping"] is False and "ema" not in settings


def test_bf16_really_lowers_the_precision(store):
    low, high = (run_here(Job(make_recipe({"precision": each})), store) for each in ("bf16", "fp32"))
    assert low.first_losses != pytest.approx(high.first_losses, rel=1e-5)


@every_technique
def test_its_flops_are_what_torch_counts(entry, store):
    recipe, steps = recipe_with(selecting(entry)), 60 if entry.name == "soap" else 1
    with torch.device("meta"), FlopCounterMode(display=False) as passes:  # a CPU's fused attention is not counted
        tokens = torch.zeros(recipe.layout.sequences, recipe.seq_len, dtype=torch.long)
        Decoder(recipe.architecture)(tokens, tokens).backward()
    model = Decoder(recipe.architecture)
    optimizer = recipe.stack.optimizer.build(parameter_roles(model), 0.01, 0.1, recipe.stack)
    with FlopCounterMode(display=False) as updates:
        for _ in range(steps):
            for each in model.parameters():
                each.grad = torch.randn_like(each)
            optimizer.step()
    counted = passes.get_total_flops() + updates.get_total_flops() / steps
    assert counted <= Workload.of(recipe, as_subject(store)).step_flops <= 1.02 * counted
    assert recipe.architecture.weights == sum(each.numel() for each in model.parameters())


@every_technique
def test_it_survives_a_recipes_round_trip(entry, tmp_path):
    recipe = recipe_with(selecting(entry))
    recipe.save(tmp_path / "recipe.yaml")
    loaded = Recipe.load(tmp_path / "recipe.yaml")
    assert entry.name in loaded.stack
    assert loaded == recipe


def test_the_manuals_page_is_of_this_catalogue():
    assert (ROOT / "docs/techniques.md").read_text() == page(), "run: python -m reports.techniques.page"
