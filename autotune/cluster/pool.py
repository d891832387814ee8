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

from autotune.cluster.worker import Worker
from autotune.core.devices import Devices
from autotune.core.errors import RunError
from autotune.recipe.job import Job, Outcome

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
        """A job that fails or overruns takes its workers down with it, and Ray starts them afresh."""
        workers = [ray.get_actor(name) for name in self.names]
        meeting_file = self.scratch / uuid.uuid4().hex
        finish_by = deadline.finish_by if deadline else None
        calls = [worker.run.remote(job, rank, meeting_file, finish_by) for rank, worker in enumerate(workers)]
        outcome = _first_failure(calls, deadline) or cast(Outcome, ray.get(calls[0]))
        if outcome.status not in ("finished", "diverged"):
            for worker in workers:
                ray.kill(worker, no_restart=False)
        return outcome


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
        if outcome.status not in ("finished", "diverged"):
            return outcome
    return None


class Pool:
    def __init__(self, devices: Devices, logs: Path, scratch: Path) -> None:
        self.scratch = scratch
        # The data cache, meeting files and clock are this machine's, so all work stays on it.
        self.here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        self.names = [f"autotune-{scratch.name}-{index}" for index in range(devices.workers)]
        actor: Any = ray.remote(Worker)
        share = {"num_cpus": devices.threads_per_worker if devices.cpus >= devices.workers else 0}
        options = {**share, "num_gpus": 1 if devices.gpus else 0, "resources": self.here, "max_restarts": -1}
        self._workers = [
            actor.options(name=name, **options).remote(devices, logs / f"worker-{index}.log")
            for index, name in enumerate(self.names)
        ]
        self._warming = [worker.warm_up.remote() for worker in self._workers]

    def wait_until_warm(self, seconds: float | None = None) -> list[dict[str, str]]:
        timeout = _LONGEST_START if seconds is None else max(0.0, min(seconds, _LONGEST_START))
        _, waiting = ray.wait(self._warming, num_returns=len(self._warming), timeout=timeout)
        if waiting:
            raise RunError(
                f"{len(waiting)} of {len(self.names)} workers did not start in time. "
                "Raise the budget, or free the devices that they need."
            )
        try:
            return list(ray.get(self._warming))
        except RayError as error:
            raise RunError(f"A worker could not start:\n{error}") from None

    def gang(self, names: Sequence[str]) -> Gang:
        return Gang(tuple(names), self.scratch)

    def run(self, job: Job, deadline: Deadline | None = None) -> Outcome:
        return self.gang(self.names[: job.recipe.layout.dp]).run(job, deadline)

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


@contextmanager
def open_pool(devices: Devices, logs: Path) -> Iterator[Pool]:
    """Needs a Ray session. The workers warm up while the caller goes on."""
    with TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as scratch:
        pool = Pool(devices, logs, Path(scratch))
        try:
            yield pool
        finally:
            pool.close()
