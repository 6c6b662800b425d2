"""Ends a run that has stopped getting on, as in a collective or a read that never returns. One process has it too."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Iterator

import jax
import psutil

from jaxlm.base.heartbeat import heartbeat, latest_heartbeat
from jaxlm.cluster.compiling import is_compiling
from jaxlm.cluster.ending import ANSWER_SECONDS, Alarm
from jaxlm.cluster.peers import Peers

LONGEST_TICK = 5.0  # seconds
BUSY_CPU_SHARE = 0.05
BUSY_BYTES_PER_SECOND = 100_000


def work_done() -> float:
    """By this process and its children, in seconds that they would take at the least pace that counts as busy."""
    process = psutil.Process()
    cpu_seconds = time.process_time() - time.thread_time()  # the caller's own looking is no work
    written = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # it has ended, or the system lacks a count
            cpu_seconds += sum(each.cpu_times()[:4]) if each is not process else 0
            written += each.io_counters().write_chars
    return cpu_seconds / BUSY_CPU_SHARE + written / BUSY_BYTES_PER_SECOND


class Watchdog:
    """Among the steps only a `heartbeat` or a compile is progress, since a collective that hangs keeps a core busy.

    Before and after them, where a download may take an hour, any work is. Progress in one process counts for all, as
    the others may be waiting for it.
    """

    def __init__(self, peers: Peers, timeout: float) -> None:
        self.peers = peers
        self.timeout = timeout
        self.tick = min(timeout / 5, LONGEST_TICK)
        self.is_strict = False
        self.closing = threading.Event()

    @contextlib.contextmanager
    def strict(self) -> Iterator[None]:
        heartbeat()
        self.is_strict = True
        try:
            yield
        finally:
            self.is_strict = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.set_backstop()
        thread = threading.Thread(target=self.watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.closing.set()
            thread.join(ANSWER_SECONDS)
            faulthandler.cancel_dump_traceback_later()

    def watch(self) -> None:
        beat = latest_heartbeat()
        work = work_done()
        shared = None
        idle_ticks = 0  # not a time, so that a process that was suspended is not taken for stalled
        while idle_ticks * self.tick < self.timeout:
            self.set_backstop()
            if self.closing.wait(self.tick):
                return
            before = beat, work, shared
            beat = latest_heartbeat()
            has_moved = beat != before[0]
            if not has_moved:  # it reads a file for each process of the host
                work = work_done()
                has_moved = work - before[1] > self.tick and (is_compiling() or not self.is_strict)
            shared = self.share(has_moved)
            idle_ticks = 0 if has_moved or shared != before[2] else idle_ticks + 1
        cause = f"The run has made no progress for {self.timeout:g} s (cluster.stall_timeout)."
        self.peers.ending.end_all(Alarm(cause, is_stall=True))

    def set_backstop(self) -> None:
        """A read of a mapped file may hang with Python's lock held. This timer needs none, and exits with 1."""
        if not os.isatty(0):  # it would also go off after a long Ctrl-Z
            faulthandler.dump_traceback_later(self.timeout + self.tick + 4 * ANSWER_SECONDS, exit=True, file=2)

    def share(self, has_moved: bool) -> object:
        """A value that changes whenever any process has made progress."""
        runtime = self.peers.runtime
        if runtime is None:
            return None
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the service is gone, and JAX is about to abort
            if has_moved:
                runtime.set("progress", [runtime.index, time.time()])
            return runtime.get("progress")
        return None
