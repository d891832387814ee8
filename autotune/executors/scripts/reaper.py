"""Finds and ends every process that a launcher's calls have started. It is also a program, for `watcher`."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

TOKEN = "AUTOTUNE_LAUNCHER"
"""Children inherit this variable, so it also finds those that left their process group or lost their parent."""
_SECONDS_TO_SAVE = 10.0


def watcher(token: str, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Ends them all if its input closes before a line comes. It is no child of ours, as Ray kills a worker's."""
    waiting = 'exec 3<&0; (read -r _ <&3 || exec "$@") &'
    command, quiet = ["/bin/sh", "-c", waiting, "watcher", sys.executable, "-P", __file__, token], subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment, start_new_session=True
    )


def started_by(token: str, group: int | None = None) -> list[psutil.Process]:
    found = []
    for process in map(_process, psutil.pids()):
        with suppress(psutil.Error, OSError):
            if process and (os.getpgid(process.pid) == group or process.environ().get(TOKEN) == token):
                found += [process] * _is_alive(process)
    return found


def end_all(token: str, seconds: float, group: int | None = None, told: int | None = None) -> None:
    """Sends SIGTERM, unless a process is in the group that has been `told`, and SIGKILL after so many seconds."""
    give_up, left = time.monotonic() + seconds, started_by(token, group)
    _send(signal.SIGTERM, left, told)
    while any(map(_is_alive, left)) and time.monotonic() < give_up:
        time.sleep(0.01)
    give_up = time.monotonic() + 1.0  # a process that is stuck in the kernel outlasts even SIGKILL
    while left and (left := started_by(token, group)) and time.monotonic() < give_up:
        _send(signal.SIGKILL, left)


def _send(number: int, processes: Iterable[psutil.Process], spared_group: int | None = None) -> None:
    for process in processes:
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) != spared_group:
                process.send_signal(number)


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    end_all(sys.argv[1], _SECONDS_TO_SAVE)
