"""Runs one call at a time, keeps its output in a log, reads it as it comes, and leaves no process behind."""

import io
import json
import math
import os
import pickle
import queue
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from autotune.executors.scripts import reaper
from autotune.executors.scripts.calls import MARK, Call, Exit, Program, Update
from autotune.io.appending import Appender, cap_log
from autotune.script.command import GPUS, OUT, PORT, SEED, fill, with_own_port
from autotune.script.output import OutputReader

_LEFTOVERS_SECONDS = 2.0
_LONGEST_LINE, _LINES_BETWEEN_CAPS = 1 << 16, 1000
_NOT_FOUND = 127
_HOST = (sys.executable, "-P", "-m", "autotune.executors.scripts.host")

_Reading = tuple[str, float, float]


class Launcher:
    def __init__(self, program: Program, gpus: Sequence[str] | None) -> None:
        """Its calls see these GPUs. With None they see whichever the environment shows."""
        self._program, self._token = program, secrets.token_hex(8)
        self._environment = {
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(program.cpus)),
            **(os.environ if program.environment is None else program.environment),
            **({} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}),
            "PYTHONUNBUFFERED": "1",
        }
        self._watcher = reaper.watcher(self._token, self._environment)
        self._process: subprocess.Popen[bytes] | None = None
        self._events: queue.SimpleQueue[_Reading | Exit] = queue.SimpleQueue()
        self._lock, self._is_running = threading.Lock(), False
        self._killed_at: float | None = None

    def start(self, call: Call) -> None:
        program, goal = self._program, self._program.goal
        self._names = [goal.metric, *(each.name for each in goal.requirements)]
        self._reader, self._seen = OutputReader(self._names), set[str]()
        self._began, self._is_running, self._killed_at = time.monotonic(), True, None
        self._log, port = Appender(call.log), _free_port()
        values = {SEED: program.seed, GPUS: math.ceil(program.gpus) or 1, PORT: port, **call.settings, OUT: call.folder}
        command = [*_HOST, str(program.payload)] if program.payload else fill(with_own_port(program.command), values)
        try:
            for folder in (call.folder, call.log.parent):
                folder.mkdir(parents=True, exist_ok=True)
            self._log.add(f"$ {dict(call.settings) if program.payload else shlex.join(command)}")
            process = self._process = self._process or self._spawn(command, port)
            if process.stdin:
                process.stdin.write(pickle.dumps((program, call)))
                process.stdin.flush()
        except OSError as error:
            self._read(f"Cannot run {command[0]}: {error}")
            self._end(_NOT_FOUND)

    def _spawn(self, command: Sequence[str], port: int) -> "subprocess.Popen[bytes]":
        ports = dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(port))  # the second is torchrun's
        process = subprocess.Popen(
            command,
            cwd=self._program.working_folder,
            env=self._environment | ports | {reaper.TOKEN: self._token},
            stdin=subprocess.PIPE if self._program.payload else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        (following := threading.Thread(target=self._follow, args=[process], daemon=True)).start()
        threading.Thread(target=self._wait, args=[process, following], daemon=True).start()
        return process

    def _follow(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with io.TextIOWrapper(process.stdout, "utf-8", "replace") as output:  # a carriage return also ends a line
            for number, line in enumerate(iter(lambda: output.readline(_LONGEST_LINE), "")):
                if self._program.payload and line.startswith(MARK):
                    self._hear(json.loads(line.removeprefix(MARK)))
                elif line.strip():
                    self._read(line.rstrip("\n"))
                if not number % _LINES_BETWEEN_CAPS:
                    cap_log(self._log.path)

    def _read(self, line: str) -> None:
        self._log.add(line)
        for name, value in list(self._reader.read(line)):
            if not self._program.payload:  # a function reports its readings itself
                self._add(name, value)

    def _hear(self, message: dict[str, dict[str, float]]) -> None:
        for name, value in message.get("readings", {}).items():
            self._add(name, value)
        if "has_returned" in message:
            self._end(0)

    def _add(self, name: str, value: float) -> None:
        self._seen.add(name)
        self._events.put((name, time.monotonic() - self._began, value))

    def _wait(self, process: "subprocess.Popen[bytes]", following: threading.Thread) -> None:
        """A shell dies of SIGTERM at once, so what it started gets the rest of the time to save."""
        status, killed_at = process.wait(), self._killed_at
        seconds = _LEFTOVERS_SECONDS if killed_at is None else killed_at - time.monotonic()
        told = None if killed_at is None or self._program.payload else process.pid
        reaper.end_all(self._token, seconds, process.pid, told)
        following.join(_LEFTOVERS_SECONDS)
        self._process = None
        self._end(status)

    def _end(self, status: int) -> None:
        with self._lock:
            if self._is_running:
                self._is_running, reader, seconds = False, self._reader, time.monotonic() - self._began
                nearest = {name: reader.nearest_lines(name) for name in self._names if name not in self._seen}
                self._events.put(Exit(status, seconds, self._killed_at is not None, reader.last_lines(), nearest))

    def stop(self, grace: float) -> None:
        """A script gets SIGTERM, and a function is stopped at its next report. Either is killed after `grace`."""
        with self._lock, suppress(OSError):
            if not (self._is_running and self._process and self._process.poll() is None):
                return
            is_told, self._killed_at = self._killed_at, min(self._killed_at or math.inf, time.monotonic() + grace)
            if not is_told and self._program.payload:
                self._process.send_signal(signal.SIGUSR1)
            elif not is_told:
                os.killpg(self._process.pid, signal.SIGTERM)

    def poll(self, seconds: float) -> Update:
        """Waits up to so long for news."""
        if self._is_running and self._killed_at is not None and time.monotonic() >= self._killed_at:
            self._kill()
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            while not isinstance(events[-1], Exit):
                events.append(self._events.get_nowait())
        ended = next((each for each in events if isinstance(each, Exit)), None)
        refusal = None if self._program.payload else self._reader.ambiguity
        return Update([each for each in events if not isinstance(each, Exit)], ended, refusal)

    def _kill(self) -> None:
        reaper.end_all(self._token, 0.0, self._process.pid if self._process else None)

    def close(self) -> None:
        self._kill()
        self._watcher.communicate(b"\n")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
