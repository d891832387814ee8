"""Looks for what would end a run hours in, before any of the budget goes on training."""

import math
import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress

from autotune.core.errors import InputError
from autotune.core.messages import Messages
from autotune.core.units import format_duration
from autotune.cost.flops import Workload
from autotune.cost.memory import checkpoint_bytes, model_bytes
from autotune.cost.speed import SpeedModel
from autotune.hardware.devices import Gpu
from autotune.hardware.host import Room
from autotune.hardware.profile import GIB
from autotune.io.disks import Shortage, Sizes, shortage
from autotune.io.files import files_in
from autotune.run.budget import DATA_MARGIN
from autotune.run.context import RunContext
from autotune.tasks.base import TaskAdapter

_LOGS_BYTES = 64 << 20
_RAY_BYTES = 0.5 * GIB
_WORKER_BYTES = {"cpu": 0.35 * GIB, "cuda": 1.5 * GIB}
_NCCL_SHARED_BYTES = 256 << 20


def _gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def check_machines(context: RunContext) -> None:
    for place, (room, workers) in context.executor.rooms(context.devices).items():
        check_room(place, room, workers, context.devices.kind)
    check_gpus(context.devices.gpus, context.messages)
    check_slurm(context)


def check_slurm(context: RunContext) -> None:
    limit, needed = slurm_seconds_left(), context.ledger.end - time.monotonic()
    if limit < needed:
        ends = f"Slurm ends this job in {format_duration(limit)}"
        if needed < math.inf and not (context.directory.will_be_retried or context.directory.earlier):
            raise InputError(
                f"{ends}, and the run needs {format_duration(needed)}. Lower --budget, ask Slurm for more time, "
                "or add --resume-if-exists and have the job requeued."
            )
        context.messages.note(f"{ends}, which may be before the run does. It can be resumed in another job.")


def check_room(place: str, room: Room, workers: int, kind: str) -> None:
    if room.memory < (needed := _RAY_BYTES + workers * _WORKER_BYTES[kind]):
        raise InputError(
            f"{workers} worker(s) need {_gib(needed)} of memory before any model, and {place} allows "
            f"{_gib(room.memory)}. Raise the limit of its container or job, or use fewer devices."
        )
    uses_shared = kind == "cuda" and workers > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1"
    if uses_shared and room.shared_memory < _NCCL_SHARED_BYTES:
        raise InputError(
            f"/dev/shm on {place} has {_gib(room.shared_memory)} free, too little for NCCL between GPUs. "
            "Give it 1 GiB or more, as with `docker run --shm-size 8g`."
        )


def check_gpus(gpus: Iterable[Gpu], messages: Messages) -> None:
    for gpu in gpus:
        in_use = f"GPU {gpu.id} has {_gib(gpu.used_bytes)} of {_gib(gpu.memory_bytes)} in use by something else"
        if gpu.used_bytes > gpu.memory_bytes / 2:
            raise InputError(f"{in_use}. Free it, or leave it out with CUDA_VISIBLE_DEVICES.")
        if gpu.used_bytes:
            messages.note(f"{in_use}, which may slow the run.")


def check_disk(context: RunContext, workload: Workload | None, task: TaskAdapter) -> None:
    """Two checkpoints are kept while a third is written. The workload is None if no model is to be trained."""
    if context.directory.earlier:
        return
    workload = workload if "trainer" in task.traits else None  # what a user's own loop saves is not known
    each, model = (checkpoint_bytes(workload), model_bytes(workload.footprint)) if workload else (0.0, 0.0)
    cached = task.sizes_at(DATA_MARGIN * _tokens_trained(context, workload) if workload else 0.0)
    least, wanted = ({**cached, context.folder: _LOGS_BYTES + model + count * each} for count in (2, 3))

    def on_other_machines() -> Sizes:
        return {file: file.stat().st_size for path in task.files() for file in files_in(path)} | least

    for machine, short in ({"": shortage(least)} | context.executor.remote_shortages(on_other_machines)).items():
        if short:
            remedies = {
                "set AUTOTUNE_CACHE to": short.places != [context.folder],
                "give as --out": context.folder in short.places,
            }
            moved = " or ".join(remedy for remedy, applies in remedies.items() if applies)
            raise InputError(f"{_described(context, short, machine)}. Free some, or {moved} a folder on another disk.")
    if short := shortage(wanted):
        context.messages.note(f"{_described(context, short)}. Only one checkpoint may be kept at a time.")


def _tokens_trained(context: RunContext, workload: Workload) -> float:
    step = SpeedModel(context.devices.hardware).step_seconds(workload) if context.timed else workload.step_flops
    return context.budget.main.amount / max(step, 1e-9) * workload.batch_tokens


def _described(context: RunContext, short: Shortage, machine: str = "") -> str:
    contents = {
        "the data's files": short.places != [context.folder],
        "checkpoints, model and logs": context.folder in short.places,
    }
    return short.describe(", ".join(what for what, applies in contents.items() if applies), machine)


def slurm_seconds_left() -> float:
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit() and int(end):
        return int(end) - time.time()
    with suppress(OSError, KeyError, subprocess.SubprocessError):  # before 23.02, Slurm has to be asked
        query = ["squeue", "--noheader", "--job", os.environ["SLURM_JOB_ID"], "--format", "%L"]
        left = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
        if parts := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", left):
            return float(
                sum(int(each or 0) * unit for each, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
            )
    return math.inf
