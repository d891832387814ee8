"""The command under a scheduler that starts it again, watched from outside."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.journal.file import JOURNAL, read_journal
from autotune.journal.state import RunState


class Driver:
    def __init__(self, arguments: list[object], folder: Path, environment: Mapping[str, str], log: Path) -> None:
        self.arguments, self.folder, self.environment, self.log = arguments, folder, dict(environment), log
        self._earlier = 0.0
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, *more: object, script: Sequence[object] = ()) -> None:
        command = [sys.executable, "-m", "autotune", *self.arguments, *more, "--out", self.folder, "--resume-if-exists"]
        command += ["--", *script] if script else []
        with self.log.open("ab") as log:
            self._began = time.monotonic()
            self.process = subprocess.Popen(
                list(map(str, command)), env=self.environment, stdout=log, stderr=log, cwd="/"
            )

    @property
    def seconds(self) -> float:
        """For which any of its processes has been alive."""
        return self._earlier + (time.monotonic() - self._began if self.process else 0.0)

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def wait(self) -> int:
        assert self.process
        status = self.process.wait()
        self._earlier, self.process = self.seconds, None
        return status

    def stop(self, signal: int) -> int:
        assert self.process
        self.process.send_signal(signal)
        return self.wait()

    @property
    def state(self) -> RunState:
        with suppress(OSError):
            return RunState.of(read_journal(self.folder / JOURNAL))
        return RunState()

    def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            if not self.is_running:
                raise RuntimeError(f"The run ended too soon:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.1)

    def until_more(self, event: str, count: int = 1) -> None:
        def seen() -> int:
            return sum(each.kind == event for each in self.state.events)

        before = seen()
        self.until(lambda: seen() >= before + count)

    def result(self) -> dict[str, Any]:
        if self.process and (status := self.wait()):
            raise RuntimeError(f"The run exited with {status}:\n{self.log.read_text()[-3000:]}")
        return dict(json.loads((self.folder / "result.json").read_text()))
