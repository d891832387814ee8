"""Warm workers, one to a device, from which each job gets its group."""

import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune.core.errors import RunError
from autotune.core.layout import Layout
from autotune.executors.base import Deadline, DevicesChanged, Listener
from autotune.executors.payload import pack
from autotune.executors.ray.mailbox import Mailbox
from autotune.executors.ray.nodes import NodeSet, Slot
from autotune.executors.ray.worker import Worker
from autotune.executors.ray.worker_group import WorkerGroup, poll
from autotune.executors.timeouts import Timeouts
from autotune.executors.watchdog import Watchdog
from autotune.hardware.devices import Gpu
from autotune.recipe.job import Job, Outcome
from autotune.recipe.retry import RetryPolicy
from autotune.tasks.base import TaskAdapter
from autotune.trainer.reporter import Phase

_LONGEST_START = 600.0
_POLL_SECONDS = 0.05


@dataclass
class _WorkerHandle:
    name: str
    actor: Any
    slot: Slot
    warming: Any
    watchdog: Watchdog
    environment: dict[str, str] | None = None
    """The variables that name its device. They are known once it is warm."""


class Pool:
    """Workers are known by their index. The first `size` have a device each, and any more share those in turn."""

    def __init__(self, nodes: NodeSet, logs: Path, scratch: Path, task: TaskAdapter | None, timeouts: Timeouts) -> None:
        self.nodes, self.scratch, self.timeouts = nodes, scratch, timeouts
        self.size = self.capacity = nodes.size
        self._logs, self._name = logs, f"autotune-{uuid.uuid4().hex}"
        self.payload = scratch / "task.pickle"
        if task:
            pack(task, self.payload)
        nodes.require_files([self.payload, *(task.files() if task else ())])
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox: Any = ray.remote(Mailbox)
        # Ray's record of every call would cost more than the calls.
        options = {"max_restarts": -1, "max_task_retries": -1, "enable_task_events": False}
        self._mailbox = mailbox.options(name=self._name, num_cpus=0, scheduling_strategy=here, **options).remote()
        self._workers: dict[int, _WorkerHandle] = {}
        self._start_retries: dict[int, RetryPolicy] = defaultdict(RetryPolicy.for_worker_start)
        self.reconcile()

    def preload(self) -> None:
        """Has the workers import the trainer, in a pool that is to `load` its task later."""
        for worker in self._workers.values():
            worker.actor.load_trainer.remote()

    def load(self, task: TaskAdapter) -> None:
        pack(task, self.payload)
        for worker in self._workers.values():
            worker.warming, worker.environment = worker.actor.warm_up.remote(), None

    def reconcile(self) -> list[int]:
        """Starts missing workers and drops dead ones, without waiting. Returns those that can take a job."""
        slots = self.nodes.slots()
        for index, worker in list(self._workers.items()):
            slot = slots.get(index % self.size)
            if index >= self.capacity or not slot or slot.node != worker.slot.node:
                self._drop(index)
            elif worker.environment is None and slot.state == "ready":
                self._check_warming(index, worker)
        ready = [i for i in range(self.capacity) if (slot := slots.get(i % self.size)) and slot.state == "ready"]
        for index in ready:
            if index not in self._workers and (index < self.size or self._is_warm(index % self.size)):
                self._start(index, slots[index % self.size])
        return list(filter(self._is_warm, ready))

    def _is_warm(self, index: int) -> bool:
        return index in self._workers and self._workers[index].environment is not None

    def _start(self, index: int, slot: Slot) -> None:
        name, owns = f"{self._name}-{uuid.uuid4().hex[:8]}", index < self.size
        shared_gpu = None if owns else int((self._workers[index % self.size].environment or {})["LOCAL_RANK"])
        actor: Any = ray.remote(Worker)
        placed = actor.options(name=name, num_cpus=slot.cpus * owns, num_gpus=slot.gpus * owns, **slot.placing)
        log = self._logs / (f"worker-{index}-{slot.node[:6]}.log" if slot.node else f"worker-{index}.log")
        worker = placed.remote(name, self._mailbox, slot.devices, log, self.payload, shared_gpu)
        self._workers[index] = _WorkerHandle(name, worker, slot, worker.warm_up.remote(), Watchdog(self.timeouts))

    def _check_warming(self, index: int, worker: _WorkerHandle) -> None:
        retries, watchdog = self._start_retries[index], worker.watchdog
        try:
            if ray.wait([worker.warming], timeout=0)[0]:
                worker.environment = ray.get(worker.warming)
                return retries.reset()
            if watchdog.is_due:
                poll(self._mailbox, {worker.name: watchdog})
            if not watchdog.is_silent and watchdog.overdue_seconds <= 0:
                return None
            cause = watchdog.describe()
            self.timeouts = self.timeouts.after_hang(None if watchdog.is_silent else Phase.START_UP)
        except RayTaskError as error:
            raise RunError(f"A worker could not start:\n{error}") from None
        except RayError as error:
            cause = str(error)
        if not retries.should_retry(Outcome("lost", cause)):
            raise RunError(f"A worker could not start, {retries.failures.total()} times over:\n{cause}")
        return self._drop(index)

    def _drop(self, index: int) -> None:
        if worker := self._workers.pop(index, None):
            ray.kill(worker.actor)

    def placed(self) -> list[int]:
        """The workers that have a device, whether or not they are warm yet."""
        return [index for index, slot in self.nodes.slots().items() if slot.state != "silent"]

    def wait_until_warm(self, seconds: float = math.inf) -> list[dict[str, str]]:
        """Waits for every worker that has a device, and at least one. Returns the variables that name their devices."""
        give_up, files_sent_at = time.monotonic() + seconds, time.monotonic()
        while True:
            warm, placed = self.reconcile(), self.placed()
            if warm and set(warm) >= {index for index in range(self.capacity) if index % self.size in placed}:
                return [self._workers[index].environment or {} for index in warm]
            if any(slot.state == "arriving" for slot in self.nodes.slots().values()):
                files_sent_at = time.monotonic()  # sending the data has no time limit of its own
            if time.monotonic() > min(give_up, files_sent_at + _LONGEST_START):
                raise RunError(
                    f"{self.capacity - len(warm)} of {self.capacity} workers did not start in time. "
                    "Raise the budget, or free the devices that they need."
                )
            time.sleep(_POLL_SECONDS)

    def gpus(self) -> list[Gpu]:
        """The GPUs of the warm workers, as they were before those started."""
        owners = [worker for index, worker in self._workers.items() if index < self.size and worker.slot.devices.gpus]
        return [each.slot.devices.gpus[int(each.environment["LOCAL_RANK"] or 0)] for each in owners if each.environment]

    def share_devices(self, workers: int) -> None:
        """Keeps so many workers on every device."""
        self.capacity = workers * self.size
        self.reconcile()

    def on_separate_devices(self, free: Iterable[int]) -> list[int]:
        """One free worker for each device that has any, the least busy device first."""
        by_device: dict[int, list[int]] = {}
        for index in sorted(free):
            by_device.setdefault(index % self.size, []).append(index)
        return [indices[0] for indices in sorted(by_device.values(), key=len, reverse=True)]

    def by_node(self, free: Iterable[int]) -> list[list[int]]:
        """Free workers on separate devices, grouped by node. The node with most comes first."""
        slots, nodes = self.nodes.slots(), dict[str, list[int]]()
        for index in self.on_separate_devices(free):
            if slot := slots.get(index % self.size):
                nodes.setdefault(slot.node, []).append(index)
        return sorted(nodes.values(), key=len, reverse=True)

    def place(self, layout: Layout, free: Iterable[int]) -> list[int] | None:
        """A worker for each rank, on as few nodes as possible. A tensor-parallel group never spans two."""
        chosen = [index for node in self.by_node(free) for index in node[: len(node) - len(node) % layout.tp]]
        return chosen[: layout.ranks] if len(chosen) >= layout.ranks else None

    def acquire(self, layout: Layout, until: float = math.inf) -> list[int] | None:
        """Waits for enough warm workers. Returns None if the time is up first."""
        while not (indices := self.place(layout, self.reconcile())):
            if not self.place(layout, self.placed()):
                raise DevicesChanged(f"Too few devices are left for {layout.describe()}.")
            if time.monotonic() > until:
                break
            time.sleep(_POLL_SECONDS)
        return indices

    def profile(self, indices: Sequence[int]) -> list[dict[str, float]]:
        """What each worker measures of its device, and of its links to the others."""
        rendezvous = self.group(indices).rendezvous()
        calls = [self._workers[index].actor.profile.remote(rank, rendezvous) for rank, index in enumerate(indices)]
        try:
            return list(ray.get(calls))
        except RayError as error:
            raise RunError(f"Measuring failed:\n{error}") from None

    def group(self, indices: Sequence[int]) -> WorkerGroup:
        names, nodes = zip(*((self._workers[i].name, self._workers[i].slot.node) for i in indices), strict=True)
        return WorkerGroup(names, nodes, self._name, self.scratch, self.timeouts)

    def release(self, indices: Sequence[int], outcome: Outcome) -> None:
        """After a failure a rank may be hung, or its device in a bad state, so the whole group is replaced."""
        self.timeouts = self.timeouts.after_hang(outcome.hung_in)
        if outcome.hung_in or not outcome.ran_its_course:
            for index in indices:
                self._drop(index)

    def run(self, job: Job, deadline: Deadline | None = None, listener: Listener | None = None) -> Outcome:
        until = deadline.finish_by if deadline else math.inf
        if not (indices := self.acquire(job.recipe.layout, until)):
            return Outcome("out_of_time", "its workers had not started when its time ran out")
        inputs = [each for each in (job.resume_from, job.start and job.start.weights) if each]
        try:
            self.nodes.send(inputs, until - time.monotonic())
        except ConnectionError as error:
            return Outcome("lost", str(error))
        outcome = self.group(indices).run(job, deadline, listener)
        self.release(indices, outcome)
        return outcome

    def close(self) -> None:
        with suppress(RayError):
            for index in list(self._workers):
                self._drop(index)
            ray.kill(self._mailbox)
