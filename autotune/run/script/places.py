"""Where a script's calls run: how the devices are divided, and on this machine, on Ray or on a cluster."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from autotune.core.errors import InputError
from autotune.executors.ray.connect import cluster_devices, job_address, joined_session
from autotune.executors.ray.local_cluster import ray_session, usable_devices
from autotune.executors.scripts.calls import CallSource, Program
from autotune.executors.scripts.local import run_here
from autotune.executors.selection import chosen_executor
from autotune.hardware.devices import Devices
from autotune.io.files import files_in
from autotune.journal.file import JOURNAL
from autotune.run.config import RunConfig
from autotune.run.context import RunContext
from autotune.run.options import described_by
from autotune.run.script.inputs import ScriptInputs

_LARGEST_SENT, _MOST_SENT = 1 << 20, 2000


@dataclass(frozen=True)
class Places:
    devices: Devices
    slots: int
    cpus: int
    gpus: float
    """These two are each call's."""
    on_cluster: bool
    on_ray: bool

    @classmethod
    def find(cls, config: RunConfig, inputs: ScriptInputs, cleanup: ExitStack) -> "Places":
        if address := config.address or job_address():
            chosen_executor(address)
            cleanup.enter_context(joined_session(address))
        wanted = 0 if inputs.gpus_per_trial == 0 and config.gpus is None else config.gpus
        found = cluster_devices(wanted, config.cpus) if address else usable_devices(wanted, config.cpus)
        devices, is_single = described_by(found, config.hardware), bool(inputs.lengths) or not inputs.space.searched
        gpus = min(1, len(devices.gpus)) if inputs.gpus_per_trial is None else inputs.gpus_per_trial
        cpus = inputs.cpus_per_trial or 1
        if gpus > len(devices.gpus) or cpus > devices.cpus:
            asked = f"{gpus:g} GPU(s)" if gpus > len(devices.gpus) else f"{cpus} cores"
            raise InputError(f"A trial needs {asked}, and the run has {devices.describe()}. Ask for fewer.")
        if gpus:
            slots = len(devices.gpus) * math.floor(1 / gpus) if gpus < 1 else len(devices.gpus) // int(gpus)
        else:
            slots = devices.cpus // cpus if inputs.cpus_per_trial or address else devices.workers
        slots = 1 if is_single else slots
        cpus = inputs.cpus_per_trial or (1 if address and not gpus else max(1, devices.cpus // slots))
        on_ray = bool(address or inputs.callbacks or not is_single) and chosen_executor(address) != "local"
        return cls(devices, slots, cpus, gpus, bool(address), on_ray)

    def run(self, source: CallSource, program: Program, context: RunContext, callbacks: Sequence[object]) -> None:
        if not self.on_ray:
            if callbacks:
                context.messages.note("The trials do not run on Ray Tune, so its callbacks are not called.")
            return run_here(source, program, self.devices)
        files = sorted({*_needed_files(program, context.folder)}) if self.on_cluster else None
        with ray_session(self.devices, context.logs):
            from autotune.executors.ray.tune.script_search import run_on_tune

            return run_on_tune(source, program, callbacks, context.messages, files, context.folder)


def require_program(command: Sequence[str], folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"The run's working folder, {folder}, is not here. Put your script back there.")
    if (
        command
        and (" " in command[0] or "{" not in command[0])
        and not shutil.which(folder / command[0] if "/" in command[0] else command[0])
    ):
        mend = "Give each argument as a word of its own" if " " in command[0] else "Check its name, and that it can run"
        raise InputError(f"Cannot find the program {command[0]!r}. {mend}.")


def _needed_files(program: Program, run: Path) -> Iterator[Path]:
    """What the command names, and the working folder's small files. Hidden ones may be secrets, and stay here."""
    root, small = program.working_folder, list[Path]()
    for word in [*program.command[1:], *(each for each in program.command[:1] if each.startswith("./"))]:
        named = Path(os.path.normpath(root / word.rpartition("=")[2]))
        if os.path.exists(named) and not (root.is_relative_to(named) or run.is_relative_to(named)):  # noqa: PTH110
            yield from files_in(named)
    for folder, folders, names in os.walk(root):
        if {JOURNAL, "pyvenv.cfg", "conda-meta"} & {*names, *folders} or len(small) > _MOST_SENT:
            folders.clear()
            continue
        folders[:] = sorted(each for each in folders if not each.startswith((".", "__pycache__")))
        files = (
            Path(folder, name) for name in names if not name.startswith(".") and not name.endswith((".log", ".out"))
        )
        small += [each for each in files if each.is_file() and each.stat().st_size <= _LARGEST_SENT]
    yield from small[:_MOST_SENT]
    yield from [program.payload] if program.payload else []
