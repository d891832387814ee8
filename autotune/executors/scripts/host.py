"""A process that calls a user's function again and again, so that its imports are paid for once."""

import json
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.executors.payload import unpack
from autotune.executors.scripts.calls import MARK, Call, Program
from autotune.tasks.custom.loop import Allowance, Scale, Trainable


class _Stopped(BaseException):
    """Not an Exception, so that a loop's own handlers let it through."""


def _send(**message: Any) -> None:
    sys.stdout.flush()
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


def _run(function: Trainable, program: Program, call: Call, is_told_to_stop: threading.Event) -> None:
    goal, reported = program.goal, list[float]()

    def report(score: Any, others: Mapping[str, Any]) -> None:
        numbers = {name: float(each) for name, each in {goal.metric: score, **others}.items() if each is not None}
        reported.extend([numbers[goal.metric]] if goal.metric in numbers else [])
        _send(readings=numbers)
        if is_told_to_stop.is_set():
            raise _Stopped

    length, params = call.settings.get(goal.length.name), call.settings.get("params")
    assert not isinstance(length, str)
    scale = Scale(params if isinstance(params, int) else None, final=length in (None, goal.length.full))
    allowance = Allowance(call.seconds, call.folder, program.seed, length=length, on_report=report)
    returned = function(dict(call.settings), scale, allowance)
    given = returned if isinstance(returned, Mapping) else {goal.metric: returned}
    last = {goal.metric if name == "validation" else name: each for name, each in given.items() if each is not None}
    if goal.metric in last and [float(last[goal.metric])] == reported[-1:]:
        del last[goal.metric]
    report(None, last)


def main(payload: Path) -> None:
    is_told_to_stop, calls = threading.Event(), os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGUSR1, lambda *_: is_told_to_stop.set())
    function = unpack(payload)
    while calls.peek(1):
        program, call = pickle.load(calls)
        try:
            _run(function, program, call, is_told_to_stop)
        except _Stopped:
            pass
        except Exception:
            traceback.print_exc()
            os._exit(1)  # it may have left a GPU or a library in a bad state
        is_told_to_stop.clear()
        _send(has_returned=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
