"""Turns a size, a number of tokens and some settings into a recipe that can run here, and prices it."""

import math
from dataclasses import replace
from functools import lru_cache

from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.layout import Layout
from autotune.core.units import format_count
from autotune.cost.flops import Workload
from autotune.cost.memory import tokens_that_fit
from autotune.cost.speed import SCORING_SHARE, SpeedModel
from autotune.data.tokens import TokenStore
from autotune.nn.architecture import Architecture
from autotune.recipe.model import Data, Recipe
from autotune.search.problem import Settings, Value
from autotune.search.system import System, first_system, whole_lengths
from autotune.space.formula import DIALS, LEAST_UNIQUE_TOKENS_PER_PARAM, MOST_EPOCHS, Formula
from autotune.space.space import Space
from autotune.tasks.shapes import Shape, nearest_shape, shapes
from autotune.techniques.catalogue import SETTING_NAMES
from autotune.techniques.stack import Stack

# Smaller batches cost no more FLOPs, but are nearly all overhead in time.
_LEAST_SEARCHED_BATCH = 256


@lru_cache(maxsize=4096)
def _build(chosen: tuple[tuple[str, Value], ...], shape: Shape, seq_len: int) -> tuple[Architecture, Stack]:
    stack = Stack.of(dict(chosen))
    return stack.shape(Architecture(**shape.model_dump(), seq_len=seq_len)), stack


