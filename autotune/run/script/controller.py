"""Turns a policy's proposals into calls, follows them, stops them, and records how they end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.core.errors import AutotuneError, InputError, RunError
from autotune.core.units import format_duration
from autotune.executors.scripts.calls import Call, Exit, Update
from autotune.journal.calls import CUT_SHORT, CallRecord, CallStatus
from autotune.journal.events import CallEnded, CallStarted
from autotune.run.context import RunContext
from autotune.run.script.folders import TrialFolders
from autotune.script.output import is_pattern
from autotune.search.curves.policy import CallPolicy, CallProposal
from autotune.search.studies.calls import CallStudy

# A script that is told to stop has this share of the budget to save, within these seconds.
_GRACE_SHARE, _LEAST_GRACE, _MOST_GRACE = 0.015, 2.0, 120.0
_GRACE_WHEN_HOPELESS, _GRACE_WHEN_INTERRUPTED = 30.0, 25.0  # schedulers commonly kill 30 s after SIGTERM
_KILLING_SECONDS = 0.6
_BYTES_PER_SECOND = 50e6
"""At which a folder is flushed to disk, fetched from a node or sent to storage."""
# A call is taken to hang after so many times its predicted seconds, and some more.
_MOST_OVERRUN, _OVERRUN_SECONDS = 10.0, 30.0
_MOST_FIRST_CRASHES, _MOST_LOST = 3, 10


@dataclass
class _Running:
    record: CallRecord
    expected: float
    stopped_as: CallStatus | None = None
    killed_at: float = math.inf


class CallController:
    def __init__(
        self,
        context: RunContext,
        policy: CallPolicy,
        study: CallStudy,
        folders: TrialFolders,
        slots: int,
        on_end: Callable[[CallRecord], None],
    ) -> None:
        assert context.state.calls
        self._context, self._policy, self._study, self._folders = context, policy, study, folders
        self.slots, self._on_end, self._history = slots, on_end, context.state.calls
        self._grace = min(_MOST_GRACE, max(_LEAST_GRACE, _GRACE_SHARE * context.ledger.total.amount))
        self._running: dict[str, _Running] = {}
        self._is_waiting = self._is_interrupted = False
        self._lost_in_a_row = 0
        self.failure: AutotuneError | None = None

    @property
    def _handover(self) -> float:
        return _KILLING_SECONDS + self._folders.largest / _BYTES_PER_SECOND

    @property
    def _left(self) -> float:
        """Until calls are told to stop."""
        return self._context.timing.seconds_left - self._grace - self._handover

    @property
    def _is_closing(self) -> bool:
        return bool(self.failure) or self._is_interrupted or self._left <= 0

    @property
    def is_over(self) -> bool:
        if not self._running:
            return self._is_waiting or self._is_closing
        is_stuck = all(time.monotonic() > each.killed_at + 2 * self._handover for each in self._running.values())
        return (is_stuck and self._is_closing) or self._context.timing.seconds_left <= 0

    def next_call(self) -> Call | None:
        if self._is_waiting or self._is_closing:
            return None
        if self._context.ledger.phase == "start-up":
            self._context.ledger.enter("search")
        try:
            self._context.require_ownership()
            proposal = self._policy.ask(self._left)
        except AutotuneError as error:  # Tune would wrap it in one of its own
            proposal, self.failure = None, error
        self._is_waiting = proposal is None
        return self._begin(proposal) if proposal else None

    def _begin(self, proposal: CallProposal) -> Call:
        context, history, trial = self._context, self._history, proposal.trial
        last, folder = history.trials.get(trial, [None])[-1], self._folders.of(trial)
        goes_on = bool(last and last.status != "crashed" and history.resumes is not False and any(folder.glob("*")))
        self._folders.prepare(trial, not goes_on, self.slots)
        started = CallStarted(
            trial=trial,
            settings=proposal.settings,
            length=proposal.length,
            start=history.reached(trial) if goes_on else 0,
            is_retry=bool(goes_on and last and last.status in CUT_SHORT),
            reason=proposal.reason,
            at=context.ledger.seconds,
        )
        context.journal.append(started)
        self._study.begin(record := history.calls[-1])
        self._running[record.name] = _Running(record, proposal.seconds)
        length = {history.goal.length.name: record.length} if history.goal.length.name else {}
        log = context.logs / f"{record.name}.log"
        return Call(record.name, record.settings | length, folder, log, self._left)

    def report(self, name: str, update: Update) -> None:
        running, goal = self._running[name], self._history.goal
        record, count = running.record, running.record.count
        for reading, seconds, value in update.readings:
            if reading == goal.metric:
                record.add(seconds, value)
            if reading != goal.metric or any(each.name == reading for each in goal.requirements):
                record.others[reading] = value
        if update.refusal:
            self.failure = self.failure or InputError(update.refusal)
        if update.exit:
            self._end(running, update.exit)
        elif record.count > count and not running.stopped_as:
            if record.count > 1 and not any(math.isfinite(value) for *_, value in record.readings[-2:]):
                self._stop(running, "diverged", _GRACE_WHEN_HOPELESS)
            elif self._policy.is_hopeless(record):
                self._stop(running, "stopped", _GRACE_WHEN_HOPELESS)

    def _stop(self, running: _Running, status: CallStatus, grace: float) -> None:
        running.stopped_as = running.stopped_as or status
        running.killed_at = min(running.killed_at, time.monotonic() + min(grace, self._left + self._grace))

    def grace(self, name: str) -> float | None:
        running = self._running[name]
        if self._is_interrupted or self.failure:
            self._stop(running, "interrupted", _GRACE_WHEN_INTERRUPTED)
        elif self._left <= 0:
            self._stop(running, "out_of_time", self._grace)
        elif self._context.ledger.seconds - running.record.began > _MOST_OVERRUN * running.expected + _OVERRUN_SECONDS:
            self._stop(running, "crashed", _GRACE_WHEN_HOPELESS)
        return running.killed_at - time.monotonic() if running.stopped_as else None

    def interrupt(self) -> None:
        self._is_interrupted = True
        for name in self._running:
            self.grace(name)

    def lose(self, name: str, cause: str) -> None:
        if self._is_closing:
            self._record(self._running[name], "out_of_time" if self._left <= 0 else "interrupted", None, None)
            return
        self._record(self._running[name], "lost", None, cause)
        self._lost_in_a_row += 1
        if self._lost_in_a_row > _MOST_LOST + self.slots:
            self.failure = RunError(f"{self._lost_in_a_row} trials in a row were lost: {cause}.")

    def abandon(self) -> None:
        """Records the calls that were still running when the executor returned."""
        self.interrupt()
        for name in list(self._running):
            self.lose(name, "")

    def _end(self, running: _Running, ended: Exit) -> None:
        record, self._lost_in_a_row = running.record, 0
        status: CallStatus = "crashed"
        if ended.was_stopped and running.stopped_as:
            status, late = running.stopped_as, f"it was still running after {format_duration(ended.seconds)}"
            error = {"crashed": late, "diverged": "its readings are not finite"}.get(status)
        elif ended.status or not record.readings:
            how = f"was killed by signal {-ended.status}" if ended.status < 0 else f"exited with status {ended.status}"
            error = "\n".join([f"it {how if ended.status else 'gave no reading'}", *ended.last_lines])
        elif record.score is None:
            status, error = "diverged", "its last reading is not finite"
        else:
            status, error = "finished", None
        is_first = not any(
            each.readings for each in self._history.calls if each is not record and each.status != "running"
        )
        if is_first and not ended.was_stopped and not ended.status and ended.nearest_lines:
            self.failure = self.failure or self._missing(record, ended)
        self._record(running, status, ended.seconds, error)
        self.failure = self.failure or self._endless_crashes()

    def _endless_crashes(self) -> RunError | None:
        """A script that gets as far as a reading has more chances, as its settings may be at fault."""
        calls = self._history.calls
        crashes = [each for each in calls if each.status == "crashed"]
        if self._history.finished or len(crashes) < _MOST_FIRST_CRASHES * (1 + any(each.readings for each in calls)):
            return None
        hint = "\n{out} is a folder. For a file, write {out}/model.pt." * ("a directory" in str(crashes[0].error))
        return RunError(f"The first trials all failed. Of {crashes[0].name}: {crashes[0].error}{hint}")

    def _missing(self, record: CallRecord, ended: Exit) -> InputError:
        (name, lines), length = next(iter(ended.nearest_lines.items())), self._history.goal.length
        if self._context.config.trainable:
            return InputError(f"The first trial gave no {name!r}. Return it, or pass it to allowance.report.")
        wanted = f"no match for {name!r}" if is_pattern(name) else f"no reading of {name!r}"
        shown = "".join(f"\n    {each}" for each in lines)
        seen = f"The lines that came nearest are:{shown}" if lines else "It printed nothing."
        mend = "Give a name that it prints before = or :, or a regular expression with a group around the number."
        if record.length < length.full:
            least = f"--length {length.name}=LEAST..{length.full}"
            mend += f" If {length.describe(record.length)} is too short for a reading, write {least}."
        return InputError(f"The first trial gave {wanted}. {seen}\n{mend}")

    def _record(self, running: _Running, status: CallStatus, seconds: float | None, error: str | None) -> None:
        record, now = running.record, self._context.ledger.seconds
        ended = CallEnded(
            trial=record.trial,
            status=status,
            seconds=now - record.began if seconds is None else seconds,
            readings=record.readings,
            others=record.others,
            error=error,
            at=now,
        )
        self._context.journal.append(ended)
        del self._running[record.name]
        self._is_waiting = False
        self._study.end(record)
        self._folders.measure(record.trial)
        self._on_end(record)
