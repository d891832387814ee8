import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from autotune.search.policy import ScalingPolicy
from autotune.search.problem import Choice, NumericParam, Observation, Option, Proposal, Stop, TransferNoise
from tests.search.world import CHOICES, NUMERICS, World, search, wide_world

LR = NUMERICS[2]
OPTIMIZER, ACTIVATION = CHOICES[:2]


def small_world(**changes):
    return World(**{"dials": (NUMERICS[0], LR), "choices": (OPTIMIZER, ACTIVATION), **changes})


def outcome(world, seed=0, allowance=60.0, policy=None):
    """The search, what it recommends, and that run's true loss over the unsearched formula's, less one."""
    policy = policy or ScalingPolicy(world, seed)
    formula = policy.recommend(0.0)
    done = search(world, policy, allowance, seed=seed)
    final = policy.recommend(done.spent)
    return done, final, world.loss(final.scale, final.settings) / world.loss(formula.scale, formula.settings) - 1


def factor(numeric, final):
    return final.settings[numeric.name] / numeric.rule(final.scale, final.settings)


def assert_forecast_holds(world, final):
    """The usual world's loss levels off much sooner than the prior expects, so its forecasts are up to 9% low."""
    truth, forecast = world.loss(final.scale, final.settings), final.prediction
    assert forecast.low < truth < forecast.high < 1.35 * forecast.low
    assert forecast.value == pytest.approx(truth, rel=0.1)


def test_before_any_trial_it_recommends_the_formula_and_forecasts_nothing():
    world = World()
    final = ScalingPolicy(world, 0).recommend(0.0)
    assert final.scale == world.final_scales(final.settings, 0.0)[0]
    assert all(final.settings[choice.name] == choice.options[0].value for choice in CHOICES)
    assert factor(LR, final) == pytest.approx(1)
    assert final.settings["seq_len"] == 128
    assert final.prediction is None


def test_a_right_formula_is_kept_and_the_search_stops_early_unless_trials_are_free():
    policy = ScalingPolicy(world := World(), 0)
    done, final, change = outcome(world, policy=policy)
    assert change < 0.008
    assert done.spent < 40
    assert "More training" in done.stop.reason
    assert final.scale in world.final_scales(final.settings, done.spent)
    assert_forecast_holds(world, final)
    assert all(world.realise(each.scale, each.settings) == each.settings for each in done.proposals)
    assert all("parameters" in each.reason for each in done.proposals)
    assert "expected to lower the final loss" in policy.ask(done.spent, 60 - done.spent, is_free=True).reason


def test_the_forecast_is_unbiased_where_the_law_is_as_the_prior_expects():
    world, errors = World(dials=(LR,), choices=(), law=(0.32, 0.74, 0.17, 0.74, 0.17)), []
    for seed in range(4):
        assert_forecast_holds(world, final := outcome(world, seed, allowance=15.0)[1])
        errors.append(final.prediction.value / world.loss(final.scale, final.settings) - 1)
    assert abs(np.mean(errors)) < 0.03


def test_the_runners_up_give_up_the_best_recipes_departures_from_the_formula():
    gains = tuple(Choice(name, (Option(False), Option(True, -0.05))) for name in ("one", "other"))
    policy = ScalingPolicy(world := small_world(choices=gains), 0)
    scale = world.trial_scales()[-1]
    settings = {numeric.name: numeric.rule(scale, {}) for numeric in world.dials} | {"one": True, "other": True}
    policy.learn(world.run(scale, settings, np.random.default_rng(0)))
    best, others = policy.recommend(0.0), policy.runners_up(0.0)
    departures = [
        sum(each.settings[choice.name] != choice.options[0].value for choice in world.choices)
        for each in (best, *others)
    ]
    assert departures == [2, 1, 0]


def test_the_users_own_settings_are_the_first_trial_and_then_the_formulas():
    world = small_world(users_own={"optimizer": "adamw", "lr": 0.003})
    policy = ScalingPolicy(world, 0)
    assert policy.recommend(0.0).settings["lr"] == 0.003
    done = search(world, policy)
    first, second = done.proposals[:2]
    assert (first.settings["optimizer"], first.settings["lr"], first.scale) == ("adamw", 0.003, second.scale)
    assert second.settings["optimizer"] == "muon"
    final = policy.recommend(done.spent)
    truth = math.log(world.loss(final.scale, world.baseline(final.scale)) / world.loss(final.scale, final.settings))
    value, low, high = policy.explain(final.scale, final.settings, done.spent, 1.0)["baseline"]
    assert 0 < low < truth < high
    assert value == pytest.approx(truth, rel=0.2)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_poor_config_is_clearly_beaten_from_one_trial_of_it_in_whatever_order_the_results_come(workers):
    world, shares = small_world(users_own={"optimizer": "adamw", "lr": 3e-4}), []
    for seed in range(3):
        policy = ScalingPolicy(world, seed)
        done = search(world, policy, 5.0, workers)
        final = policy.recommend(done.spent)
        truth = math.log(world.loss(final.scale, world.baseline(final.scale)) / world.loss(final.scale, final.settings))
        value, low, high = policy.explain(final.scale, final.settings, done.spent, 1.0)["baseline"]
        assert 0 < low < truth < high
        shares.append(value / truth)
    assert np.mean(shares) == pytest.approx(1, rel=0.2)


