"""One run from start to end: its folder, ledger, display and workers, and the result it leaves."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.api.chatter import chatter_to
from autotune.api.display import Display
from autotune.api.request import Allowances, make_folder
from autotune.api.result import Result, Spending
from autotune.cluster.embedded import ray_session
from autotune.core.devices import Devices
from autotune.core.errors import InputError
from autotune.core.files import write_atomically
from autotune.core.journal import Journal
from autotune.core.jsonio import to_json
from autotune.core.ledger import Ledger
from autotune.recipe.job import Job, Outcome
from autotune.tasks.base import Subject
from autotune.tasks.metric import Metric

if TYPE_CHECKING:
    from autotune.cluster.pool import Pool

# Stopping Ray and leaving Python, on a machine that may be busy.
_EXIT_SECONDS = {"cpu": 1.6, "cuda": 5.0}
# A machine that is slow to start is slow to stop.
_EXIT_SHARE_OF_START_UP, _MOST_EXIT_FACTOR = 0.15, 2.5
_SLACK_SECONDS = 0.6
_SLACK_SHARE = 0.002


class Run:
    def __init__(self, allowances: Allowances, devices: Devices, out: Path | None, started: float, quiet: bool) -> None:
        self.allowances, self.devices = allowances, devices
        self._folder_was_there = bool(out and out.exists())
        self.folder = make_folder(out)
        self.logs = self.folder / "logs"
        self.curve = self.logs / "curve.jsonl"
        self.ledger = Ledger(allowances.total, started, Journal(self.folder / "journal.jsonl"))
        self.display = Display(self.ledger, self.curve, quiet)
        self.timed = allowances.total.is_time
        self.ends_early = False
        self._result = Result("failed", self.folder, self._spending())
        self._exit_seconds = _EXIT_SECONDS[devices.kind]
        self._end = started + allowances.total.amount
        self.ledger.journal.append("run", budget=str(allowances.total), devices=devices.describe())

    def record(self, **facts: Any) -> None:
        """Keep facts for the result, which is written however the run ends."""
        self._result = replace(self._result, **facts)

    def measure_by(self, metric: Metric, unit: str) -> None:
        self.display.metric = metric
        self.record(metric=metric.name, unit=unit)

    def note(self, text: str) -> None:
        self.record(notes=(*self._result.notes, text))
        self.display.say(text)

    @property
    def closing(self) -> float:
        """What is kept back from the budget so that the process has ended by the deadline."""
        return self._exit_seconds + _SLACK_SECONDS + _SLACK_SHARE * self.allowances.main.amount if self.timed else 0.0

    def execute(self, work: Callable[[], None]) -> Result:
        """An exception passes through, with the result so far as its `result` attribute."""
        try:
            with self.display.running(), chatter_to(self.logs / "driver.log"):
                work()
        except BaseException as error:
            if isinstance(error, InputError) and not self.ledger.flops:
                self._remove_folder()
                raise
            if isinstance(error, KeyboardInterrupt):
                self.record(status="interrupted")
            else:
                self.record(status="failed", error=str(error) or repr(error))
            error.result = self._close()  # type: ignore[attr-defined]
            raise
        return self._close()

    @contextmanager
    def workers(self, subject: Subject) -> Iterator["Pool"]:
        self.ledger.enter("start-up")
        with ray_session(self.devices, self.logs):
            from autotune.cluster.pool import open_pool

            with open_pool(self.devices, self.logs, subject) as pool:
                try:
                    yield pool
                finally:
                    self.ledger.enter("closing")

    def wait_for(self, pool: "Pool") -> None:
        pool.wait_until_warm(self.ledger.left - self.closing if self.timed else None)
        if self.timed:
            usual = _EXIT_SECONDS[self.devices.kind]
            foreseen = _EXIT_SHARE_OF_START_UP * self.ledger.by_phase().get("start-up", 0.0)
            self._exit_seconds = min(max(usual, foreseen), _MOST_EXIT_FACTOR * usual)

    def run_job(self, pool: "Pool", job: Job, seconds: float | None = None, last: bool = False) -> Outcome:
        """Under a time budget no job outlasts the budget, whatever `seconds` it is given."""
        from autotune.cluster.pool import Deadline

        if not self.timed:
            return pool.run(job, None, last)
        finish_by = self._end - self.closing
        if seconds is not None:
            finish_by = min(finish_by, time.monotonic() + seconds)
        return pool.run(job, Deadline(finish_by, self._end - self._exit_seconds), last)

    def _spending(self) -> Spending:
        convert = self.allowances.in_given_unit
        phases = {phase: convert(amount) for phase, amount in self.ledger.by_phase().items()}
        total = convert(self.allowances.total.amount)
        return Spending(self.allowances.given.unit, total, sum(phases.values()), phases.get("search", 0.0), phases)

    def _close(self) -> Result:
        self.record(budget=self._spending(), flops=self.ledger.flops)
        write_atomically(self.folder / "result.json", to_json(self._result.to_dict(), indent=2) + "\n")
        self.ledger.journal.append("ended", status=self._result.status, at=self.ledger.seconds)
        return self._result

    def _remove_folder(self) -> None:
        """Bad input leaves nothing in the way of trying again with the same --out."""
        shutil.rmtree(self.logs)
        self.ledger.journal.path.unlink()
        if not self._folder_was_there and not any(self.folder.iterdir()):
            self.folder.rmdir()
