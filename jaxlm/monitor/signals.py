"""Turns a request to stop into a flag that the loop reads between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Interrupted(SystemExit):
    """A signal stopped the run, and a checkpoint is saved. The status is EX_TEMPFAIL: run it again."""

    def __init__(self) -> None:
        super().__init__(75)


@contextlib.contextmanager
def stop_requests() -> Iterator[list[str]]:
    """The names of the signals received so far. A second Ctrl-C ends the run at once."""
    received: list[str] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and "SIGINT" in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number).name)

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOP_SIGNALS} if on_main_thread else {}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
