"""A day's search in simulated time. Planner, ladder, policy, controller and placing are the real ones."""

import heapq
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from autotune.api.tune import MOST_SEARCH_SHARE
from autotune.cluster.pool import Pool
from autotune.cluster.site import Seat, Site
from autotune.cluster.trials import ControllerSearcher
from autotune.core.budget import Budget
from autotune.core.cards import read_hardware
from autotune.core.devices import Devices
from autotune.core.journal import Journal
from autotune.core.ledger import Ledger
from autotune.cost.flops import Workload
from autotune.cost.step import predict_step
from autotune.recipe.job import Job, Outcome
from autotune.recipe.model import Data
from autotune.search.controller import Controller
from autotune.search.ladder import Ladder
from autotune.search.planner import Planner
from autotune.search.problem import Scale, Settings
from autotune.search.study import open_study
from autotune.space.dimensions import Dimensions
from autotune.space.formula import Formula
from autotune.space.space import Space
from autotune.tasks.base import ENDLESS, Request
from autotune.tasks.outlines import sketch

DAY = 86400.0
SETUP_SECONDS = 10.0
TIMING_ERROR, LOSS_NOISE = 0.1, 0.002
_GPUS_IN_A_NODE = 8


class Clock:
    now = 0.0

    def monotonic(self) -> float:
        return self.now


class _Nodes(Site):
    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self._seats = {slot: Seat(f"node-{slot // _GPUS_IN_A_NODE}", devices, 0, 1, {}) for slot in range(self.size)}

    def seats(self) -> dict[int, Seat]:
        return self._seats


class _Gang(list[int]):
    """Only its slots."""

    def begin(self, *_: object) -> None:
        pass


class _Devices(Pool):
    """Always warm."""

    def tend(self) -> list[int]:
        return list(range(self.slots))

    def gang(self, slots: Sequence[int]) -> Any:
        return _Gang(slots)


class _Training:
    """Chinchilla's law, with best values and effects drawn from the search's own priors."""

    def __init__(self, planner: Planner, ladder: Ladder, seed: int) -> None:
        self._planner, self._ladder = planner, ladder
        random = self._random = np.random.default_rng(seed)
        self._best = {dial.name: random.normal(0, dial.spread) for dial in ladder.dials}
        self._effects = {
            (choice.name, option.value): random.normal(option.effect, option.spread)
            for choice in ladder.choices
            for option in choice.options[1:]
        }

    def loss(self, scale: Scale, settings: Settings) -> float:
        rise = sum(self._effects.get(item, 0.0) for item in settings.items())
        for dial in self._ladder.dials:
            offset = dial.offset(dial.rule(scale, settings), float(settings[dial.name]))
            rise += dial.curvature * (offset - self._best[dial.name]) ** 2
        return (1.69 + 406.4 / scale.params**0.34 + 410.7 / scale.tokens**0.28) * math.exp(rise)

    def run(self, job: Job, settings: Settings, seconds: float) -> Outcome:
        """Like the trainer, it takes fewer steps if it would not end in `seconds`."""
        recipe, planner, random = job.recipe, self._planner, self._random
        workload = Workload.of(recipe, planner.subject)
        step = predict_step(workload, planner.devices.hardware).seconds * random.lognormal(0, TIMING_ERROR)
        scored = sum(planner.subject.scored_tokens(each, recipe.seq_len) for each in job.scorings.values())
        around = SETUP_SECONDS + step * workload.footprint.scoring_share * scored / recipe.batch_tokens
        steps = max(1, min(recipe.steps, int((seconds - around) / step)))
        loss = self.loss(Scale(recipe.model.params, steps * recipe.batch_tokens), settings)
        scores = dict.fromkeys(job.scorings, loss * random.lognormal(0, LOSS_NOISE))
        flops = workload.run_flops(steps)
        return Outcome("finished", None, steps, flops, around + steps * step, SETUP_SECONDS, step, scores=scores)


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    slots: list[int]


@dataclass(frozen=True)
class Simulated:
    spans: list[Span]
    devices: int
    seconds: float
    thinking: float
    share_of_peak: float
    """The trials' FLOPs, over what the devices could do in the search's time."""

    @property
    def busy(self) -> float:
        held = sum((each.end - each.start - SETUP_SECONDS) * len(each.slots) for each in self.spans)
        return held / (self.devices * self.seconds)


def _planner(gpus: int, seed: int) -> Planner:
    devices = Devices.like(read_hardware(f"{gpus}xH100"))
    outline = sketch("lm", Request((), {}, None, None, None, devices), ENDLESS, "bpe-32768")
    dimensions = Dimensions(Space(), outline.traits, outline.rules, outline.seq_len)
    data, formula = Data(tokenizer=outline.tokenizer), Formula(rules=outline.rules)
    planner = Planner(outline, data, devices, dimensions, formula, True, seed)
    planner.use_predicted_system(DAY)
    planner.setup_seconds = SETUP_SECONDS
    return planner


def simulate(gpus: int, seed: int) -> Simulated:
    """The processor time of every decision passes on the simulated clock."""
    planner, clock, allowance = _planner(gpus, seed), Clock(), MOST_SEARCH_SHARE * DAY
    ladder = Ladder(planner, allowance, lambda spent: DAY - spent)
    training, policy = _Training(planner, ladder, seed), open_study(ladder, None, seed)
    with tempfile.TemporaryDirectory() as folder, mock.patch("autotune.search.controller.time", clock):
        ledger = Ledger(Budget(DAY, "seconds"), 0.0, Journal(Path(folder, "journal")), clock.monotonic)
        controller = Controller(policy, ladder, planner, ledger, allowance)
        pool = _Devices(_Nodes(planner.devices), Path(folder), Path(folder), None, math.inf)
        searcher = ControllerSearcher(controller, pool)
        spans, running, names, thinking = list[Span](), list[tuple[float, str, Outcome]](), map(str, count()), 0.0
        while True:
            began = time.process_time()
            if running and running[0][0] <= clock.now:
                _, name, outcome = heapq.heappop(running)
                searcher.on_trial_complete(name, {"outcome": outcome})
            config = searcher.suggest(name := next(names))
            thinking += (thought := time.process_time() - began)
            clock.now += thought
            if isinstance(config, dict):
                order = config.pop("order")
                outcome = training.run(order.job, config, order.deadline.finish_by - clock.now)
                spans.append(Span(clock.now, clock.now + outcome.seconds, order.gang))
                heapq.heappush(running, (spans[-1].end, name, outcome))
            elif running:
                clock.now = max(clock.now, running[0][0])
            elif config == searcher.FINISHED:
                break
    peak = gpus * clock.now * 1e12 * planner.devices.hardware.tflops["bf16"]
    return Simulated(spans, gpus, clock.now, thinking, ledger.flops / peak)
