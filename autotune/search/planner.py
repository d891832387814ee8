"""Turns a size, a number of tokens and some settings into a recipe that can run here, and prices it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.units import format_count
from autotune.cost.flops import Workload, scored_tokens
from autotune.cost.speed import SpeedModel
from autotune.nn.footprint import Footprint
from autotune.recipe.job import FINAL_SCORINGS, scorings_before
from autotune.recipe.model import LIMITS, Data, Recipe
from autotune.search.layouts import lay_out
from autotune.search.problem import Settings, Value
from autotune.search.system import System, first_system, system_on, whole_lengths
from autotune.space.dimensions import Dimensions, own_parameters
from autotune.space.formula import Formula
from autotune.space.space import Test
from autotune.tasks.base import Blueprint, Subject
from autotune.tasks.rules import DIALS
from autotune.tasks.sizes import AnySize, nearest_size
from autotune.techniques.catalogue import SETTING_NAMES
from autotune.techniques.stack import Stack

_REPAIRS = (2, 1 / 2, 4, 1 / 4, 16, 1 / 16, 256, 1 / 256)
_CLEARLY_FASTER = 0.9
_UNMEASURED_LENIENCE = 2.0


class Settled(NamedTuple):
    settings: dict[str, Value]
    """Every active setting, as it will really be."""
    workload: Workload


class _Attempt(NamedTuple):
    settings: dict[str, Value]
    workload: Workload | None
    broken: dict[Test, set[str]]


class Planner:
    def __init__(
        self,
        subject: Subject,
        data: Data,
        devices: Devices,
        space: Dimensions,
        formula: Formula,
        timed: bool,
        seed: int,
    ) -> None:
        self.subject, self.data, self.devices, self.space = subject, data, devices, space
        self.formula, self.timed, self.seed = formula, timed, seed
        self.speed = SpeedModel(devices.kind)
        self.setup_seconds = 0.0
        """What it takes to build the full-size model and its engine."""
        self.system = first_system(devices, space)
        if (space.count("seq_len") or 0) > min(subject.train_tokens - 1, subject.longest_seq_len):
            most = min(subject.train_tokens - 1, subject.longest_seq_len)
            raise InputError(f"seq_len is longer than the model or the training data allows. Lower it to {most}.")
        self.epochs = float(space.pins.get("epochs", subject.rules.most_epochs))
        self.most_tokens = max(1, round(self.epochs * subject.train_tokens))
        self.sizes = list(subject.sizes)
        self.held_out_tokens = scored_tokens(subject, subject.seq_len or 1, FINAL_SCORINGS, scorings_before(subject))
        self._memory = devices.memory_per_worker
        self._most_weights = ("from_scratch" in subject.traits and space.count("max_params")) or math.inf
        self.refusals: list[str] = []
        """What went wrong with the settings whose model could not be built."""
        self._has_built = False
        self._fixed = space.starting_point()
        self._built = lru_cache(maxsize=4096)(self._build)

    def _build(
        self, chosen: tuple[tuple[str, Value], ...], own: tuple[tuple[str, Value], ...], size: AnySize, seq_len: int
    ) -> tuple[Footprint | None, Stack]:
        stack = Stack.of(dict(chosen))
        if stack.unavailable(self.devices):
            return None, stack
        try:
            footprint = self.subject.footprint(Blueprint(size, seq_len, stack, own))
        except InputError as error:
            if not self._has_built:
                raise
            self.refusals.append(str(error))
            return None, stack
        self._has_built = True
        return footprint, stack

    def complete(self, params: float, tokens: float, settings: Settings, until: str = DIALS[-1]) -> dict[str, Value]:
        """Fill in what is not given, as far as one dial: pinned values, else the formula's."""
        full = self._fixed | dict(settings)
        for name in DIALS[: DIALS.index(until) + 1]:
            if name not in full:
                value, allowed = self.formula.value(name, params, tokens, full), self.space.ranges.get(name)
                if allowed:
                    value = min(allowed.high, max(allowed.low, value if allowed.default is None else allowed.default))
                full[name] = value
        return full

    def settle(self, size: AnySize, tokens: float, settings: Settings, system: System) -> Settled | None:
        """The nearest to these settings that the space allows and that can run, or None if nothing near them is."""

        def attempt(changes: Settings) -> _Attempt:
            return self._attempt(size, self.complete(size.params, max(tokens, 1.0), {**settings, **changes}), system)

        mends: dict[str, Value] = {}
        found = attempt(mends)
        while found.broken:
            first, involved = next(iter(found.broken.items()))
            for name, value in self._repairs(found.settings, settings, involved):
                mended = attempt(mends | {name: value})
                if (mended.workload or mended.broken) and first not in mended.broken and name not in mends:
                    found, mends[name] = mended, value
                    break
            else:
                return None
        return Settled(found.settings, found.workload) if found.workload else None

    def _repairs(self, real: Settings, asked: Settings, involved: set[str]) -> Iterator[tuple[str, Value]]:
        """Changes that may satisfy a constraint, the smallest first. A choice that was asked for stands."""
        space, names = self.space, sorted(involved - self.space.pins.keys())
        dials = [name for name in names if name in real and (name in DIALS or name in space.ranges)]
        yield from ((name, float(real[name]) * factor) for factor in _REPAIRS for name in dials)
        for name in names:
            if name in space.ranges:
                yield from ((name, end) for end in (space.ranges[name].low, space.ranges[name].high))
            elif name not in asked:
                yield from ((name, option) for option in space.choices().get(name, ())[1:])

    def _attempt(self, size: AnySize, full: Settings, system: System) -> _Attempt:
        space, real = self.space, dict(full)
        for name, allowed in space.ranges.items():
            if name in real:
                real[name] = allowed.nearest(float(real[name]))
        for name in {"lr", "weight_decay"} - space.pins.keys() - space.ranges.keys():
            real[name] = float(f"{real[name]:.3g}")
        seq_len = real["seq_len"] = self._seq_len(real, system.ranks)
        real = space.active(real, size)
        # A constraint may be there to keep the model from being built wrongly. The batch is not known till after.
        if broken := {test: read for test, read in space.broken(real, size).items() if "batch_tokens" not in read}:
            return _Attempt(real, None, broken)
        chosen = {name: real[name] for name in SETTING_NAMES if name in real} | dict(system.techniques)
        footprint, stack = self._built(tuple(chosen.items()), tuple(own_parameters(real).items()), size, seq_len)
        if footprint is None or footprint.weights > self._most_weights:
            return _Attempt(real, None, {})
        batch = float(real["batch_tokens"])
        if "batch_tokens" not in space.pins and "batch_tokens" not in space.ranges:
            batch = max(self.subject.rules.least_batch, batch)
        layout = lay_out(footprint, batch, system, space, self.devices, self._memory)
        if layout is None or stack.conflict(layout):
            return _Attempt(real, None, {})
        workload = Workload(footprint, stack, layout)
        real["batch_tokens"] = workload.batch_tokens
        return _Attempt(real, workload, space.broken(real, size))

    def workload(self, size: AnySize, tokens: float, settings: Settings, system: System) -> Workload | None:
        settled = self.settle(size, tokens, settings, system)
        return settled.workload if settled else None

    def _seq_len(self, settings: Settings, ranks: int) -> int:
        if pinned := self.space.count("seq_len"):
            return pinned
        subject, allowed = self.subject, self.space.ranges.get("seq_len")
        wanted = min(float(settings["seq_len"]), subject.train_tokens / 8, float(settings["batch_tokens"]) / ranks)
        if batch := self.space.count("batch_tokens"):
            lengths = whole_lengths(batch, ranks * (self.space.count("layout.micro_batch") or 1))
            lengths = [each for each in lengths if each <= subject.longest_seq_len]
            lengths = [each for each in lengths if not allowed or allowed.nearest(each) == each]
            return min(lengths, key=lambda length: abs(math.log(length / wanted)), default=batch)
        length = 1 << max(3, round(math.log2(wanted)))
        return min(subject.longest_seq_len, int(allowed.nearest(length)) if allowed else length)

    def step_cost(self, workload: Workload) -> float:
        return self.speed.step_seconds(workload) if self.timed else workload.step_flops

    def scoring_cost(self, workload: Workload, tokens: float) -> float:
        if self.timed:
            return self.speed.step_seconds(workload) * workload.footprint.scoring_share * tokens / workload.batch_tokens
        return workload.footprint.forward_flops * tokens

    def tokens_for(self, size: AnySize, settings: Settings, system: System, allowance: float, scored: int = 0) -> float:
        """The tokens an allowance trains on, after scoring some. Zero if it cannot run."""
        tokens = min(10.0 * size.params, self.most_tokens)
        # Dials that are not given depend on the answer, and the answer on them.
        known = {*settings, *self.space.pins}
        for _ in range(1 if known >= {"batch_tokens", "seq_len"} else 3):
            workload = self.workload(size, max(tokens, 1e3), settings, system)
            if workload is None:
                return 0.0
            steps = (allowance - self.scoring_cost(workload, scored)) / self.step_cost(workload)
            tokens = min(max(0.0, steps) * workload.batch_tokens, self.most_tokens)
        return tokens

    def useful_sizes(self) -> list[AnySize]:
        """The sizes that the space allows and the data can feed."""
        sizes, cap = self.sizes, self.space.count("max_params")
        if cap and not (sizes := [size for size in sizes if self.subject.total_weights(size) <= cap]):
            least = format_count(self.subject.total_weights(self.sizes[0]))
            raise InputError(f"The smallest model has {least} parameters, embeddings included. Raise --max-params.")
        if params := self.space.count("params"):
            return [nearest_size(sizes, params)]
        if allowed := self.space.ranges.get("params"):
            named = {nearest_size(sizes, each) for each in allowed.values}
            inside = [
                size for size in sizes if (size in named if named else allowed.low <= size.params <= allowed.high)
            ]
            sizes = inside or [nearest_size(sizes, allowed.start)]
        most = self.subject.rules.most_params(self.subject.train_tokens)
        return [size for size in sizes if size.params <= most] or sizes[:1]

    def formula_size(self, options: list[AnySize], system: System, allowance: float, scored: int = 0) -> AnySize | None:
        """The size that is nearest the formula's for the tokens it could train on."""
        best, least = None, math.inf
        for size in options:
            tokens = self.tokens_for(size, {}, system, allowance, scored)
            if tokens > 0:
                distance = math.log(self.formula.params(tokens) / size.params)
                # A run that the data cuts short leaves budget unused, so a larger model is better.
                if abs(distance) < least or tokens >= self.most_tokens:
                    best, least = size, abs(distance)
                elif distance < 0:
                    break
        return best

    def final_size(self, allowance: float) -> AnySize:
        options = self.useful_sizes()
        if size := self.formula_size(options, self.system, allowance, self.held_out_tokens):
            return size
        raise InputError(self._why_nothing_runs(options[0]))

    def check(self, budget: float) -> None:
        """Refuse what cannot run, before any worker starts. Time is judged leniently, as no speed is known yet."""
        self.final_size(_UNMEASURED_LENIENCE * budget if self.timed else budget)

    def _why_nothing_runs(self, size: AnySize) -> str:
        model = f"a model of {format_count(size.params)} parameters"
        if self.tokens_for(size, {}, self.system, math.inf):
            return (
                f"The budget is too small to train and score {model} on this data. "
                "Raise --budget, or pin smaller settings."
            )
        for broken in self._attempt(size, self.complete(size.params, 10.0 * size.params, {}), self.system).broken:
            return f"No settings near the formula's satisfy {getattr(broken, '__name__', broken)}. Pin some that do."
        if reason := Stack.of(self._fixed).unavailable(self.devices):
            return f"{reason}."
        if "batch_tokens" in self.space.ranges:
            return "No batch that the space allows divides into whole sequences for every rank, or fits. Widen it."
        return (
            f"With these settings, {model} does not fit in the memory of {self.devices.describe()}. "
            "Pin a smaller params, seq_len or layout.micro_batch."
        )

    def useful_cost(self) -> float:
        """What the largest run that the data can feed costs."""
        workload = self.workload(self.useful_sizes()[-1], self.most_tokens, {}, self.system)
        if workload is None:
            return math.inf
        steps = self.most_tokens / workload.batch_tokens
        return steps * self.step_cost(workload) + self.scoring_cost(workload, self.held_out_tokens)

    def start_on_likely_ranks(self, size: AnySize, tokens: float) -> None:
        """A short run cannot afford to time them all, and a large model's gradients are slow to share among cores."""

        def seconds(system: System) -> float:
            workload = self.workload(size, tokens, {}, system)
            return self.speed.step_seconds(workload) / workload.batch_tokens if workload else math.inf

        if not self.devices.gpus and "layout.dp" not in self.space.pins:
            alone = system_on(1, self.devices, self.system)
            if seconds(alone) < _CLEARLY_FASTER * seconds(self.system):
                self.system = alone

    def recipe(self, size: AnySize, tokens: float, settings: Settings, system: System) -> Recipe | None:
        """Its budget is the cost of its steps, until the caller gives it another."""
        settled = self.settle(size, tokens, settings, system)
        if settled is None:
            return None
        real, workload = settled
        steps = max(1, round(tokens / workload.batch_tokens))
        flops = steps * workload.step_flops
        return Recipe(
            task=self.subject.name,
            budget=f"{flops}flops" if flops else f"{steps * self.speed.step_seconds(workload):.3f}s",
            data=self.data,
            model=size,
            seq_len=workload.footprint.seq_len,
            batch_tokens=workload.batch_tokens,
            lr=float(real["lr"]),
            weight_decay=float(real["weight_decay"]),
            steps=steps,
            tokens=steps * workload.batch_tokens,
            seed=self.seed,
            techniques=workload.stack.settings(),
            parameters=own_parameters(real),
            limits={name: float(self.space.pins[name]) for name in LIMITS if name in self.space.pins},
            layout=workload.layout,
        )

    def on_ranks(self, ranks: int) -> System:
        """The system for a trial that shares the machine with others."""
        zero = self.space.count("layout.zero") or 0
        return replace(self.system, ranks=ranks, threads=self.devices.threads_per_worker, zero=zero)
