"""The live search problem: rungs of small real runs below one full-size run."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from autotune.cost.flops import Workload
from autotune.cost.speed import SCORING_SHARE
from autotune.recipe.job import Scoring
from autotune.search.planner import Planner
from autotune.search.problem import Choice, Dial, Option, Scale, Settings, Value
from autotune.search.system import System
from autotune.space.formula import DIALS
from autotune.tasks.shapes import Shape
from autotune.techniques.catalogue import CATALOGUE

# A trial on each rung costs about this share of the search's allowance.
_RUNGS = (1 / 64, 1 / 28, 1 / 12)
# The search ends with one larger run of its best recipe, which costs the lesser of these shares.
_REHEARSAL_OF_SEARCH, _REHEARSAL_OF_FINAL = 0.35, 0.08
_SIZES_AROUND_TRIAL = (-2, -1, 0, 1)
_SIZES_AROUND_FINAL = (0, -1, 1, -2, 2, -3, 3)
# Below these a run learns little more than token frequencies, and says nothing of a real one.
_FEWEST_STEPS = 16
_FEWEST_TOKENS = 12_000
# A trial takes more ranks rather than hold up more of the search than this.
_LONGEST_TRIAL = 1 / 5
# Scoring a token costs a third of training on it, so this keeps scoring under a tenth of a trial.
_SCORED_SHARE = 0.27
_WIDER_SAMPLE = 6
_SECONDS_BETWEEN_TRIALS = 0.2

# name: (spread, curvature)
_BOWLS = {
    "batch_tokens": (0.5, 0.012),
    "seq_len": (0.5, 0.012),
    "lr": (0.7, 0.022),
    "weight_decay": (0.7, 0.002),
}


class Ladder:
    def __init__(self, planner: Planner, search_allowance: float, final_allowance: Callable[[float], float]) -> None:
        """`final_allowance` says what the final run gets once the search has spent so much."""
        self._planner, self._final_allowance = planner, final_allowance
        self.unique_tokens = float(planner.store.train_tokens)
        self.choices = [_choice(name, values) for name, values in planner.space.choices().items() if len(values) > 1]
        self.dials = [self._dial(name) for name in DIALS if name not in planner.space.pins]
        self._by_params = {shape.params: shape for shape in planner.shapes}
        formula = planner.final_shape(final_allowance(0.0))
        self._final_shapes = _around(planner.useful_shapes(), formula, _SIZES_AROUND_FINAL)
        self._smaller = [shape for shape in planner.shapes if shape.params <= formula.params]
        self._systems: dict[Scale, System] = {}
        for share in _RUNGS:
            self._add_rung(share * search_allowance, share)
        self._rungs = self._open = list(self._systems)
        self.rehearsal_cost = min(_REHEARSAL_OF_SEARCH * search_allowance, _REHEARSAL_OF_FINAL * final_allowance(0.0))
        self.rehearsal_scale(self.rehearsal_cost)
        lengths = [workload.architecture.seq_len for scale in self._systems if (workload := self._workload(scale, {}))]
        self._longest_seq_len = max(lengths, default=0) * (1 if "seq_len" in planner.space.pins else 2)
        scored = int(_SCORED_SHARE * min((scale.tokens for scale in self._systems), default=0))
        self._subset = Scoring("validation", scored, self._longest_seq_len)

    def _dial(self, name: str) -> Dial:
        def rule(name: str, scale: Scale, settings: Settings) -> float:
            known = {key: value for key, value in settings.items() if key != name}
            return float(self._planner.complete(scale.params, scale.tokens, known, until=name)[name])

        per_choice = "optimizer" if name == "lr" and any(each.name == "optimizer" for each in self.choices) else None
        return Dial(name, partial(rule, name), *_BOWLS[name], can_diverge=name == "lr", per_choice=per_choice)

    def _add_rung(self, cost: float, share: float) -> None:
        planner, workers = self._planner, self._planner.devices.workers
        wanted = 2 ** math.ceil(math.log2(max(1.0, share * workers / _LONGEST_TRIAL)))
        pinned = planner.space.count("layout.dp")
        # With a pinned batch, not every number of ranks divides it; with a large model, not every one fits.
        for ranks in [pinned] if pinned else range(wanted, workers + 1):
            allowance = cost * (workers / ranks if planner.timed else 1)
            if self._add_scales(planner.on_ranks(ranks), allowance, _SIZES_AROUND_TRIAL):
                return

    def rehearsal_scale(self, cost: float) -> Scale | None:
        """One run on the final run's own devices, if it would be larger than any on the rungs."""
        training = cost / (1 + _SCORED_SHARE * SCORING_SHARE)
        added = self._add_scales(self._planner.system, training, (0,)) if cost > 0 else []
        largest = max((scale.params * scale.tokens for scale in self._rungs), default=0.0)
        return next((scale for scale in added if scale.params * scale.tokens > largest), None)

    def _add_scales(self, system: System, allowance: float, sizes: Sequence[int]) -> list[Scale]:
        planner, added = self._planner, []
        centre = planner.formula_shape(self._smaller, system, allowance)
        for shape in _around(self._smaller, centre, sizes) if centre else []:
            tokens = round(planner.tokens_for(shape, {}, system, allowance))
            workload = planner.workload(shape, planner.complete(shape.params, max(tokens, 1), {}), system)
            if workload and tokens >= max(_FEWEST_TOKENS, _FEWEST_STEPS * workload.batch_tokens):
                added.append(Scale(shape.params, tokens))
                self._systems.setdefault(added[-1], system)
        return added

    def scorings(self, scale: Scale) -> dict[str, Scoring]:
        """Every trial scores one subset. Those that can afford to also score more, to show how the two differ."""
        subset, whole = self._subset.most_tokens or 0, len(self._planner.store.held_out["validation"])
        spare = int(_SCORED_SHARE * scale.tokens) - subset
        if spare >= min(whole, _WIDER_SAMPLE * subset):
            return {"subset": self._subset, "validation": Scoring("validation", spare, self._longest_seq_len)}
        return {"subset": self._subset}

    def shape(self, scale: Scale) -> Shape:
        return self._by_params[round(scale.params)]

    def system(self, scale: Scale) -> System:
        return self._systems.get(scale, self._planner.system)

    def _workload(self, scale: Scale, settings: Settings) -> Workload | None:
        full = self._planner.complete(scale.params, scale.tokens, settings)
        return self._planner.workload(self.shape(scale), full, self.system(scale))

    def trial_scales(self) -> Sequence[Scale]:
        return self._open

    def limit(self, left: float) -> float:
        """The most that one trial may cost. A trial on few workers takes longer than its cost in time, so
        under a time budget this also closes the scales that could not end in what is left."""
        if not self._planner.timed:
            return left
        shares = {scale: self._systems[scale].ranks / self._planner.devices.workers for scale in self._rungs}
        self._open = [scale for scale, share in shares.items() if self.cost(scale, {}) <= share * left]
        return left * max((shares[scale] for scale in self._open), default=0.0)

    def final_scales(self, settings: Settings, spent: float) -> Sequence[Scale]:
        planner, allowance = self._planner, self._final_allowance(spent)
        scales = [
            Scale(
                shape.params,
                planner.tokens_for(shape, settings, planner.system, allowance, planner.held_out_tokens),
            )
            for shape in self._final_shapes
        ]
        return [scale for scale in scales if scale.tokens] or [Scale(scales[0].params, 1.0)]

    def realise(self, scale: Scale, settings: Settings) -> Settings | None:
        workload = self._workload(scale, settings)
        if workload is None:
            return None
        real = {"batch_tokens": workload.batch_tokens, "seq_len": workload.architecture.seq_len}
        too_coarse = scale.tokens < _FEWEST_STEPS * real["batch_tokens"] or real["seq_len"] > self._longest_seq_len
        if scale in self._systems and too_coarse:
            return None
        return {name: real.get(name, value) for name, value in settings.items()}

    def cost(self, scale: Scale, settings: Settings) -> float:
        planner, workload = self._planner, self._workload(scale, settings)
        if workload is None:
            return math.inf
        cost = scale.tokens / workload.batch_tokens * planner.step_cost(workload)
        whole = len(planner.store.held_out["validation"])
        scored = sum(min(whole, each.most_tokens or whole) for each in self.scorings(scale).values())
        cost += planner.scoring_cost(workload, scored + workload.architecture.seq_len)
        if not planner.timed:
            return cost
        return (cost + _SECONDS_BETWEEN_TRIALS) * workload.layout.dp / planner.devices.workers


def _around(options: list[Shape], centre: Shape, offsets: Sequence[int]) -> list[Shape]:
    index = options.index(centre)
    return [options[index + offset] for offset in offsets if 0 <= index + offset < len(options)]


def _choice(name: str, values: Sequence[Value]) -> Choice:
    def prior(value: Value) -> tuple[float, float]:
        entry = CATALOGUE[value if isinstance(value, str) else name]
        return entry.effect if value else 0.0, entry.spread

    first, _ = prior(values[0])
    return Choice(name, tuple(Option(value, prior(value)[0] - first, prior(value)[1]) for value in values))
