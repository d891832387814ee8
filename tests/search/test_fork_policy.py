"""The fork policy in made-up worlds, whose best recipe is known."""

import math
from dataclasses import replace

import pytest

from autotune.search.forks import rate
from autotune.search.forks.branch import Branch, Variant, compare
from autotune.search.forks.moves import Move, moves, shows_early
from autotune.search.forks.policy import ForkPolicy
from autotune.search.forks.trend import Trend
from autotune.search.technique_priors import TechniquePriors
from autotune.tasks.defaults import Defaults
from autotune.tasks.metric import ACCURACY, BITS_PER_BYTE, own_metric
from autotune.tasks.sizes import Size
from tests.support import corpus_of, make_builder, make_recipe

HORIZON, SLOPE = 0.03, 0.08
TREND = Trend.of(BITS_PER_BYTE, SLOPE, HORIZON)
START = Variant(Size(params=1000), {})
RATE = Move("lr", lambda doubt: 0.1 * doubt**2, lambda *_: None)


def curve(slope, steps=60):
    return [{"step": step, "loss": 5 * step**-slope} for step in range(1, steps)]


def branch(level, variant=START, cost=1.0, rows=8, slope=TREND.now, folds=(), tokens=100_000):
    score = None if level == math.inf else math.exp(level)
    recipe = make_recipe(layout={"micro_batch": rows})
    return Branch("fork", variant, recipe, score, level, folds, tokens, cost, variant.size.params, curve(slope))


def option(name, gain=1.0, **more):
    def step(variant, _):
        return replace(variant, settings={**variant.settings, name: True})

    return Move(name, lambda doubt: gain * doubt**2, step, is_option=True, **more)


def search(world, possible, start=START, formula=None):
    policy, asked = ForkPolicy(possible, 0.04, TREND, Defaults()), []
    steps, answer = policy.run(start, formula), None
    try:
        while True:
            asked.append(steps.send(answer).variant)
            answer = world(asked[-1]) if asked[-1] not in asked[:-1] else None
    except StopIteration:
        return policy, asked


def bowl(best, cliff=math.inf):
    """`best` is for a whole run, and a fork does best at a higher rate."""

    def world(variant):
        apart = math.log(variant.rate / (best * HORIZON**-0.25))
        return branch(math.inf if variant.rate > cliff else 0.025 * apart**2, variant)

    return world


def test_a_right_rate_costs_one_rival_and_the_first_fork_goes_on():
    policy, asked = search(bowl(1.0), [RATE, option("doubtful", gain=0.03)])
    assert [each.rate for each in asked] == [1, 3]
    assert (policy.rate, policy.winner.variant) == (1, START)


@pytest.mark.parametrize("best", [0.1, 10, 30])
def test_a_wrong_rate_is_mended_and_the_search_then_widens(best):
    policy, asked = search(bowl(best), [RATE, option("doubtful", gain=0.03)])
    assert abs(math.log(policy.rate / best)) < math.log(1.6)
    assert policy.winner.variant.rate > policy.rate
    assert "doubtful" in asked[-1].settings


def test_a_first_fork_that_diverges_is_followed_by_lower_rates():
    policy, _ = search(bowl(0.02, cliff=0.1), [RATE])
    assert policy.winner.score is not None
    assert 0.005 < policy.rate < 0.04


def test_nothing_goes_on_if_every_fork_diverges():
    assert search(bowl(1, cliff=0), [RATE])[0].winner is None


@pytest.mark.parametrize(
    ("level", "cost", "is_adopted"),
    [(-0.05, 1.0, True), (-0.002, 1.0, False), (-0.02, 2.0, False), (0.005, 0.5, True), (0.003, 0.95, False)],
)
def test_a_change_is_adopted_only_if_it_clearly_wins_at_equal_time(level, cost, is_adopted):
    def world(variant):
        return branch(level, variant, cost) if variant.settings else branch(0.0)

    policy, _ = search(world, [option("muon")])
    assert ("muon" in policy.winner.variant.settings) == is_adopted


def test_a_gap_that_the_folds_disagree_on_is_not_evidence():
    leader = branch(0.0, folds=(0.3, -0.3) * 4)
    assert compare(branch(-0.04, folds=(0.26, -0.34) * 4), leader, TREND).wins
    assert not compare(branch(-0.04, folds=(-0.34, 0.26) * 4), leader, TREND).wins


def test_a_larger_model_may_be_behind_at_equal_time_and_still_win():
    larger = branch(-0.03, replace(START, size=Size(params=2000)), cost=1.5)
    assert larger.level + TREND.now * math.log(1.5) > 0
    assert compare(larger, branch(0.0), TREND).wins
    assert not compare(replace(larger, level=-0.005), branch(0.0), TREND).wins


