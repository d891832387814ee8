"""Times a few real steps of the full-size model to choose the fastest system that fits."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from autotune.core.errors import RunError
from autotune.core.messages import Messages
from autotune.cost.flops import Workload, job_flops
from autotune.cost.layouts import LayoutSpace, seconds_per_useful_token
from autotune.cost.memory import peak_memory
from autotune.journal.ledger import Ledger
from autotune.planning.compiling import blames_compiler, failure_note, uncompiled
from autotune.planning.recipe_builder import RecipeBuilder
from autotune.planning.relayout import CLEARLY_LESS_MEMORY, smaller_than
from autotune.planning.shortlist import shortlist
from autotune.planning.sizing import recipe_within
from autotune.planning.system import System, kernel_options, leaves_fp8_open
from autotune.recipe.job import Job, Outcome
from autotune.recipe.model import Recipe
from autotune.space.values import Settings
from autotune.tasks.sizes import AnySize
from autotune.techniques.system.precision import Fp8

RecipeOn = Callable[[System], Recipe | None]

_STEPS = 4
# The chosen recipe is timed for longer, since its speed goes into the forecast.
_MOST_CONFIRMING_STEPS = 40
# A few steps of some milliseconds would time the machine's jitter, so a probe lasts this long if it can afford to.
_SHORTEST_PROBE_SECONDS, _MOST_OF_ALLOWANCE = 0.5, 1 / 4
# Timings this short are noisy; a change has to win clearly.
_CLEAR_GAIN, _CLEARLY_SLOWER = 0.97, 1.1
_MOST_LAYOUTS, _CONSIDERED = 8, 40
_WORTH_TIMING = 1.15
"""How much slower than the best so far a layout may be predicted, and still turn out faster."""
_OF_A_TIMED_FAMILY = 1.08
"""Another micro-batch of a layout that has been timed is less likely to beat its prediction."""
_WAITS_TO_EXPLORE = 8
"""If the allowance is shorter than this many compilations, layouts are timed uncompiled."""
_STEPS_OF_A_RAMP = 16
"""Steps that compile are not timed, and each new shape may need one."""
# A probe's time limit: so many times its predicted length, and seconds for what has no size, such as a communicator.
_LIMIT_FACTOR, _LIMIT_SECONDS = 3.0, {"cpu": 2.0, "cuda": 30.0}
_UNMEASURED_FACTOR = 4.0
_SLOW_SETUP_WEIGHTS_PER_SECOND, _NVME_BUILD_SECONDS = 25e6, 600.0


class ProbeFailed(RunError):
    """The recipe crashed, hung or did not fit. Another may not."""


def time_limit(builder: RecipeBuilder, job: Job) -> float:
    """Returns the seconds after which a probe must wind up, under any kind of budget."""
    weights = builder.task.footprint(job.recipe.model_spec).weights
    predicted, _, _ = builder.job_seconds(job, max(builder.setup_seconds, weights / _SLOW_SETUP_WEIGHTS_PER_SECOND))
    limit = _LIMIT_FACTOR * predicted + _LIMIT_SECONDS[builder.devices.kind]
    limit *= 1.0 if builder.speed.is_measured else _UNMEASURED_FACTOR
    return limit + (_NVME_BUILD_SECONDS if job.recipe.layout.offload == "nvme" else 0.0)


class _Timed(NamedTuple):
    system: System
    recipe: Recipe
    step_seconds: float
    probed: Workload
    """What really ran, which may be the recipe uncompiled."""
    probed_seconds: float

    @property
    def token_seconds(self) -> float:
        return self.step_seconds / self.recipe.batch_tokens


class ThroughputProfiler:
    def __init__(
        self, builder: RecipeBuilder, ledger: Ledger, run: Callable[[Job], Outcome], messages: Messages | None = None
    ) -> None:
        self._builder, self._ledger, self._run = builder, ledger, run
        self._note = (messages or Messages()).note
        self._count, self._end, self._compiles_probes = 0, 0.0, False
        self._shortest = 0.0

    def choose_system(
        self, recipe_on: RecipeOn, allowance: float, explore: bool = True, confirm: bool = False, fp8: bool = False
    ) -> None:
        """Sets the builder's system. It finds one that fits, and then explores others while the allowance lasts.

        `confirm` times the final run's own recipe for longer. `fp8` also times that precision, for a search to try.
        """
        builder, self._end = self._builder, self._ledger.spent + allowance
        if "trainer" not in builder.task.traits:
            return
        self._shortest = min(_SHORTEST_PROBE_SECONDS, _MOST_OF_ALLOWANCE * allowance)
        # The first probe is uncompiled, which tells a fault of the recipe from one of the compiler.
        self._compiles_probes, confirm = False, confirm or not explore
        longer = allowance / (3 if explore else 2) if confirm else 0.0
        if (best := self._first_that_fits(recipe_on, allowance, longer)) is None:
            return
        if explore:
            best = self._best_kernels(recipe_on, best)
        self._observe(best, anchor=confirm)
        builder.use(best.system)
        if can_wait := allowance >= builder.meter.overhead(_WAITS_TO_EXPLORE * builder.compiler.wait):
            best = self._compiled(best, longer, confirm)
        if fp8:
            self._time_fp8(recipe_on, best)
        if explore:
            best, rivals = self._best_layout(recipe_on, best)
            builder.use(best.system, rivals)
        if confirm:
            best = best if can_wait else self._compiled(best, longer, confirm)
            builder.speed.anchor(best.probed, best.probed_seconds)

    def confirm(self, size: AnySize, settings: Settings, allowance: float, spend: float, has_run: bool) -> None:
        """Times the final run's own recipe for `spend`, unless it `has_run`.

        Raises ProbeFailed if it does not run, and leaves the builder as it was for another recipe.
        """
        builder, before = self._builder, (self._builder.system, self._builder.fitter.memory)
        system = builder.system_for(size, settings, allowance)
        tokens = builder.tokens_for(size, settings, system, allowance, builder.held_out_tokens)
        system = builder.compiler.applied(system, builder.seconds_of(size, tokens, system), is_final=True)
        if has_run and (builder.compiler.has_worked or not system.is_compiled):
            builder.compile(system.is_compiled)
            return
        builder.use(system)
        try:
            self.choose_system(partial(recipe_within, builder, size, settings, allowance), spend, explore=False)
        except ProbeFailed:
            system, builder.fitter.memory = before
            builder.use(system)
            raise

    def _observe(self, timed: _Timed, anchor: bool = False) -> None:
        self._builder.speed.observe(timed.probed, timed.probed_seconds, _STEPS, anchor)

    def _compiled(self, plain: _Timed, seconds_of_steps: float, confirm: bool) -> _Timed:
        """Times the recipe compiled. If that fails or is slower, the run goes on uncompiled, and says so."""
        builder, compiler, recipe = self._builder, self._builder.compiler, plain.recipe
        if "compile" not in recipe.stack:
            return plain
        steps = max(self._steps(recipe, seconds_of_steps), _STEPS_OF_A_RAMP if recipe.stack.varies else 0)
        if not self._affords(steps, recipe):
            return plain
        outcome = self._probe(recipe, steps)
        if outcome.status == "crashed" and not blames_compiler(outcome) and self._affords(steps, recipe):
            outcome = self._probe(recipe, steps)  # a passing fault must not slow the whole run
        if not outcome.ran_its_course:
            self._note(failure_note(outcome.error))
        elif not (seconds := outcome.step_seconds):
            return plain
        elif seconds < _CLEARLY_SLOWER * plain.probed_seconds or compiler.is_pinned:
            waited = outcome.stepping_seconds - outcome.steps * seconds
            # A shorter wait may only mean that these kernels were in the cache.
            compiler.wait = max(compiler.wait, waited / (1 + recipe.stack.varies))
            compiler.has_worked = self._compiles_probes = True
            self._observe(timed := _Timed(plain.system, recipe, seconds, self._workload(recipe), seconds), confirm)
            return timed
        else:
            ratio = seconds / plain.probed_seconds
            self._note(f"Compiled steps took {ratio:.2f} times as long, so the model is not compiled.")
        compiler.is_usable = compiler.is_pinned = False
        builder.compile(False)
        return plain._replace(system=builder.system, recipe=uncompiled(recipe), step_seconds=plain.probed_seconds)

    def _affords(self, steps: int, recipe: Recipe) -> bool:
        """Under a time budget, the rule for compiling has allowed for its probes."""
        flops = steps * self._workload(recipe).step_flops
        return self._builder.meter.is_time or self._ledger.spent + flops <= self._end

    def _time_fp8(self, recipe_on: RecipeOn, best: _Timed) -> None:
        """fp8 is timed only when compiled, since otherwise its scaling costs most of what it saves."""
        builder, system = self._builder, best.system.using("precision", "fp8")
        is_open = builder.meter.is_time and "decoder" in builder.task.traits and leaves_fp8_open(builder.space)
        if not (is_open and self._compiles_probes and builder.devices.capability >= Fp8.least_capability):
            return
        if lacking := Fp8().unavailable(builder.devices):
            self._note(f"These GPUs have fp8, which the search would try, but {lacking}")
        elif (recipe := recipe_on(system)) and (timed := self._timed(system, recipe, best)):
            self._observe(timed)
            builder.offers_fp8 = timed.token_seconds < _CLEAR_GAIN * best.token_seconds

    def _workload(self, recipe: Recipe) -> Workload:
        return Workload.of(recipe, self._builder.task)

    def _steps(self, recipe: Recipe, seconds: float) -> int:
        meter = self._builder.meter
        fitting = int(meter.overhead(max(seconds, self._shortest)) / meter.step_cost(self._workload(recipe)))
        return max(_STEPS, min(_MOST_CONFIRMING_STEPS, fitting))

    def _first_that_fits(self, recipe_on: RecipeOn, allowance: float, seconds_of_steps: float) -> _Timed | None:
        builder, error = self._builder, None
        while recipe := recipe_on(builder.system):
            # Speed does not size a FLOP budget's run, so a tiny one is not spent on measuring it.
            if not builder.meter.is_time and _STEPS * self._workload(recipe).step_flops > allowance:
                return None
            steps = self._steps(recipe, 0.0 if "compile" in recipe.stack else seconds_of_steps)
            outcome, timed = self._time(builder.system, recipe, steps)
            if outcome.status == "crashed":
                raise ProbeFailed(f"Training fails here:\n{outcome.error}")
            if outcome.status == "out_of_time":
                raise ProbeFailed(
                    f"The model's first steps did not end in time: {outcome.error}. "
                    "Raise --budget, or pin a smaller params."
                )
            if outcome.status != "out_of_memory":
                builder.setup_seconds = outcome.setup_seconds
                return timed
            error = str(outcome.error)
            if not self._make_room(recipe):
                break
        if error is None:
            return None  # there is no such recipe, which whoever asks for it next will explain
        raise ProbeFailed(f"The model does not fit in memory. Pin a smaller params or seq_len.\n{error}")

    def _make_room(self, failed: Recipe) -> bool:
        """Moves to a layout that needs less memory, and lowers the memory limit to match."""
        builder, fitter, workload = self._builder, self._builder.fitter, self._workload(failed)
        stacks = builder.compiler.allowed_stacks(workload.stack)
        layouts = LayoutSpace.around(workload, stacks, fitter.hardware, pins=fitter.pins)
        if smaller := smaller_than(workload, layouts, builder.speed.step_seconds):
            clearly_less = CLEARLY_LESS_MEMORY * peak_memory(workload).total
            fitter.memory = min(fitter.memory, max(smaller.memory.total * 1.001, clearly_less))
            builder.use(builder.system.like(smaller.layout, failed.seq_len))
        return smaller is not None

    def _time(self, system: System, recipe: Recipe, steps: int, **about: bool) -> tuple[Outcome, _Timed | None]:
        probed = recipe if self._compiles_probes else uncompiled(recipe)
        steps = max(steps, _STEPS_OF_A_RAMP if "compile" in probed.stack and probed.stack.varies else 0)
        if not (seconds := (outcome := self._probe(probed, steps, **about)).step_seconds):
            return outcome, None
        gain = 1.0 if probed is recipe else self._predicted(recipe) / self._predicted(probed)
        return outcome, _Timed(system, recipe, gain * seconds, self._workload(probed), seconds)

    def _timed(self, system: System, recipe: Recipe, best: _Timed) -> _Timed | None:
        """Returns None if the probe cannot be afforded or does not run."""
        builder, workload = self._builder, self._workload(recipe)
        cost = best.token_seconds * recipe.batch_tokens if builder.meter.is_time else workload.step_flops
        wait = builder.compiler.wait_for(workload.stack) if self._compiles_probes else 0.0
        if self._ledger.spent + _STEPS * cost + builder.meter.overhead(builder.setup_seconds + wait) > self._end:
            return None
        return self._time(system, recipe, self._steps(recipe, 0.0))[1]

    def _best_kernels(self, recipe_on: RecipeOn, best: _Timed) -> _Timed:
        # A GPU's kernels keep their predicted order, so a slower one cannot win. A CPU's hold surprises.
        margin = 1.0 if self._builder.devices.gpus else 10.0
        kernels = kernel_options(self._builder.devices, self._builder.space)
        for name, option in ((slot, each) for slot in kernels if slot != "compile" for each in kernels[slot][1:]):
            recipe = recipe_on(system := best.system.using(name, option))
            if recipe and self._predicted(recipe) <= margin * self._predicted(best.recipe):
                timed = self._timed(system, recipe, best)
                if timed and timed.token_seconds < _CLEAR_GAIN * best.token_seconds:
                    best = timed
        return best

    def _predicted(self, recipe: Recipe) -> float:
        return self._builder.speed.step_seconds(self._workload(recipe)) / recipe.batch_tokens

    def _best_layout(self, recipe_on: RecipeOn, first: _Timed) -> tuple[_Timed, list[tuple[System, float]]]:
        """Each timing corrects the cost model, which then says what is worth timing next.

        Returns the best, and the others with how much slower than predicted they ran, relative to the best.
        """
        builder, best, tried = self._builder, first, [first]
        listed = shortlist(builder, first.recipe.model, first.recipe.tokens or 1)[:_CONSIDERED]
        recipes = {recipe.layout: (system, recipe) for system in reversed(listed) if (recipe := recipe_on(system))}
        recipes.pop(first.recipe.layout, None)

        def cost_at(recipe: Recipe, step_seconds: float) -> float:
            batch = builder.resolver.best_batch(recipe.model.params, recipe.tokens or 1, {})
            return seconds_per_useful_token(self._workload(recipe), step_seconds, batch)

        def cost(timed: _Timed) -> float:
            return cost_at(timed.recipe, timed.step_seconds)

        def expected_cost(system: System, recipe: Recipe) -> float:
            known = any(each.system.family == system.family for each in tried)
            seconds = builder.speed.step_seconds(self._workload(recipe))
            return cost_at(recipe, seconds) * (_OF_A_TIMED_FAMILY if known else 1.0)

        if users := self._users_own(recipe_on, first):
            self._observe(users)
            recipes.pop(users.recipe.layout, None)
            tried.append(users)
            best = min(tried, key=cost)
        for _ in range(min(_MOST_LAYOUTS, len(recipes))):
            system, recipe = min(recipes.values(), key=lambda entry: expected_cost(*entry))
            if expected_cost(system, recipe) > _WORTH_TIMING * cost(best):
                break
            del recipes[recipe.layout]
            if timed := self._timed(system, recipe, best):
                self._observe(timed)
                tried.append(timed)
                best = timed if cost(timed) < _CLEAR_GAIN * cost(best) else best

        def slowdown(timed: _Timed) -> float:
            return timed.token_seconds / self._predicted(timed.recipe)

        return best, [(each.system, slowdown(each) / slowdown(best)) for each in tried if each is not best]

    def _users_own(self, recipe_on: RecipeOn, first: _Timed) -> _Timed | None:
        """The layout of the user's config is timed whatever is predicted for it."""
        if not (baseline := self._builder.baseline) or not baseline.system:
            return None
        system = first.system.changed(baseline.system, first.recipe.seq_len)
        if system.ranks % system.split.ranks or not (recipe := recipe_on(system)):
            return None
        return self._time(system, recipe, _STEPS, is_baseline=True)[1]

    def _probe(self, recipe: Recipe, steps: int, is_baseline: bool = False) -> Outcome:
        self._count += 1
        name = f"probe-{self._count}"
        speed = self._builder.speed
        # A pretrained model's rows are slow, and its final run times them anyway on the untouched model.
        is_unknown = not speed.has_timed_scoring and "pretrained" not in self._builder.task.traits
        job = Job(recipe.replace(steps=steps), times_scoring=self._builder.meter.is_time and is_unknown)
        predicted = speed.step_seconds(self._workload(recipe))
        flops = job_flops(job, self._builder.task)
        self._ledger.reserve(name, flops, job.recipe, predicted=predicted, is_baseline=is_baseline)
        outcome = self._run(job)
        if timing := outcome.scoring_time:
            speed.observe_scoring(self._workload(recipe), timing)
        self._ledger.settle(name, (outcome.flops or 0.0) + timing.flops if timing else outcome.flops, outcome)
        return outcome
