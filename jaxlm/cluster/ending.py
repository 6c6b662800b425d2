"""Ends all of a run's processes when one of them fails, dies or stalls: each with the cause, and the same status.

The process that notices raises an alarm. Every process has a thread that waits for one, and answers it. Who does not
answer is dead or frozen, which is often the true cause of another's error.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from jaxlm.base.errors import printable, some
from jaxlm.base.threads import in_background

if TYPE_CHECKING:  # commands that only read files import this, and no JAX
    from jaxlm.cluster.runtime import Runtime

ANSWER_SECONDS = 3.0
LIVENESS_SECONDS = 1.0  # between two questions about who is alive
LEAVING_SECONDS = 0.3
POLL_SECONDS = 0.05
SHOWN_CALLS = 8


class Alarm(NamedTuple):
    cause: str
    status: int = 1
    is_stall: bool = False


class Ending:
    """Until `start`, it ends a process on its own. `position` grows as a process gets on with the run."""

    def __init__(self, position: Callable[[], list[int]]) -> None:
        self.runtime: Runtime | None = None
        self.position = position
        self.main_thread = threading.get_ident()
        self.before_exit: Callable[[int], object] = lambda _status: None
        self.details = ""  # of its own failure, to show unless another's death explains it
        self.verdict: Alarm | None = None
        self.is_alarmed = threading.Event()
        self.is_parting = threading.Event()
        self.exiting = threading.Lock()
        self.threads: list[futures.Future[None]] = []

    def start(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.threads = [in_background(lambda: self.listen(runtime)), in_background(lambda: self.watch(runtime))]

    def end_all(self, alarm: Alarm, details: str = "") -> NoReturn:
        """From any thread, since the main one may be waiting in a collective. The first alarm is the one told."""
        if not self.is_alarmed.is_set():  # after that, a failure here comes from the others' leaving
            self.details = self.details or details
        runtime = self.runtime
        if runtime is None:
            self.exit(alarm)
        in_background(lambda: runtime.set_if_unset("alarm", alarm))
        if self.is_alarmed.wait(ANSWER_SECONDS):
            time.sleep(3 * ANSWER_SECONDS)  # `listen` ends the process before that
        elif alarm.status != os.EX_TEMPFAIL and runtime.index > 0:  # the service is in process 0
            self.details = ""
            alarm = silence(runtime, [0])
        self.exit(self.verdict or alarm)

    def aborted(self) -> NoReturn:
        if self.verdict:  # process 0 has left before this one
            self.exit(self.verdict)
        if self.runtime is None:
            self.exit(Alarm("JAX could not join the other processes, as it has said above. Check --num_processes."))
        self.end_all(Alarm(f"{self.runtime.name(self.runtime.index)} was aborted. Its own log says why."))

    def listen(self, runtime: "Runtime") -> None:
        raised = runtime.wait_for("alarm")
        if raised is None:
            return
        self.verdict = Alarm(*raised)
        self.is_alarmed.set()
        with contextlib.suppress(RuntimeError):  # the service has gone meanwhile
            runtime.set(f"answers/{runtime.index}", self.position())
            positions = await_keys(runtime, "answers", runtime.everyone)
            self.verdict = self.diagnose(runtime, self.verdict, positions)
            runtime.set(f"leaving/{runtime.index}", True)
            if runtime.index == 0:  # JAX aborts those that outlive it
                await_keys(runtime, "leaving", positions)
                time.sleep(LEAVING_SECONDS)
        self.exit(self.verdict)

    def diagnose(self, runtime: "Runtime", alarm: Alarm, positions: Mapping[int, list[int]]) -> Alarm:
        silent = [index for index in runtime.everyone if index not in positions]
        if alarm.is_stall:
            least = min(positions.values())
            behind = silent or [index for index in runtime.everyone if positions[index] == least]
            if behind != runtime.everyone:
                return alarm._replace(cause=f"{alarm.cause} {some(map(runtime.name, behind))} fell behind.")
        elif silent and alarm.status != os.EX_TEMPFAIL:
            self.details = ""
            found = silence(runtime, silent)
            return found if found == alarm else Alarm(f"{found.cause}\nIt showed as: {alarm.cause}")
        return alarm

    def watch(self, runtime: "Runtime") -> None:
        """Asks who is alive. Each round waits for all who are, so process 0 says which one is the last."""
        number = 0
        while runtime.get("last_round") != number:
            self.is_parting.wait(LIVENESS_SECONDS)
            number += 1
            if runtime.index == 0 and self.is_parting.is_set():
                runtime.set("last_round", number)
            asking = in_background(runtime.live_processes)
            while not futures.wait([asking], LIVENESS_SECONDS).done:
                if runtime.has_lost_connection() and not self.is_parting.is_set():  # no need to await the time-out
                    self.end_all(Alarm("A process has hung up on the coordinator."))
            lost = sorted(set(runtime.everyone) - set(asking.result()))
            if lost:
                self.end_all(silence(runtime, lost))

    def part(self, runtime: "Runtime") -> None:
        """The end of a run in which nothing went wrong. All the processes have come to it."""
        self.is_parting.set()
        listening, watching = self.threads
        watching.result()
        runtime.set_if_unset("alarm", None)
        listening.result()
        runtime.leave()

    def exit(self, alarm: Alarm) -> NoReturn:
        self.exiting.acquire()
        with contextlib.suppress(Exception):
            in_background(lambda: self.before_exit(alarm.status)).result(ANSWER_SECONDS)
        if alarm.is_stall:
            calls = traceback.format_stack(sys._current_frames().get(self.main_thread), limit=SHOWN_CALLS)
            self.details = f"This process waits here:\n{''.join(calls)}"
        opening = "" if alarm.status == os.EX_TEMPFAIL else "Error: "
        say_and_exit(f"{self.details}{opening}{alarm.cause}", alarm.status)


def silence(runtime: "Runtime", indices: Iterable[int]) -> Alarm:
    return Alarm(
        f"{some(map(runtime.name, indices))} has died, or is frozen or cut off (cluster.peer_timeout is "
        f"{runtime.peer_timeout:g} s). Its own log may say why."
    )


def await_keys(runtime: "Runtime", folder: str, indices: Iterable[int]) -> dict[int, Any]:
    deadline = time.monotonic() + ANSWER_SECONDS
    while True:
        found = runtime.by_process(folder)
        if found.keys() >= set(indices) or time.monotonic() > deadline:
            return found
        time.sleep(POLL_SECONDS)


def say_and_exit(text: str, status: int) -> NoReturn:
    def say() -> None:
        with contextlib.suppress(OSError, ValueError):
            (sys.__stdout__ or sys.stdout).flush()
        os.write(2, f"{printable(text)}\n".encode(errors="replace"))  # lm-eval runs with `sys.stderr` redirected

    with contextlib.suppress(Exception):
        in_background(say).result(ANSWER_SECONDS)  # the console may be what hangs
    os._exit(status)
