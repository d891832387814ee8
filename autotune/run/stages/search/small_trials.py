"""Runs the search's trials, and says which recipes they favour."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.core.budget import describe_amount
from autotune.core.units import format_count
from autotune.journal.events import SearchEnded, SearchExplained, SearchStarted
from autotune.planning.recipe_builder import RecipeBuilder
from autotune.recipe.job import Outcome
from autotune.recipe.model import Forecast, Recipe
from autotune.report.wording import setting
from autotune.run.context import RunContext
from autotune.run.output.wording import describe_parameters, describe_trial
from autotune.search.controller import Controller, SmallTrial
from autotune.search.forecast import as_run
from autotune.search.live_problem import LiveProblem
from autotune.search.overfitting import overfitting_point
from autotune.search.policy import ScalingPolicy
from autotune.search.problem import Observation, Recommendation, Settings
from autotune.search.studies.jobs import JobStudy
from autotune.search.studies.log import STUDY
from autotune.search.warm_start import PriorTrials
from autotune.tasks.sizes import AnySize
from autotune.techniques.stack import Stack

_WORTH_SHARING_SECONDS = 300.0  # more workers take a while to start
_LEAST_SECONDS = 6.0  # Tune takes about half of this to hear of its first trial
_TRIALS_BETWEEN_FORECASTS = 4


@dataclass(frozen=True)
class Candidate:
    """A size and settings for the final run, with what the search knows of them."""

    size: AnySize
    settings: Settings
    ends_early: bool
    """Whether the trials showed that a longer run would overfit."""
    search: "Search"

    def forecast_for(self, recipe: Recipe) -> Forecast | None:
        return self.search.controller.forecaster.forecast(*as_run(recipe, self.settings))

    def findings_for(self, recipe: Recipe, stretch: float) -> SearchExplained:
        """With no search, the final run would have had `stretch` times its budget."""
        controller = self.search.controller
        return controller.forecaster.findings(*as_run(recipe, self.settings), controller.spent, stretch)

    def runners_up(self) -> list["Candidate"]:
        return [self.search.candidate(each) for each in self.search.policy.runners_up(self.search.controller.spent)]


def search(
    context: RunContext,
    builder: RecipeBuilder,
    allowance: float,
    final_allowance: Callable[[float], float],
    callbacks: Sequence[object] = (),
    forks_follow: bool = False,
) -> Candidate | None:
    """Returns the best candidate, or None if nothing was learnt.

    `final_allowance` says what the final run can spend, given what this search spends from now on.
    """
    return Search(context, builder, allowance, final_allowance).run(callbacks, forks_follow)


class Search:
    def __init__(
        self, context: RunContext, builder: RecipeBuilder, allowance: float, final_allowance: Callable[[float], float]
    ) -> None:
        state, self._context, self.builder = context.state, context, builder
        self._final_allowance, self._messages = final_allowance, context.messages
        self._priors = [PriorTrials(each, number) for number, each in enumerate(state.prior_runs)]
        self._searched = context.ledger.by_phase().get("search", 0.0)
        # A search that is resumed keeps its fidelities and its validation subset, so that its trials compare.
        self._whole = state.search.share * context.ledger.total.amount if state.search else max(0.0, allowance)
        self._allowance = 0.0 if state.search_is_over else min(allowance, self._whole - self._searched)
        self._subset = state.search.subset if state.search else None
        self._problem = self._new_problem()

    def _new_problem(self, trials_per_device: int = 1) -> LiveProblem:
        trials = self._context.state.small_trials.values()
        tried = {name for trial in trials for name in Stack.of(trial.recipe.techniques).exploratory}
        tried = tried.union(*(each.techniques for each in self._priors))
        return LiveProblem(self.builder, self._whole, self._final_after, self._subset, tried, trials_per_device)

    def _final_after(self, spent: float) -> float:
        return self._final_allowance(spent - self._searched)

    def run(self, callbacks: Sequence[object], forks_follow: bool) -> Candidate | None:
        context, messages, priors = self._context, self._messages, self._priors
        has_room = bool(self._problem.trial_scales()) and self._allowance > (_LEAST_SECONDS if context.timed else 0.0)
        unsearched = "your config's recipe" if self.builder.baseline else "the formula's starting recipe"
        is_empty = not has_room and not any(each.score is not None for each in context.state.small_trials.values())
        if is_empty and forks_follow:
            return None
        if is_empty and not priors:
            messages.note(
                f"There is no room for trials in this budget, so this is {unsearched}, with no forecast. "
                "--search-budget would pay for some."
            )
            return None
        context.ledger.enter("search")
        share = self._whole / context.ledger.total.amount
        context.journal.append(SearchStarted(share=share, subset=self._problem.subset))
        self._share_devices()
        if has_room:
            self._announce()
        self._open_study()
        inherited = [each.source.run for each in priors if self._learn_from(each)]
        self._recall_trials()
        if has_room:
            context.executor.run_trials(self.controller, callbacks)
        self._close()
        if not self.controller.finished:
            source = f"chosen on the trials of {' and '.join(inherited)}" if inherited else unsearched
            if not forks_follow:
                messages.note(f"No trial finished, so this is {source}, with no forecast.")
            if not inherited:
                return None
        return self._best()

    def _share_devices(self) -> None:
        if not self._context.timed or self._allowance <= _WORTH_SHARING_SECONDS:
            return
        wanted = self._problem.most_trials_per_device()
        if wanted > 1 and (at_once := self._context.executor.share_devices(wanted)) > 1:
            self._problem = self._new_problem(at_once)
            self._messages.say(f"Trials are small, so each GPU runs {at_once} at a time.")

    def _announce(self) -> None:
        self._messages.say(f"Searching for up to {describe_amount(self._allowance, self._context.ledger.total.unit)}.")
        asked = self.builder.space.choices()
        added = [
            choice.name if option.value is True else str(option.value)
            for choice in self._problem.choices
            for option in choice.options
            if option.value not in asked.get(choice.name, (choice.options[0].value,))
        ]
        if added:
            self._messages.detail(
                f"Beyond the search space, it may try these techniques: {', '.join(added)}. "
                "`autotune techniques` explains them, and --set explore=none leaves them out."
            )

    def _open_study(self) -> None:
        context = self._context
        choices = {each.name: tuple(option.value for option in each.options) for each in self._problem.choices}
        self._domains = choices | self.builder.space.ranges
        self._study = JobStudy(context.folder / STUDY, context.state, self._domains)
        self.policy = ScalingPolicy(self._problem, self.builder.seed)
        self.controller = Controller(
            self.policy,
            self._problem,
            self.builder,
            context.ledger,
            allowance=self._searched + self._allowance,
            on_result=self._show,
            earlier=self._searched,
            messages=self._messages,
        )

    def _learn_from(self, prior: PriorTrials) -> int:
        observations = list(prior.observations(self.builder, self._problem))
        _, change = prior.transfer_noise(self.builder)
        for each in observations:
            self.policy.learn(each)
        trusted = f", trusted less as they are for {change}" if change else ""
        left_out = len(prior.source.trials) - len(observations)
        rest = f" {left_out} more do not fit this search." if left_out else ""
        self._messages.note(
            f"The search starts from {len(observations)} result(s) of {prior.source.run}{trusted}.{rest}"
        )
        return len(observations)

    def _recall_trials(self) -> None:
        trials = self._context.state.small_trials
        for number in range(1 + max((int(name.removeprefix("trial-")) for name in trials), default=-1)):
            trial = trials.get(f"trial-{number}")
            self.controller.recall(trial.settled if trial else None)

    def _close(self) -> None:
        controller, refusals = self.controller, self.builder.refusals
        self._context.executor.share_devices(1)
        controller.require_a_success()
        self._context.journal.append(SearchEnded())
        JobStudy(self._context.folder / STUDY, self._context.state, self._domains).catch_up(controller.stop_reason)
        if refusals:
            first = refusals[0].splitlines()
            self._messages.note(
                f"{len(refusals)} model(s) could not be built, and were passed over. {first[0]} {first[-1]}"
            )
        self._messages.say(f"Search ended after {controller.finished} trial(s). {controller.stop_reason or ''}".strip())

    def _best(self) -> Candidate:
        if not (longest := overfitting_point(self.controller.forecaster.finished, self._problem.unique_tokens)):
            return self.candidate(self.policy.recommend(self.controller.spent))
        # The limit also binds the runners-up and the findings, which the policy prices through the same builder.
        self.builder.limit_tokens(round(longest.scale.tokens))
        epochs = self.builder.epochs
        self._messages.note(
            f"Larger trials did worse than one of {epochs:.2g} epochs, so the final run is as long as that one."
        )
        return self.candidate(longest)

    def candidate(self, found: Observation | Recommendation) -> Candidate:
        return Candidate(self._problem.size(found.scale), found.settings, isinstance(found, Observation), self)

    def _show(self, trial: SmallTrial, outcome: Outcome) -> None:
        controller, metric, panel = self.controller, self.builder.task.metric, self._context.panel
        self._context.require_ownership()
        self._study.catch_up()
        score, about = outcome.scores.get("subset"), self._describe(trial)
        self._messages.detail(describe_trial(trial.name, about, score, outcome.status, outcome.error, metric))
        if score is None:
            return
        if (best := controller.forecaster.best) is not None:
            panel.best = f"{metric.show(best)} {metric.words} in a trial; {controller.finished} finished"
        if self._messages.is_interactive and controller.finished % _TRIALS_BETWEEN_FORECASTS == 0:
            leader = self.policy.recommend(controller.spent)
            panel.search_forecast = controller.forecaster.forecast(leader.scale, leader.settings)

    def _describe(self, trial: SmallTrial) -> str:
        """Its scale and hyperparameters, and every technique in which it differs from the search's starting point."""
        recipe, task, tried = trial.job.recipe, self.builder.task, trial.proposal.settings
        parts = [f"{format_count(recipe.model.params)} parameters"] if len(task.sizes) > 1 else []
        if "trainer" in task.traits:
            parts.append(
                f"{format_count(recipe.tokens or 0)} {task.unit}, lr {recipe.lr:g}, batch {recipe.batch_tokens}"
            )
        else:
            parts.append(recipe.budget)
        parts += [describe_parameters(recipe)] if recipe.parameters else []
        usual = {each.name: each.options[0].value for each in self._problem.choices if each.name in recipe.techniques}
        changed = [setting(name, tried[name]) for name, value in usual.items() if tried.get(name, value) != value]
        return ", ".join(parts) + (f", with {' and '.join(changed)}" if changed else "")
