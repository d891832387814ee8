"""What a report knows of a run: its journal and its loss curve, however far they got."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.core.budget import Budget, parse_budget
from autotune.journal.events import ForksEnded, RunResumed, RunStarted, SearchExplained
from autotune.journal.jobs import JobRecord
from autotune.journal.records import Interval, RecipeRecord
from autotune.journal.state import RunState
from autotune.tasks.metric import Metric


@dataclass
class ReportData:
    name: str
    state: RunState
    curve: list[dict[str, Any]] = field(default_factory=list)
    is_running: bool = False
    later_samples: list[dict[str, str]] = field(default_factory=list)
    """Text that the model wrote after the run, if the run had no time for any."""

    @property
    def status(self) -> str:
        return self.state.status or ("running" if self.is_running else "interrupted")

    @property
    def metric(self) -> Metric:
        return self.state.metric

    @property
    def unit(self) -> str:
        return self.state.unit

    @property
    def budget(self) -> Budget:
        """In seconds or FLOPs."""
        return parse_budget(self.state.processes[-1].budget)

    @property
    def spent(self) -> dict[str, float]:
        phases = self.state.seconds if self.budget.is_time else self.state.flops
        return {phase: each for phase, each in phases.items() if each}

    @property
    def trials(self) -> list[JobRecord]:
        return list(self.state.trials.values())

    @cached_property
    def recipe(self) -> RecipeRecord | None:
        if self.state.committed:
            return self.state.committed.recipe
        return next((job.recipe for job in reversed(self.state.jobs) if job.kind == "final"), None)

    @property
    def findings(self) -> SearchExplained | None:
        return self.state.findings if self.forecast else None

    @property
    def forks(self) -> ForksEnded | None:
        """If the final run went on from one."""
        return ended if (ended := self.state.forks_ended) and ended.winner else None

    @property
    def forecast(self) -> Interval | None:
        forecast = self.recipe.forecast if self.recipe else None
        return (forecast.value, forecast.low, forecast.high) if forecast else None

    @property
    def scores(self) -> dict[str, float]:
        if (best := self.state.best_call) and best.score is not None and self.status == "finished":
            return {"validation": best.score}
        return self.state.final.scores if self.state.final else {}

    @property
    def kept_untouched(self) -> bool:
        """Whether training made the model worse, so that the result is the model that the run began with."""
        return any("model/ is the untouched model" in note for note in self.state.notes)

    @property
    def result_scores(self) -> dict[str, float]:
        """Those of the model that is the result. `scores` are the trained model's."""
        return {"validation": self.scores["untouched"]} if self.kept_untouched and self.scores else self.scores

    @property
    def example(self) -> tuple[tuple[str, bool], ...]:
        return self.state.data.example if self.state.data else ()

    @property
    def samples(self) -> list[dict[str, str]]:
        return list(self.state.final.samples if self.state.final else ()) or self.later_samples

    @property
    def tokens(self) -> int:
        """Those that were trained on, or else those that were planned."""
        if not self.recipe:
            return 0
        steps = self.state.final.steps if self.state.final else 0
        return steps * self.recipe.batch_tokens or self.recipe.tokens or 0

    def on_whole_split(self, subset_score: float) -> float:
        """A trial's score, made comparable with the final run's."""
        ratio = self.findings.to_whole if self.findings else 1.0
        return subset_score if ratio == 1 else self.metric.score(self.metric.loss(subset_score) * ratio)

    def score_with(self, log_loss_change: float) -> float:
        """The forecast, had the search's loss been so much higher."""
        assert self.forecast
        return self.metric.score(self.metric.loss(self.forecast[0]) * math.exp(min(log_loss_change, 5.0)))

    def usage(self) -> tuple[dict[str, float], float | None]:
        """Hours by kind of device, and dollars if every process had a price."""
        lengths, earlier = list[float](), 0.0
        for event in self.state.events:
            if isinstance(event, RunStarted):
                lengths.append(0.0)
                earlier = sum(event.seconds.values()) if isinstance(event, RunResumed) else 0.0
            if lengths and event.at:
                lengths[-1] = max(lengths[-1], (event.at - earlier) / 3600)
        hours, dollars = dict[str, float](), 0.0
        for process, length in zip(self.state.processes, lengths, strict=True):
            dollars += (process.usd_per_hour or math.nan) * length
            for kind, count in process.holds.items():
                hours[kind] = hours.get(kind, 0.0) + count * length
        return hours, None if math.isnan(dollars) else dollars
