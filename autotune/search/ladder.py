"""The live search problem: rungs of small real runs below one full-size run."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from autotune.cost.flops import Workload
from autotune.recipe.job import Scoring
from autotune.search.planner import Planner
from autotune.search.problem import Choice, Dial, Option, Scale, Settings, Value
from autotune.search.system import System
from autotune.space.formula import DIALS
from autotune.tasks.shapes import Shape
from autotune.techniques.catalogue import CATALOGUE

# A trial on each rung costs about this share of the search's allowance.
_RUNGS = (1 / 80, 1 / 40, 1 / 18)
_SIZES_AROUND_TRIAL = (-2, -1, 0, 1)
_SIZES_AROUND_FINAL = (0, -1, 1, -2, 2, -3, 3)
# Below these a run learns little more than token frequencies, and says nothing of a real one.
_FEWEST_STEPS = 16
_FEWEST_TOKENS = 12_000
# A trial takes more ranks rather than hold up more of the search than this.
_LONGEST_TRIAL = 1 / 5
# Scoring a token costs a third of training on it, so this keeps scoring under a tenth of a trial.
_SCORED_SHARE = 0.27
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
        self._planner, self._search_allowance, self._final_allowance = (
            planner,
            search_allowance,
            final_allowance,
        )
        self.unique_tokens = float(planner.store.train_tokens)
        self.choices = [_choice(name, values) for name, values in planner.space.choices().items() if len(values) > 1]
        self.dials = [self._dial(name) for name in DIALS if name not in planner.space.pins]
        self._by_params = {shape.params: shape for shape in planner.shapes}
        formula = planner.final_shape(final_allowance(0.0))
        self._final_shapes = _around(planner.useful_shapes(), formula, _SIZES_AROUND_FINAL)
        self._systems: dict[Scale, System] = {}
        smaller = [shape for shape in planner.shapes if shape.params <= formula.params]
        self._longest_seq_len = 0
        for share in _RUNGS:
            self._add_rung(share, smaller)
        scored = int(_SCORED_SHARE * min((scale.tokens for scale in self._systems), default=0))
        self._subset = Scoring("validation", scored, self._longest_seq_len)

    def _dial(self, name: str) -> Dial:
        def rule(name: str, scale: Scale, settings: Settings) -> float:
            known = {key: value for key, value in settings.items() if key != name}
            return float(self._planner.complete(scale.params, scale.tokens, known, until=name)[name])

        per_choice = "optimizer" if name == "lr" and any(each.name == "optimizer" for each in self.choices) else None
        return Dial(name, partial(rule, name), *_BOWLS[name], can_diverge=name == "lr", per_choice=per_choice)

    def _add_rung(self, share: float, options: list[Shape]) -> None:
        planner, workers = self._planner, self._planner.devices.workers
        wanted = 2 ** math.ceil(math.log2(max(1.0, share * workers / _LONGEST_TRIAL)))
        # With a pinned batch, not every number of ranks divides it; with a large model, not every one fits.
        counts = [planner.space.count("layout.dp")] if "layout.dp" in planner.space.pins else range(wanted, workers + 1)
        for ranks in filter(None, counts):
            system = planner.on_ranks(ranks)
            allowance = share * self._search_allowance * (workers / ranks if planner.timed else 1)
            if centre := planner.formula_shape(options, system, allowance):
                for shape in _around(options, centre, _SIZES_AROUND_TRIAL):
                    scale = Scale(shape.params, round(planner.tokens_for(shape, {}, system, allowance)))
                    self._add_scale(scale, system)
                return

    def _add_scale(self, scale: Scale, system: System) -> None:
        planner = self._planner
        if scale.tokens < _FEWEST_TOKENS:
            return
        workload = planner.workload(self.shape(scale), planner.complete(scale.params, scale.tokens, {}), system)
        if workload and scale.tokens >= _FEWEST_STEPS * workload.batch_tokens:
            self._systems[scale] = system
            room = 1 if "seq_len" in planner.space.pins else 4
            self._longest_seq_len = max(self._longest_seq_len, room * workload.architecture.seq_len)

    def scorings(self, scale: Scale) -> dict[str, Scoring]:
        """Every trial scores one subset. Those that can afford to also score all, to show how the two differ."""
        whole = len(self._planner.store.held_out["validation"])
        if whole + (self._subset.most_tokens or 0) <= _SCORED_SHARE * scale.tokens:
            return {"subset": self._subset, "validation": Scoring("validation")}
        return {"subset": self._subset}

    def shape(self, scale: Scale) -> Shape:
        return self._by_params[round(scale.params)]

    def system(self, scale: Scale) -> System:
        return self._systems.get(scale, self._planner.system)

    def _workload(self, scale: Scale, settings: Settings) -> Workload | None:
        full = self._planner.complete(scale.params, scale.tokens, settings)
        return self._planner.workload(self.shape(scale), full, self.system(scale))

    def trial_scales(self) -> Sequence[Scale]:
        return list(self._systems)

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
