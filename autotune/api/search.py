"""The search stage of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autotune.api.run import Run
from autotune.cluster.pool import Pool
from autotune.cluster.trials import run_trials
from autotune.core.budget import describe_amount
from autotune.core.units import format_count
from autotune.recipe.job import Outcome
from autotune.recipe.model import Forecast, Recipe
from autotune.search.controller import Controller, Trial
from autotune.search.ladder import Ladder
from autotune.search.planner import Planner
from autotune.search.problem import Settings
from autotune.search.study import open_study
from autotune.tasks.shapes import Shape

# Tune takes about half of this to start its first trial.
_LEAST_SECONDS = 6.0
_TRIALS_BETWEEN_FORECASTS = 4


@dataclass(frozen=True)
class Chosen:
    shape: Shape
    settings: Settings
    forecast_for: Callable[[Recipe], Forecast | None]


def search(
    run: Run, pool: Pool, planner: Planner, allowance: float, final_allowance: Callable[[float], float]
) -> Chosen | None:
    """None if no trial finished, which leaves the formula's recipe."""
    ladder = Ladder(planner, max(0.0, allowance), final_allowance)
    if not ladder.trial_scales() or (run.timed and allowance < _LEAST_SECONDS):
        run.note("There is no room for trials, so this is the formula recipe, with no forecast.")
        return None
    run.ledger.enter("search")
    run.display.say(f"Searching for up to {describe_amount(allowance, run.ledger.total.unit)}.")

    def show(trial: Trial, outcome: Outcome) -> None:
        run.record(trials=controller.finished, failed_trials=len(controller.failures))
        recipe, loss = trial.job.recipe, outcome.scores.get("subset")
        ended = f"{loss:.3f}" if loss else f"{outcome.status.replace('_', ' ')}: {str(outcome.error).splitlines()[-1]}"
        run.display.detail(
            f"{trial.name}: {format_count(recipe.model.params)} parameters, {format_count(recipe.tokens or 0)} tokens, "
            f"lr {recipe.lr:g}, batch {recipe.batch_tokens}: {ended}"
        )
        if loss:
            run.display.best = f"{controller.best:.3f} bits per byte in a small trial; {controller.finished} finished"
            if run.display.live and controller.finished % _TRIALS_BETWEEN_FORECASTS == 0:
                leader = controller.recommend()
                run.display.forecast = controller.forecast(leader.scale, leader.settings)

    policy = open_study(ladder, run.folder / "study.log", planner.seed)
    controller = Controller(policy, ladder, planner, run.ledger, allowance, show)
    run_trials(controller, pool)
    controller.require_a_success()
    run.display.say(f"Search ended after {controller.finished} trial(s). {controller.stop_reason}")
    if not controller.finished:
        run.note("No trial finished, so this is the formula recipe, with no forecast.")
        return None
    best = controller.recommend()
    return Chosen(ladder.shape(best.scale), best.settings, partial(controller.forecast_for, chosen=best.settings))
