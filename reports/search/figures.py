"""Figures that are worked out from the runs that have been measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from reports.search.runs import SuiteRun

Row = Mapping[str, Any]
FURTHEST = 4.0
"""A budget is not extrapolated by more than this factor."""
_SEEDS = range(3)


def loss(row: Row) -> float:
    return float(1 - row["test"] if row["is_accuracy"] else row["test"])


@dataclass(frozen=True)
class TaskRuns:
    rows: Mapping[str, Any]
    task: str

    def runs(self, contender: str, **more: Any) -> dict[int, Row]:
        """By seed, those that gave a test score."""
        named = {seed: self.rows.get(SuiteRun(self.task, seed, contender, **more).name, {}) for seed in _SEEDS}
        return {seed: row for seed, row in named.items() if row.get("test") is not None}

    def mean(self, contender: str, **more: Any) -> float | None:
        losses = [*map(loss, self.runs(contender, **more).values())]
        return fmean(losses) if losses else None

    def pairs(self, **more: Any) -> tuple[list[float], list[float]]:
        """The losses with --no-search and with the search, for the seeds that have both."""
        plain, searched = (self.runs(each, **more) for each in ("no-search", "search"))
        seeds = sorted(plain.keys() & searched.keys())
        return [loss(plain[seed]) for seed in seeds], [loss(searched[seed]) for seed in seeds]

    def budget_to_match(self, contender: str) -> float | None:
        """Returns None if a run is missing, or if half the budget did no worse than the whole."""
        half, whole = self.mean("no-search", stretch=0.5), self.mean("no-search")
        theirs, ours = self.mean(contender), self.mean("search")
        if not (half and whole and theirs and ours) or half <= whole:
            return None
        doublings = math.log(theirs / ours) / math.log(half / whole)
        return float(2 ** max(-math.log2(FURTHEST), min(math.log2(FURTHEST), doublings)))


def seed_noise(plain: Sequence[float], searched: Sequence[float]) -> float | None:
    """Twice the standard error of the difference of the means, as a share of the first."""
    if len(plain) < len(_SEEDS):
        return None
    return 2 * math.hypot(stdev(plain), stdev(searched)) / math.sqrt(len(plain)) / fmean(plain)
