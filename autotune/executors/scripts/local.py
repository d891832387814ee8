"""Runs a script's calls side by side on this machine, with no Ray."""

import math
from contextlib import ExitStack, closing

from autotune.executors.scripts.calls import CallSource, Program
from autotune.executors.scripts.launcher import Launcher
from autotune.hardware.devices import Devices

_POLL_SECONDS = 0.05


def run_here(source: CallSource, program: Program, devices: Devices) -> None:
    ids, each = [gpu.id for gpu in devices.gpus], math.ceil(program.gpus)
    firsts = [slot * each if program.gpus >= 1 else slot % max(1, len(ids)) for slot in range(source.slots)]
    with ExitStack() as stack:
        free = [stack.enter_context(closing(Launcher(program, ids[first : first + each]))) for first in firsts]
        running: dict[str, Launcher] = {}
        try:
            _follow(source, free, running)
        except KeyboardInterrupt:
            source.interrupt()
            _follow(source, free, running)
            raise


def _follow(source: CallSource, free: list[Launcher], running: dict[str, Launcher]) -> None:
    while not source.is_over:
        while free and (call := source.next_call()):
            running[call.name] = free.pop()
            running[call.name].start(call)
        for name, launcher in list(running.items()):
            if (grace := source.grace(name)) is not None:
                launcher.stop(grace)
            if (update := launcher.poll(_POLL_SECONDS / len(running))).exit:
                free.append(running.pop(name))
            source.report(name, update)
