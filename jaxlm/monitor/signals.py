"""Turns a signal into a request to stop, which the loop reads between steps.

Before the first step there is nothing to save, so the run ends at once: the command exits, and a library call raises.
This file is loaded before any other of a training command's, and must stay quick to import.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxlm.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGINT)
EARLY_STOP = "was asked to stop before its first step. Run the same command again."
RETRY_SECONDS = 0.05
SHOW_CURSOR = "\x1b[?25h\n"


def exit_at_once() -> None:
    """A start may be killed at any moment, so there is nothing to clean up but the cursor that a progress bar hides."""
    with contextlib.suppress(OSError):
        os.write(2, f"{SHOW_CURSOR if os.isatty(2) else ''}The run {EARLY_STOP}\n".encode())
    os._exit(os.EX_TEMPFAIL)


class StopRequests:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.received: list[str] = []
        self.can_wait = False  # before the first step there is nothing to save
        self.exit_early: Callable[[], object] = exit_at_once  # how the command ends until then

    def note(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if name not in self.received:
            self.received.append(name)
        elif number == signal.SIGINT:  # a second Ctrl-C ends the run at once
            raise KeyboardInterrupt


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under nohup, stays so."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    before = {number: each for number, each in handlers.items() if each != signal.SIG_IGN}

    def restore() -> None:
        while before:
            number, each = before.popitem()
            signal.signal(number, signal.SIG_DFL if each is None else each)

    def restore_in_child() -> None:
        """The signals of a worker that a user's code forks are not the run's."""
        if before:
            signal.set_wakeup_fd(-1)
            restore()

    os.register_at_fork(after_in_child=restore_in_child)
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        restore()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def command_stop_requests() -> Iterator[StopRequests]:
    """For the command. During the start-up, a thread ends the process on a signal.

    A handler could not: Python runs none during a compile, and the code that it interrupts may swallow what it raises.
    """
    requests = StopRequests()
    if not is_main_thread():
        yield requests
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def watch() -> None:
        for (number,) in iter(lambda: os.read(reading, 1), b"\0"):
            if number in STOP_SIGNALS and not requests.can_wait:
                requests.exit_early()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    wakeup_before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    with handling_signals(requests.note):
        try:
            yield requests
        finally:
            signal.set_wakeup_fd(wakeup_before)
            os.write(writing, b"\0")
            watcher.join()
            os.close(reading)
            os.close(writing)


def ignore_stop_signals() -> None:
    """For a process whose run has ended, and which must keep its status while Python shuts down."""
    for number in set(STOP_SIGNALS) - {signal.SIGINT}:
        signal.signal(number, signal.SIG_IGN)


def imports_under_way(frame: FrameType | None) -> int:
    names = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)] if frame else []
    return names.count("_find_and_load")


def is_unwinding() -> bool:
    """Whether the code that runs now cleans up after `Interrupted`."""
    error = sys.exception()
    while error and not isinstance(error, Interrupted):
        error = error.__context__
    return error is not None


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequests]:
    """For a library call. During the start-up, a signal raises `Interrupted`, again and again until that gets through.

    It waits for an import to end, since half of a module would break the caller's next try.
    """
    requests = StopRequests()
    if not is_main_thread():
        yield requests
        return
    callers_imports = imports_under_way(sys._getframe())
    report_unraisable = sys.unraisablehook
    has_ended = threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        requests.note(number, frame)
        if not (requests.can_wait or is_unwinding() or imports_under_way(frame) > callers_imports):
            raise Interrupted

    def repeat() -> None:
        numbers = [number for number in STOP_SIGNALS if number != signal.SIGINT]
        while not (has_ended.wait(RETRY_SECONDS) or requests.can_wait):
            handled = [number for number in numbers if signal.getsignal(number) is interrupt]
            if requests.received and handled:
                signal.pthread_kill(threading.main_thread().ident or 0, handled[0])

    def report_others(unraisable: Any) -> None:
        """Python prints what a `__del__` or a weak reference's callback raises."""
        if not isinstance(unraisable.exc_value, Interrupted):
            report_unraisable(unraisable)

    repeater = threading.Thread(target=repeat, daemon=True)
    repeater.start()
    with handling_signals(interrupt):
        try:
            sys.unraisablehook = report_others
            yield requests
        except Exception:  # a library may have turned it into an error of its own
            if requests.can_wait or not requests.received:
                raise
            raise Interrupted from None
        finally:
            requests.can_wait = True
            has_ended.set()
            repeater.join()
            sys.unraisablehook = report_unraisable
