"""The one account of a run's budget, from start-up to saving."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from autotune.core.budget import Budget
from autotune.core.errors import RunError
from autotune.journal.events import JobReserved, JobSettled, PhaseEntered
from autotune.journal.file import Journal
from autotune.journal.records import ObservationRecord, RecipeRecord
from autotune.recipe.job import Outcome
from autotune.recipe.model import Recipe


class Ledger:
    """Counts seconds and FLOPs by phase. The budget's unit decides which of the two is the limit."""

    def __init__(
        self, total: Budget, started: float, journal: Journal, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.total = total
        self.journal = journal
        self.phase = "start-up"
        self._clock = clock
        self._started = self._phase_started = started
        self._seconds: dict[str, float] = defaultdict(float)
        self._flops: dict[str, float] = defaultdict(float)
        self._reserved: dict[str, float] = {}
        self.cutoff = math.inf
        """--deadline, on the clock. The run ends by then, whatever is left of the budget."""

    def carry_over(self, seconds: Mapping[str, float], flops: Mapping[str, float]) -> None:
        """What the run had spent before this process began."""
        self._started -= sum(seconds.values())
        self._seconds.update(seconds)
        self._flops.update(flops)

    @property
    def seconds(self) -> float:
        return self._clock() - self._started

    @property
    def end(self) -> float:
        """When the run must end, on the clock. It is infinite for a FLOP budget with no deadline."""
        return min(self.cutoff, self._started + self.total.amount if self.total.is_time else math.inf)

    @property
    def flops(self) -> float:
        return sum(list(self._flops.values()))

    @property
    def spent(self) -> float:
        return self.seconds if self.total.is_time else self.flops

    @property
    def spent_or_reserved(self) -> float:
        return self.seconds if self.total.is_time else self.flops + sum(list(self._reserved.values()))

    @property
    def left(self) -> float:
        return self.end - self._clock() if self.total.is_time else self.total.amount - self.spent_or_reserved

    def enter(self, phase: str) -> None:
        now = self._clock()
        self._seconds[self.phase] += now - self._phase_started
        self.phase, self._phase_started = phase, now
        self.journal.append(PhaseEntered(phase=phase, at=self.seconds))

    def reserve(
        self,
        name: str,
        flops: float,
        recipe: Recipe,
        *,
        reason: str = "",
        is_confirmation: bool = False,
        predicted: float | None = None,
        is_baseline: bool = False,
        is_whole: bool = False,
    ) -> None:
        """Sets a job's FLOPs aside before it starts. `JobReserved` describes the keywords."""
        if not self.total.is_time and flops > self.left:
            raise RunError(f"{name} needs {flops:.3g} FLOPs, and only {self.left:.3g} are left.")
        self._reserved[name] = flops
        self.journal.append(
            JobReserved(
                name=name,
                at=self.seconds,
                flops=flops,
                recipe=RecipeRecord.of(recipe),
                reason=reason,
                rehearsal=is_confirmation,
                predicted=predicted,
                baseline=is_baseline,
                whole=is_whole,
            )
        )

    def settle(
        self, name: str, flops: float | None, outcome: Outcome, observation: ObservationRecord | None = None
    ) -> None:
        """Charges what the job used. If that is not known, it is charged all that it reserved."""
        reserved = self._reserved.pop(name)
        used = reserved if flops is None else flops
        self._flops[self.phase] += used
        charge = {"name": name, "at": self.seconds, "flops": used}
        observed = {"observation": observation} if observation else {}
        self.journal.append(JobSettled.model_validate(vars(outcome) | charge | observed))

    def cancel_reservations(self) -> None:
        """Free what was set aside for work that will not now end."""
        self._reserved.clear()

    def flops_in(self, phase: str) -> float:
        return self._flops.get(phase, 0.0)

    def move(self, phase: str, seconds: float, flops: float, source: str | None = None) -> None:
        """Books part of the `source` phase, by default the current one, under another name."""
        for account, amount in ((self._seconds, seconds), (self._flops, flops)):
            account[source or self.phase] -= amount
            account[phase] += amount

    def by_phase(self) -> dict[str, float]:
        """What each phase has spent, in the budget's unit. The figures add up to `spent`."""
        if not self.total.is_time:
            return dict(self._flops)
        running = self._seconds.get(self.phase, 0.0) + self._clock() - self._phase_started
        return {**self._seconds, self.phase: running}
