"""Runs one rank of a job in the current process. Every executor's workers do this."""

import gc
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from autotune.core.errors import AutotuneError
from autotune.hardware.devices import Devices
from autotune.recipe.job import Job, Outcome
from autotune.tasks.base import TaskAdapter
from autotune.tasks.custom.loop import LoopTask
from autotune.trainer.own_loop import run_own_loop
from autotune.trainer.reporter import Phase, Reporter

_WARMING_SECONDS = 0.1

JoinGroup = Callable[[], AbstractContextManager[None]]
"""Opens the job's torch process group."""


class Runner(ABC):
    @abstractmethod
    def warm_up(self, device_kind: str, reporter: Reporter) -> None:
        """Loads the libraries, so that no job's timing includes an import."""

    @abstractmethod
    def _train(self, job: Job, join_group: JoinGroup, started: float, reporter: Reporter) -> Outcome: ...

    def run(self, job: Job, join_group: JoinGroup, seconds: float | None, reporter: Reporter) -> Outcome:
        """The job has `seconds` from now. An exception becomes its outcome."""
        asked = time.monotonic()
        free_memory()
        started = time.monotonic()
        if seconds is not None:
            job = replace(job, seconds=seconds - (started - asked))
        try:
            return self._train(job, join_group, started, reporter)
        except Exception as error:
            traceback.print_exc()
            cause = str(error) if isinstance(error, AutotuneError) else traceback.format_exc(limit=-8).strip()
            seconds = time.monotonic() - started
            return Outcome("out_of_memory" if is_out_of_memory(error) else "crashed", cause, seconds=seconds)


class DeepSpeedRunner(Runner):
    def __init__(self, task: TaskAdapter) -> None:
        self._task = task

    def warm_up(self, device_kind: str, reporter: Reporter) -> None:
        self._task.load_libraries()
        reporter.advance()
        from autotune.trainer.job import warm_up

        warm_up(device_kind)

    def _train(self, job: Job, join_group: JoinGroup, started: float, reporter: Reporter) -> Outcome:
        from autotune.trainer.job import run_job

        reporter.enter(Phase.COMMUNICATOR)
        with join_group():
            return run_job(job, self._task, started, reporter)


class LoopRunner(Runner):
    """A user's own loop reports no progress, so only its deadline can end it."""

    def __init__(self, task: LoopTask) -> None:
        self._task, self._is_warm = task, False

    def warm_up(self, device_kind: str, reporter: Reporter) -> None:
        """The loop's own module has been imported with the task."""

    def _train(self, job: Job, join_group: JoinGroup, started: float, reporter: Reporter) -> Outcome:
        reporter.enter(None)
        if not (self._is_warm or job.save_to):
            # A first call that spent its allowance on imports would score as chance does.
            with suppress(Exception):
                run_own_loop(replace(job, seconds=_WARMING_SECONDS), self._task, started)
            self._is_warm, started = True, time.monotonic()
        return run_own_loop(job, self._task, started)


def runner_for(task: TaskAdapter) -> Runner:
    return LoopRunner(task) if isinstance(task, LoopTask) else DeepSpeedRunner(task)


def free_memory() -> None:
    """An engine is full of reference cycles, so the last job's tensors would still fill the device."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's own GPU allocator has an exception for it. The CPU's, CUDA, cuBLAS and NCCL have messages."""
    phrases = ("out of memory", "allocate memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases)


def device_environment(devices: Devices, assigned: list[str]) -> dict[str, str]:
    """The variables to set before torch loads. `assigned` holds this worker's GPU, if it has one."""
    if devices.undivided:
        return {"OMP_NUM_THREADS": str(devices.cpus)}  # with LOCAL_RANK set, a user's libraries would look for peers
    environment = {
        "DS_ACCELERATOR": devices.kind,
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": str(devices.threads_per_worker),
    }
    ids = [gpu.id for gpu in devices.gpus]
    if assigned and assigned[0] in ids:
        # Ray hides the other cards, but NCCL has to see its peers to use the links between them.
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(ids), "LOCAL_RANK": str(ids.index(assigned[0]))}
    return environment