def test_users_settings_that_beat_the_formula_are_kept():
    world = small_world(effects={("optimizer", "adamw"): -0.06}, users_own={"optimizer": "adamw"})
    assert outcome(world, allowance=15.0)[1].settings["optimizer"] == "adamw"


@pytest.mark.parametrize("wrong_by", [1.0, 10.0])
def test_the_estimated_gain_over_the_formula_covers_the_true_one(wrong_by):
    world = small_world(best_factors={"lr": wrong_by})
    policy = ScalingPolicy(world, 0)
    formula = policy.recommend(0.0)
    done = search(world, policy)
    final = policy.recommend(done.spent)
    truth = math.log(world.loss(formula.scale, formula.settings) / world.loss(final.scale, final.settings))
    value, low, high = policy.explain(final.scale, final.settings, done.spent, 300 / (300 - done.spent))["formula"]
    assert low - 0.002 < truth < high + 0.002
    assert value == pytest.approx(truth, abs=0.015)
    assert (value > 0.02) == (wrong_by > 1)


def inheriting(world, earlier, noise):
    policy = ScalingPolicy(world, 1)
    for each in search(earlier, ScalingPolicy(earlier, 0)).observations:
        policy.learn(replace(each, cost=0.0, transfer_noise=noise))
    return policy


def test_an_earlier_runs_trials_correct_the_rate_but_make_no_forecast_alone():
    world = small_world(best_factors={"lr": 10.0})
    final = inheriting(world, world, TransferNoise(0.03, 0.0)).recommend(0.0)
    assert 4 < factor(LR, final) < 15
    assert final.prediction is None


def test_trials_on_other_data_do_not_mislead_the_rate_or_the_forecast():
    world, other = small_world(), small_world(best_factors={"lr": 6.0}, loss_unit=1.7)
    policy = inheriting(world, other, TransferNoise(1.0, 1.0))
    final = policy.recommend(search(world, policy).spent)
    assert 0.4 < factor(LR, final) < 2.5
    assert_forecast_holds(world, final)


def test_a_rate_ten_times_too_low_is_corrected():
    _, final, change = outcome(small_world(best_factors={"lr": 10.0}))
    assert change < -0.04
    assert 4 < factor(LR, final) < 15


def test_a_rate_ten_times_too_high_is_corrected_with_few_divergences():
    done, final, _ = outcome(small_world(best_factors={"lr": 0.1}))
    assert done.observations[0].status == "diverged"
    assert 0.05 < factor(LR, final) < 0.17
    assert sum(each.status == "diverged" for each in done.observations) <= 4


def test_a_wild_loss_counts_as_diverged():
    class Silent(World):
        def run(self, scale, settings, random):
            ended = super().run(scale, settings, random)
            return Observation(scale, settings, "finished", ended.loss or 8.0, ended.cost)

    world = Silent(dials=(LR,), choices=(), best_factors={"lr": 0.08})
    done, final, _ = outcome(world)
    assert done.observations[0].loss == 8.0
    assert 0.04 < factor(LR, final) < 0.14
    assert_forecast_holds(world, final)


@pytest.mark.full
def test_drift_with_scale_is_extrapolated():
    # Every trial's best rate is at or above the rule's; the final run's is far below.
    world = World(dials=(LR,), choices=(), best_factors={"lr": 0.3}, drifts={"lr": -0.25}, search_is_free=True)
    _, final, _ = outcome(world, allowance=90.0)
    assert factor(LR, final) < 0.75


def test_an_option_that_is_better_than_believed_is_found():
    _, final, change = outcome(small_world(effects={("activation", "gelu"): -0.02}))
    assert final.settings["activation"] == "gelu"
    assert change < -0.01


def test_an_option_is_priced_by_its_speed_in_the_final_run():
    class Slow(World):
        def _slowdown(self, settings):
            return 3.0 if settings["activation"] == "gelu" else 1.0

    world = Slow(dials=(), choices=(ACTIVATION,), effects={("activation", "gelu"): -0.02})
    policy, random = ScalingPolicy(world, 0), np.random.default_rng(0)
    for scale in world.trial_scales():
        for value in ("relu2", "gelu"):
            policy.learn(world.run(scale, {"activation": value}, random))
    final = policy.recommend(0.0)
    assert policy.predict(final.scale, {"activation": "gelu"}).value < final.prediction.value
    assert final.settings["activation"] == "relu2"


