"""Warm workers, one to a device, that form a gang for each job."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import ray
from ray.exceptions import OutOfMemoryError, RayError

from autotune.cluster.parcel import pack
from autotune.cluster.worker import Worker
from autotune.core.devices import Devices
from autotune.core.errors import RunError
from autotune.recipe.job import Job, Outcome
from autotune.tasks.base import Subject

_LONGEST_START = 600.0


@dataclass(frozen=True)
class Deadline:
    """On the monotonic clock, which all processes of one machine share."""

    finish_by: float
    killed_at: float


@dataclass(frozen=True)
class Gang:
    """Workers by name, so that a Tune trial can be handed them."""

    names: tuple[str, ...]
    scratch: Path

    def run(self, job: Job, deadline: Deadline | None) -> Outcome:
        meeting_file = self.scratch / uuid.uuid4().hex
        finish_by = deadline.finish_by if deadline else None
        try:
            workers = [ray.get_actor(name) for name in self.names]
        except ValueError:
            return Outcome("crashed", "a worker died while it was idle")
        calls = [worker.run.remote(job, rank, meeting_file, finish_by) for rank, worker in enumerate(workers)]
        return _first_failure(calls, deadline) or cast(Outcome, ray.get(calls[0]))


def _first_failure(calls: list[Any], deadline: Deadline | None) -> Outcome | None:
    """One rank's failure leaves the others waiting for it, so it is not waited out."""
    while calls:
        timeout = max(0.0, deadline.killed_at - time.monotonic()) if deadline else None
        done, calls = ray.wait(calls, timeout=timeout)
        if not done:
            return Outcome("out_of_time", "it was still running when its time ran out")
        try:
            outcome: Outcome = ray.get(done[0])
        except RayError as error:
            return Outcome("out_of_memory" if isinstance(error, OutOfMemoryError) else "crashed", str(error))
        if not outcome.ran_its_course:
            return outcome
    return None


class Pool:
    """Workers are known by their slot. The first `size` have a device each; any more share those in turn."""

    def __init__(self, devices: Devices, logs: Path, scratch: Path, subject: Subject | None) -> None:
        self.size, self.scratch = devices.workers, scratch
        # The data cache, meeting files and clock are this machine's, so all work stays on it.
        self.here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        self._devices, self._logs = devices, logs
        self._parcel = scratch / "subject.pickle"
        if subject:
            pack(subject, self._parcel)
        self._workers: dict[int, tuple[str, Any]] = {}
        self._told: list[dict[str, str]] = []
        self._warming = [self._start(slot) for slot in range(self.size)]

    def _start(self, slot: int) -> Any:
        devices, name = self._devices, f"autotune-{uuid.uuid4().hex}"
        owns = slot < self.size
        cpus = devices.threads_per_worker if devices.cpus >= self.size and owns else 0
        gpus = len(devices.gpus) // self.size if owns else 0
        beside = None if owns else int(self._told[slot % self.size]["LOCAL_RANK"])
        actor: Any = ray.remote(Worker)
        placed = actor.options(name=name, num_cpus=cpus, num_gpus=gpus, resources=self.here)
        worker = placed.remote(devices, self._logs / f"worker-{slot}.log", self._parcel, beside)
        self._workers[slot] = name, worker
        return worker.warm_up.remote()

    def wait_until_warm(self, seconds: float | None = None) -> list[dict[str, str]]:
        timeout = _LONGEST_START if seconds is None else max(0.0, min(seconds, _LONGEST_START))
        _, waiting = ray.wait(self._warming, num_returns=len(self._warming), timeout=timeout)
        if waiting:
            raise RunError(
                f"{len(waiting)} of {self.size} workers did not start in time. "
                "Raise the budget, or free the devices that they need."
            )
        try:
            self._told = list(ray.get(self._warming))
        except RayError as error:
            raise RunError(f"A worker could not start:\n{error}") from None
        return self._told

    @property
    def slots(self) -> int:
        return len(self._workers)

    def pack(self, each: int) -> list[Any]:
        """Have so many workers on every device. Gives the warming of those that are new."""
        for slot in range(each * self.size, self.slots):
            ray.kill(self._workers.pop(slot)[1])
        return [self._start(slot) for slot in range(self.slots, each * self.size)]

    def on_separate_devices(self, free: Sequence[int]) -> list[int]:
        """One free slot for each device that has any, the least busy device first."""
        by_device: dict[int, list[int]] = {}
        for slot in sorted(free):
            by_device.setdefault(slot % self.size, []).append(slot)
        return [slots[0] for slots in sorted(by_device.values(), key=len, reverse=True)]

    def profile(self) -> list[dict[str, float]]:
        """What each worker measures of its device, and of its links to the others."""
        meeting_file = self.scratch / uuid.uuid4().hex
        calls = [worker.profile.remote(rank, self.size, meeting_file) for rank, (_, worker) in self._workers.items()]
        try:
            return list(ray.get(calls))
        except RayError as error:
            raise RunError(f"Measuring failed:\n{error}") from None

    def gang(self, slots: Sequence[int]) -> Gang:
        return Gang(tuple(self._workers[slot][0] for slot in slots), self.scratch)

    def release(self, slots: Sequence[int], outcome: Outcome) -> None:
        """After a failure a rank may be hung, or its device in a bad state, so the whole gang is replaced."""
        if not outcome.ran_its_course:
            for slot in slots:
                ray.kill(self._workers[slot][1])
                self._start(slot)

    def run(self, job: Job, deadline: Deadline | None = None, last: bool = False) -> Outcome:
        slots = range(job.recipe.layout.ranks)
        outcome = self.gang(slots).run(job, deadline)
        if not last or outcome.status == "out_of_memory":
            self.release(slots, outcome)
        return outcome

    def close(self) -> None:
        for _, worker in self._workers.values():
            ray.kill(worker)


@contextmanager
def open_pool(devices: Devices, logs: Path, subject: Subject | None) -> Iterator[Pool]:
    """Needs a Ray session. The workers warm up while the caller goes on."""
    with TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as scratch:
        pool = Pool(devices, logs, Path(scratch), subject)
        try:
            yield pool
        finally:
            pool.close()