class Planner:
    def __init__(
        self,
        store: TokenStore,
        data: Data,
        devices: Devices,
        space: Space,
        formula: Formula,
        timed: bool,
        seed: int,
    ) -> None:
        self.store, self.data, self.devices, self.space = store, data, devices, space
        self.formula, self.timed, self.seed = formula, timed, seed
        self.speed = SpeedModel(devices.kind)
        self.system = first_system(devices, space)
        if (space.count("seq_len") or 0) >= store.train_tokens:
            raise InputError(f"seq_len is longer than the {store.train_tokens} tokens of training data. Lower it.")
        self.most_tokens = MOST_EPOCHS * store.train_tokens
        self.shapes = shapes(store.vocab_size)
        self.held_out_tokens = sum(map(len, store.held_out.values()))
        self._memory = devices.memory_per_worker
        self._fixed = space.starting_point()

    def complete(self, params: float, tokens: float, settings: Settings, until: str = DIALS[-1]) -> dict[str, Value]:
        """Fill in what is not given, as far as one dial: pinned values, else the formula's."""
        full = self._fixed | dict(settings)
        for name in DIALS[: DIALS.index(until) + 1]:
            if name not in full:
                full[name] = self.formula.value(name, params, tokens, full)
        return full

    def workload(self, shape: Shape, settings: Settings, system: System) -> Workload | None:
        """The nearest to these complete settings that can run, or None if nothing near them can."""
        seq_len = self._seq_len(settings, system.ranks)
        chosen = {name: settings[name] for name in SETTING_NAMES if name in settings} | dict(system.techniques)
        architecture, stack = _build(tuple(chosen.items()), shape, seq_len)
        batch = self.space.count("batch_tokens") or max(_LEAST_SEARCHED_BATCH, float(settings["batch_tokens"]))
        rows = max(1, round(batch / seq_len / system.ranks))
        micro = self.space.count("layout.micro_batch")
        for zero in [system.zero] if "layout.zero" in self.space.pins else range(system.zero, 4):
            fitting = tokens_that_fit(architecture, system.ranks, zero, self._memory) // seq_len
            if fitting < (micro or 1):
                continue
            most = micro or max(1, int(min(fitting, system.micro_tokens // seq_len)))
            if micro:
                accumulation = max(1, round(rows / micro))
            elif "batch_tokens" in self.space.pins:
                accumulation = next(n for n in range(math.ceil(rows / most), rows + 1) if rows % n == 0)
            else:
                accumulation = math.ceil(rows / most)
            layout = Layout(
                device=self.devices.kind,
                dp=system.ranks,
                threads=system.threads,
                zero=zero,
                micro_batch=micro or round(rows / accumulation),
                grad_accum=accumulation,
            )
            workload = Workload(architecture, stack, layout)
            exact = self.space.count("batch_tokens") in (None, workload.batch_tokens)
            return workload if exact and not stack.conflict(layout) else None
        return None

    def _seq_len(self, settings: Settings, ranks: int) -> int:
        if pinned := self.space.count("seq_len"):
            return pinned
        wanted = min(float(settings["seq_len"]), self.store.train_tokens / 8, float(settings["batch_tokens"]) / ranks)
        if batch := self.space.count("batch_tokens"):
            lengths = whole_lengths(batch, ranks * (self.space.count("layout.micro_batch") or 1))
            return min(lengths, key=lambda length: abs(math.log(length / wanted)), default=batch)
        return 1 << max(3, round(math.log2(wanted)))

    def step_cost(self, workload: Workload) -> float:
        return self.speed.step_seconds(workload) if self.timed else workload.step_flops

    def scoring_cost(self, workload: Workload, tokens: float) -> float:
        if self.timed:
            return self.speed.step_seconds(workload) * SCORING_SHARE * tokens / workload.batch_tokens
        return workload.architecture.forward_flops * tokens

    def tokens_for(self, shape: Shape, settings: Settings, system: System, allowance: float, scored: int = 0) -> float:
        """The tokens an allowance trains on, after scoring some. Zero if it cannot run."""
        tokens = 10.0 * shape.params
        # Dials that are not given depend on the answer, and the answer on them.
        for _ in range(1 if "batch_tokens" in settings and "seq_len" in settings else 3):
            workload = self.workload(shape, self.complete(shape.params, max(tokens, 1e3), settings), system)
            if workload is None:
                return 0.0
            steps = (allowance - self.scoring_cost(workload, scored)) / self.step_cost(workload)
            tokens = min(max(0.0, steps) * workload.batch_tokens, self.most_tokens)
        return tokens

    def useful_shapes(self) -> list[Shape]:
        """The sizes that the data can feed, or the pinned one."""
        if params := self.space.count("params"):
            return [nearest_shape(self.shapes, params)]
        most = self.store.train_tokens / LEAST_UNIQUE_TOKENS_PER_PARAM
        return [shape for shape in self.shapes if shape.params <= most] or self.shapes[:1]

    def formula_shape(self, options: list[Shape], system: System, allowance: float, scored: int = 0) -> Shape | None:
        """The size that is nearest the formula's for the tokens it could train on."""
        best, least = None, math.inf
        for shape in options:
            tokens = self.tokens_for(shape, {}, system, allowance, scored)
            if tokens > 0:
                distance = math.log(self.formula.params(tokens) / shape.params)
                # A run that the data cuts short leaves budget unused, so a larger model is better.
                if abs(distance) < least or tokens >= self.most_tokens:
                    best, least = shape, abs(distance)
        return best

    def final_shape(self, allowance: float) -> Shape:
        options = self.useful_shapes()
        if shape := self.formula_shape(options, self.system, allowance, self.held_out_tokens):
            return shape
        if self.tokens_for(options[0], {}, self.system, math.inf):
            raise InputError(
                f"The budget is too small to train and score a model of {format_count(options[0].params)} "
                "parameters on this data. Raise --budget, or pin smaller settings."
            )
        raise InputError(
            f"A model of {format_count(options[0].params)} parameters with these settings does not fit in the "
            f"memory of {self.devices.describe()}. Pin a smaller params, seq_len or layout.micro_batch."
        )

    def useful_cost(self) -> float:
        """What the largest run that the data can feed costs."""
        shape = self.useful_shapes()[-1]
        workload = self.workload(shape, self.complete(shape.params, self.most_tokens, {}), self.system)
        if workload is None:
            return math.inf
        steps = self.most_tokens / workload.batch_tokens
        return steps * self.step_cost(workload) + self.scoring_cost(workload, self.held_out_tokens)

    def recipe(self, shape: Shape, tokens: float, settings: Settings, system: System) -> Recipe | None:
        """Its budget is the FLOPs of its steps, until the caller gives it another."""
        full = self.complete(shape.params, tokens, settings)
        workload = self.workload(shape, full, system)
        if workload is None:
            return None
        steps = max(1, round(tokens / workload.batch_tokens))
        return Recipe(
            budget=f"{steps * workload.step_flops}flops",
            data=self.data,
            model=shape,
            seq_len=workload.architecture.seq_len,
            batch_tokens=workload.batch_tokens,
            lr=self._tidy("lr", full),
            weight_decay=self._tidy("weight_decay", full),
            steps=steps,
            tokens=steps * workload.batch_tokens,
            seed=self.seed,
            techniques=workload.stack.settings(),
            layout=workload.layout,
        )

    def _tidy(self, name: str, settings: Settings) -> float:
        return float(settings[name] if name in self.space.pins else f"{settings[name]:.3g}")

    def on_ranks(self, ranks: int) -> System:
        """The system for a trial that shares the machine with others."""
        zero = self.space.count("layout.zero") or 0
        return replace(self.system, ranks=ranks, threads=self.devices.threads_per_worker, zero=zero)