def test_each_option_has_its_own_best_rate():
    class Apart(World):
        def loss(self, scale, settings):
            lr = settings["lr"] * (4 if settings["optimizer"] == "adamw" else 1)
            return super().loss(scale, {**settings, "lr": lr})

    optimizer = Choice("optimizer", (Option("muon"), Option("adamw", 0.0, 0.04)))
    world = Apart(dials=(LR,), choices=(optimizer,), effects={("optimizer", "adamw"): -0.04})
    _, final, _ = outcome(world)
    assert final.settings["optimizer"] == "adamw"
    assert 0.12 < factor(LR, final) < 0.45


@pytest.mark.parametrize("status", ["crashed", "diverged"])
def test_an_option_that_always_fails_is_given_up(status):
    world = small_world(
        choices=(Choice("activation", (Option("relu2"), Option("gelu", -0.01, 0.03))),),
        fails=lambda scale, settings: status if settings["activation"] == "gelu" else None,
    )
    done, final, change = outcome(world)
    assert 1 <= sum(each.status == status for each in done.observations) <= 3
    assert final.settings["activation"] == "relu2"
    assert change < 0.008


def test_the_formula_is_left_when_its_own_option_crashes():
    world = World(
        dials=(),
        choices=(ACTIVATION,),
        fails=lambda scale, settings: "crashed" if settings["activation"] == "relu2" else None,
    )
    assert outcome(world)[1].settings["activation"] != "relu2"


def test_sizes_that_run_out_of_memory_are_kept_clear_of():
    world = small_world(fails=lambda scale, settings: "out_of_memory" if scale.params > 6e4 else None)
    done, final, _ = outcome(world)
    assert 1 <= sum(each.status == "out_of_memory" for each in done.observations) <= 4
    assert final.prediction is not None


def test_it_stops_when_everything_crashes():
    done, final, change = outcome(World(fails=lambda scale, settings: "crashed"))
    assert len(done.proposals) <= 10
    assert "likely to fail" in done.stop.reason
    assert final.prediction is None
    assert change < 0.005


def test_with_nothing_to_tune_it_still_runs_three_scales_for_a_forecast():
    world = World(dials=(), choices=(), budget=20.0)
    done, final, _ = outcome(world, allowance=4.0)
    assert len({each.scale for each in done.proposals}) >= 3
    assert_forecast_holds(world, final)


def test_a_free_search_uses_its_allowance_and_a_paid_one_does_not():
    paid, _, _ = outcome(World(dials=(LR,), choices=(), budget=100.0), allowance=30.0)
    free, _, _ = outcome(World(dials=(LR,), choices=(), budget=100.0, search_is_free=True), allowance=30.0)
    assert paid.spent < 15
    assert 29 < free.spent <= 30


@pytest.mark.parametrize("left", [0.0, 0.1, -1.0])
def test_an_allowance_too_small_for_any_trial_stops_at_once(left):
    answer = ScalingPolicy(World(), 0).ask(0.0, left)
    assert isinstance(answer, Stop)
    assert "cannot pay" in answer.reason


def test_it_waits_for_running_trials_before_it_stops():
    policy = ScalingPolicy(World(), 0)
    assert isinstance(policy.ask(0.0, 60.0), Proposal)
    assert policy.ask(60.0, 0.0) is None


def test_trials_asked_for_together_differ():
    policy = ScalingPolicy(small_world(), 0)
    proposals = [policy.ask(0.0, 60.0) for _ in range(6)]
    assert len({(each.scale, *each.settings.items()) for each in proposals}) == 6


def test_a_seed_fixes_the_search():
    def proposals(seed):
        world = small_world()
        return search(world, ScalingPolicy(world, seed), allowance=2.5).proposals

    assert proposals(3) == proposals(3) != proposals(4)


def test_neither_the_loss_unit_nor_the_absolute_scale_matters():
    scale = 1e3
    lr = NumericParam("step", lambda *_: 1e-3, 0.7, 0.015, can_diverge=True)
    world = World((lr,), (), magnification=scale, unique_tokens=8e6 * scale, loss_unit=0.01)
    world.best_factors = {"step": 6.0}
    _, final, _ = outcome(world)
    assert 3 < factor(lr, final) < 10
    assert_forecast_holds(world, final)