@pytest.mark.parametrize(("steps", "is_adopted"), [(19, False), (200, True)])
def test_a_few_steps_do_not_show_what_a_smaller_model_lacks(steps, is_adopted):
    tokens, smaller = steps * branch(0.0).recipe.batch_tokens, replace(START, size=Size(params=250))
    rival = branch(0.015, smaller, cost=0.34, tokens=tokens)
    assert compare(rival, branch(0.0, tokens=tokens), TREND).wins == is_adopted


def test_a_users_own_loss_that_falls_slowly_is_forecast_to_go_on_so():
    forecast = Trend.of(own_metric("mse", False), 0.05, 1 / 3, curve(0.05)).forecast(2.0, 0.0)
    assert forecast.value == pytest.approx(2.0 * 3**-0.05, rel=0.02)


def test_a_small_batch_gets_less_credit_than_its_early_lead():
    leader, level = branch(0.0), TREND.ahead * math.log(0.7)
    assert compare(branch(level, cost=1.15), leader, TREND).wins
    assert not compare(branch(level, cost=1.15, rows=3), leader, TREND).wins


def test_while_the_loss_is_flat_only_the_rate_and_what_the_user_asked_for_are_tried():
    possible = [RATE, option("muon"), option("own", gain=0.0, is_asked=True)]
    _, asked = search(lambda variant: branch(0.0, variant, slope=0.0), possible)
    assert [list(each.settings) for each in asked] == [[], [], ["own"]]


def test_the_formula_replaces_a_start_that_it_clearly_beats():
    gamble = Variant(START.size, {"odd": True}, rate=5.0)
    policy, _ = search(lambda variant: branch(0.1 * bool(variant.settings), variant), [], gamble, formula=START)
    assert (policy.winner.variant, policy.rate) == (START, 1.0)


def test_the_line_search_ends_once_the_best_rate_is_enclosed():
    assert rate.next_rates({1: 0.2, 3: 0.1}, 0.01) == [9]
    assert rate.next_rates({1: 0.1, 3: 0.2}, 0.01) == [0.25]
    assert rate.next_rates({1: 0.2, 3: 0.1, 9: math.inf}, 0.01) == []


def test_forks_judge_nothing_that_pays_only_late():
    builder = make_builder(corpus_of(1e8), space={"early_pruning": [False, True], "mlp": ["relu2", "gelu"]})
    start = Variant(builder.sizes[4], {})
    found = moves(builder, start, 1e7, TechniquePriors(builder, start.size, 1e7))
    assert [(each.name, each.is_asked) for each in found[:2]] == [("lr", False), ("mlp", True)]
    assert not {"early_pruning", "schedule", "warmup", "weight_decay"} & {each.name for each in found}
    assert not any(shows_early(name, True) for name in ("dropout", "ema", "mixup", "residual_dropout.share"))


def test_a_steeper_curve_forecasts_a_lower_loss_and_a_later_one_a_narrower_interval():
    def forecast(slope, spent):
        return Trend.of(BITS_PER_BYTE, SLOPE, spent, curve(slope)).forecast(2.0, 0.0)

    assert forecast(0.3, 0.03).value < forecast(0.1, 0.03).value < 2.0
    early, late = forecast(0.1, 0.03), forecast(0.1, 0.33)
    assert early.low < early.value < early.high
    assert late.high / late.low < early.high / early.low


@pytest.mark.parametrize("metric", [ACCURACY, own_metric("f1", True, 1.0, 0.1)])
@pytest.mark.parametrize("score", [0.01, 0.999])
def test_a_forecast_stays_in_its_metrics_range(metric, score):
    forecast = Trend.of(metric, 0.5, 0.02, curve(0.0)).forecast(score, sample_error=1.0)
    assert 0 <= forecast.low <= forecast.value <= forecast.high <= 1


def test_a_perfect_accuracy_on_a_few_examples_does_not_forecast_one_for_certain():
    few, many = (Trend.of(ACCURACY, 0.15, 0.1).forecast(1.0, 0.0, scored=count) for count in (40, 4000))
    assert few.low < 39 / 40 < many.low < few.value == few.high == 1


@pytest.mark.parametrize("best", [0.1, 3, 10])
def test_the_run_and_later_rivals_go_on_near_the_runs_own_rate_and_not_at_the_higher_one_that_suits_a_fork(best):
    policy, asked = search(bowl(best), [RATE, option("other")])
    nearest = min((each.rate for each in asked), key=lambda each: abs(math.log(each / policy.rate)))
    assert policy.winner.variant.rate == asked[-1].rate == nearest
    assert (policy.best.variant.rate > nearest) == (best > 1)
