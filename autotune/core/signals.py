"""SIGTERM unwinds a run as Ctrl-C does, so its processes stop and its result is written."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import NoReturn


class Terminated(KeyboardInterrupt):
    """The process was asked to stop."""


def interrupt_on_sigterm() -> None:
    def interrupt(*_: object) -> NoReturn:
        raise Terminated

    signal.signal(signal.SIGTERM, interrupt)


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """For calls, such as `ray.init`, that put their own handler in place of the program's."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and current_thread() is main_thread():
            signal.signal(signal.SIGTERM, handler)