def policy_with_every_scale(world, spoil=1.0):
    policy, random = ScalingPolicy(world, 0), np.random.default_rng(0)
    for index, scale in enumerate(world.trial_scales() * 2):
        ended = world.run(scale, {}, random)
        policy.learn(Observation(scale, {}, "finished", ended.loss * (spoil if index == 9 else 1), ended.cost))
    return policy


def test_an_outlier_barely_moves_the_forecast():
    world = World(dials=(), choices=())
    clean, spoilt = (policy_with_every_scale(world, spoil).recommend(0.0).prediction for spoil in (1.0, 1.15))
    assert spoilt.value == pytest.approx(clean.value, rel=0.02)


def test_intervals_widen_with_distance_and_repeated_data_is_worth_less():
    world = World(dials=(), choices=())
    policy, final = policy_with_every_scale(world), world.final_scales({}, 0.0)[0]
    near, far = policy.predict(world.trial_scales()[-2], {}), policy.predict(final, {})
    assert math.log(far.high / far.low) > 3 * math.log(near.high / near.low)

    scarce = policy_with_every_scale(World(dials=(), choices=(), unique_tokens=1e5 * 6))
    assert scarce.predict(final, {}).value > 1.015 * far.value


def test_a_trial_can_be_told_only_once():
    world = World()
    policy = ScalingPolicy(world, 0)
    proposal = policy.ask(0.0, 60.0)
    ended = world.run(proposal.scale, proposal.settings, np.random.default_rng(0))
    policy.tell(proposal.number, ended)
    with pytest.raises(ValueError, match="not running"):
        policy.tell(proposal.number, ended)


def test_a_long_history_is_taken_in_at_once():
    world = World(dials=(LR,), choices=(), best_factors={"lr": 3.0})
    policy, random = ScalingPolicy(world, 0), np.random.default_rng(0)
    for scale in world.trial_scales() * 50:
        policy.learn(world.run(scale, {"lr": LR.rule(scale, {}) * random.lognormal(1, 1.2)}, random))
    assert 2 < factor(LR, policy.recommend(0.0)) < 4


def test_a_space_of_200_numbers_takes_little_memory():
    world, random = wide_world(200), np.random.default_rng(0)
    tracemalloc.start()
    policy = ScalingPolicy(world, 0)
    for _ in range(3):
        trial = policy.ask(0.0, 60.0)
        policy.tell(trial.number, world.run(trial.scale, trial.settings, random))
    assert len(policy.recommend(1.0).settings) == 201
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_a_minor_number_is_tuned_and_one_that_no_trial_has_moved_keeps_its_rule():
    world, random = wide_world(40), np.random.default_rng(0)
    policy, scale = ScalingPolicy(world, 0), world.trial_scales()[-1]
    best = {each.name: each.rule(scale, {}) * (6 if each.name == "lr" else 1) for each in world.dials}
    for value in np.geomspace(0.1, 30, 12):
        policy.learn(world.run(scale, best | {"x39": value}, random))
    final = policy.recommend(0.0)
    assert 2 < final.settings["x39"] < 6 and final.settings["x29"] == 1
    path = policy.explain(final.scale, final.settings, 0.0, 1.0)["path"][-1]["best"]
    tried, untried = (path[name][2] / path[name][1] for name in ("x39", "x29"))
    assert tried < untried / 3 and untried == pytest.approx(math.exp(2 * 1.645), rel=1e-3)


def test_a_good_option_is_chosen_among_very_many():
    world, random = wide_world(0, 300), np.random.default_rng(0)
    world.effects = {("c299", 1): -0.1}
    policy, scale = ScalingPolicy(world, 0), world.trial_scales()[-1]
    plain = {each.name: 0 for each in world.choices} | {"lr": 6 * world.dials[0].rule(scale, {})}
    for value in (0, 1) * 4:
        policy.learn(world.run(scale, plain | {"c299": value}, random))
    assert [name for name, value in policy.recommend(0.0).settings.items() if value == 1] == ["c299"]


@pytest.mark.parametrize("drift", [-0.3, 0.3])
def test_a_rule_that_holds_for_the_smallest_trials_is_left_where_larger_ones_show_its_exponent_wrong(drift):
    probe = World()
    least = min(scale.params * scale.tokens for scale in probe.trial_scales())
    final = probe.final_scales({}, 0.0)[0]
    best = (final.params * final.tokens / least) ** drift
    world = World(dials=NUMERICS[2:3], choices=(), search_is_free=True, best_factors={"lr": best}, drifts={"lr": drift})
    policy = ScalingPolicy(world, 0)
    found = policy.recommend(search(world, policy, 100.0).spent)
    factor = found.settings["lr"] / world.dials[0].rule(found.scale, {})
    assert abs(math.log(factor / best)) < abs(math.log(best)) / 2
