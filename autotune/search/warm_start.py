"""What an earlier run measured, and how much of it holds for this search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median_low, mode

from autotune.journal.events import JobSettled
from autotune.journal.records import PriorRun, PriorTrial, ScaleRecord
from autotune.journal.state import RunState
from autotune.planning.recipe_builder import RecipeBuilder
from autotune.planning.sizing import final_size, useful_sizes
from autotune.search.problem import Fidelity, Observation, Problem, Settings, TransferNoise, Value
from autotune.space.dimensions import own_parameters
from autotune.tasks.defaults import NUMERIC_PARAMS
from autotune.tasks.sizes import AnySize, nearest_size
from autotune.techniques.catalogue import CATALOGUE, SETTING_NAMES
from autotune.techniques.stack import Stack

# Every search scores a validation subset of its own.
_SAME, _OTHER_DEVICES, _OTHER_DATA = TransferNoise(0.03, 0.0), TransferNoise(0.03, 0.15), TransferNoise(1.0, 1.0)


def prior_run(name: str, state: RunState) -> PriorRun | None:
    """Returns None if the run measured nothing."""
    ran = [
        (job.recipe, job.settled.observation.scale, job.settled)
        for job in state.small_trials.values()
        if job.settled and job.settled.observation and job.status in ("finished", "diverged")
    ]
    if state.final and state.committed and not state.committed.start:
        recipe = state.committed.recipe
        scale = ScaleRecord(params=recipe.size.params, tokens=state.final.steps * recipe.batch_tokens)
        ran.append((recipe, scale, state.final))
    committed = state.committed.recipe if state.committed else None
    if not ran and not (committed and state.finished_trials):
        return None
    trials = [
        PriorTrial(scale=scale, settings=recipe.settings, scores=_scores(settled), status=settled.status)
        for recipe, scale, settled in ran
    ]
    first, chosen = committed or ran[0][0], None
    if committed:
        # A run that the search shortened still has the size and the batch of the longest.
        tokens = max([committed.tokens or 1, *(job.tokens for job in state.fork_jobs if job.is_whole_run)])
        scale = ScaleRecord(params=committed.size.params, tokens=tokens)
        chosen = PriorTrial(scale=scale, settings=committed.settings, scores={}, status="finished")
    basis = first.data.fingerprint, first.data.tokenizer, first.size.name
    devices = state.processes[-1].devices
    return PriorRun(run=name, task=first.task, devices=devices, basis=basis, trials=trials, chosen=chosen)


def inherited(builder: RecipeBuilder, runs: Sequence[PriorRun], allowance: float) -> tuple[AnySize, Settings] | None:
    """Returns the final run that departs from the formula as the earlier runs' recipes did.

    It takes their commonest choices, and the mean factor on each rule. Runs on the same data count, if there are any.
    """
    alike = [each for each in runs if each.chosen and each.basis[0] == builder.data.fingerprint]
    if not (recipes := [each.chosen for each in reversed(alike or runs) if each.chosen]):
        return None
    space, settings = builder.space, dict[str, Value]()
    for name, options in space.choices().items():
        if len(options) > 1 and (
            taken := [each.settings[name] for each in recipes if each.settings.get(name) in options]
        ):
            settings[name] = mode(taken)
    for name in space.free_numbers():
        if values := [float(each.settings[name]) for each in recipes if name in each.settings]:
            settings[name] = median_low(values)
    size = final_size(builder, allowance)
    if not (tokens := builder.tokens_for(size, settings, builder.system, allowance)):
        return None
    # Size and tokens trade against each other, so the formula's size moves by the root of the factor on its rule.
    factor = geometric_mean(each.scale.params / builder.formula.params(each.scale.tokens) for each in recipes)
    size = nearest_size(useful_sizes(builder), math.sqrt(factor * builder.formula.params(tokens) * size.params))
    tokens = builder.tokens_for(size, settings, builder.system, allowance) or tokens
    for name in (each for each in NUMERIC_PARAMS if each in space.ruled):
        factors = [known for each in recipes if (known := _factor_on_rule(builder, name, each))]
        by_rule = builder.formula.value(
            name, size.params, tokens, builder.resolver.complete(size.params, tokens, settings)
        )
        settings[name] = by_rule * geometric_mean(factors or [1.0])
    return size, settings


def _factor_on_rule(builder: RecipeBuilder, name: str, chosen: PriorTrial) -> float | None:
    if chosen.settings.get("optimizer") not in CATALOGUE:  # a user's own, which this space lacks
        return None
    by_rule = builder.formula.value(name, chosen.scale.params, chosen.scale.tokens, chosen.settings)
    return float(chosen.settings[name]) / by_rule if by_rule else None


@dataclass(frozen=True)
class PriorTrials:
    source: PriorRun
    number: int = 0
    """Which of the earlier runs it is."""

    def transfer_noise(self, builder: RecipeBuilder) -> tuple[TransferNoise, str]:
        """Returns how much to distrust the earlier trials, and in words what has changed since."""
        data, is_same_devices = builder.data, self.source.devices == builder.devices.describe()
        ours = {"data": data.fingerprint, "tokenizer": data.tokenizer, "model": builder.sizes[0].name}
        if changed := [name for name, theirs in zip(ours, self.source.basis, strict=True) if ours[name] != theirs]:
            return _OTHER_DATA, f"another {' and '.join(changed)}".replace("another data", "other data")
        if is_same_devices:
            return _SAME, ""
        # A user's own loop is given time, not tokens, so on other devices its trials are other runs.
        return _OTHER_DEVICES if "trainer" in builder.task.traits else _OTHER_DATA, "other devices"

    @property
    def techniques(self) -> set[str]:
        return {name for trial in self.source.trials for name in Stack.of(trial.settings).exploratory}

    def observations(self, builder: RecipeBuilder, problem: Problem) -> Iterator[Observation]:
        """Yields the earlier trials that the new space could have run."""
        loss, noise = builder.task.metric.loss, self.transfer_noise(builder)[0]._replace(source=self.number)
        scores = [trial.scores for trial in self.source.trials]
        both = [
            (loss(each["validation"]), loss(each["subset"])) for each in scores if {"validation", "subset"} <= {*each}
        ]
        to_subset = min(both)[1] / min(both)[0] if both else 1.0
        for trial, score in zip(self.source.trials, scores, strict=True):
            scale = Fidelity(trial.scale.params, trial.scale.tokens)
            if (settings := _within(builder, problem, scale, trial.settings)) is None:
                continue
            if trial.status == "diverged":
                yield Observation(scale, settings, "diverged", None, 0.0, noise)
            elif "subset" in score:
                yield Observation(scale, settings, "finished", loss(score["subset"]), 0.0, noise)
            elif "validation" in score:
                yield Observation(scale, settings, "finished", loss(score["validation"]) * to_subset, 0.0, noise)


def _scores(settled: JobSettled) -> dict[str, float]:
    return {name: each for name, each in settled.scores.items() if name != "test"}


def _within(builder: RecipeBuilder, problem: Problem, scale: Fidelity, theirs: Settings) -> Settings | None:
    """Returns a trial's searched settings, or None if any of its other settings differs from this run's."""
    if any(each and name not in (*SETTING_NAMES, *NUMERIC_PARAMS) and "." not in name for name, each in theirs.items()):
        return None  # a user's own technique, which this space lacks
    searched = {numeric.name: theirs[numeric.name] for numeric in problem.dials if numeric.name in theirs}
    for choice in problem.choices:
        values = [option.value for option in choice.options]
        searched[choice.name] = theirs.get(choice.name, False if isinstance(values[0], bool) else values[0])
        if choice.name == "precision" and searched[choice.name] != "fp8":
            searched[choice.name] = values[0]  # the others all give the same loss
        if searched[choice.name] not in values:
            return None
    ours = builder.space.active(builder.resolver.complete(scale.params, scale.tokens, searched), None)
    return searched if _for_loss(ours) == _for_loss(theirs) else None


def _for_loss(settings: Settings) -> Sequence[object]:
    techniques = [each for each in Stack.of(settings).techniques if not each.chosen_by_speed]
    return techniques, [settings[name] for name in NUMERIC_PARAMS], own_parameters(settings)
