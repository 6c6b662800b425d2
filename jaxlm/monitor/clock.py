"""Where a run's time went. Each moment of each of its processes counts towards exactly one part."""

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxlm.base.paths import write_whole
from jaxlm.monitor.console import duration

FILE_NAME = "time.json"
FORMAT = 1
PARTS = ("start_up", "compile", "data_wait", "steps", "evaluation", "saving", "lost")
REDONE = ("data_wait", "steps", "evaluation")  # what going back to a checkpoint loses
WRITTEN_EVERY = 5.0  # seconds
MARKS_KEPT = 1000  # checkpoints
# The share of the training time past which a part holds the devices back, and the way out.
LIMITS = {
    "data_wait": (0.05, "Put the data on a local disk, or give the host more cores."),
    "evaluation": (
        0.2,
        "Raise eval.every, or lower eval.batches, eval.tokens or eval.limit. Your own hooks count here too.",
    ),
}
NOTICEABLE = 10.0  # seconds

log = logging.getLogger("jaxlm")


def time_when_ready(result: jax.Array) -> float:
    result.block_until_ready()
    return time.monotonic()


class Clock:
    def __init__(self, began: float) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.marks: dict[str, list[float]] = {}  # the seconds of each part in REDONE, at each saved step
        self.part = "start_up"
        self.since = began
        self.written = began
        self.file: Path | None = None
        self.watcher = ThreadPoolExecutor(1)
        self.step_done = Future[float]()
        self.step_done.set_result(began)

    def open(self, workdir: Path) -> None:
        """Goes on from what earlier starts have recorded."""
        self.file = workdir / FILE_NAME
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            before = json.loads(self.file.read_bytes())
            seconds = {part: x + before["seconds"][part] for part, x in self.seconds.items()}
            self.marks = before["marks"]
            self.seconds = seconds

    def switch(self, part: str) -> None:
        now = time.monotonic()
        self.seconds[self.part] += now - self.since
        self.part = part
        self.since = now

    @contextlib.contextmanager
    def counting(self, part: str) -> Iterator[None]:
        before = self.part
        self.switch(part)
        try:
            yield
        finally:
            self.switch(before)

    def saved(self, step: int) -> None:
        self.marks[str(step)] = [self.seconds[part] for part in REDONE]
        self.marks = dict(list(self.marks.items())[-MARKS_KEPT:])
        self.write()

    def back_to(self, step: int) -> None:
        """What was done since that step's checkpoint is lost."""
        self.switch(self.part)
        unmarked = [] if step else [0.0] * len(REDONE)
        for part, then in zip(REDONE, self.marks.get(str(step), unmarked), strict=False):
            self.seconds["lost"] += self.seconds[part] - then
            self.seconds[part] = then
        self.marks = {key: mark for key, mark in self.marks.items() if int(key) <= step}

    def dispatched(self, result: jax.Array) -> None:
        """A thread notes when the devices finish this step."""
        self.step_done = self.watcher.submit(time_when_ready, result)
        if time.monotonic() - self.written > WRITTEN_EVERY:
            self.write()

    def devices_idle_for(self) -> float:
        """The seconds since they finished the latest step, or 0 if they have not."""
        if not self.step_done.done() or self.step_done.exception():
            return 0.0
        return time.monotonic() - self.step_done.result()

    def waiting_for(self, batches: Iterable[Any]) -> Iterator[Any]:
        """A wait for data counts only from when the devices have nothing left to do."""
        self.switch("steps")
        asked = time.monotonic()
        for batch in batches:
            self.switch("steps")
            idle = min(self.since - asked, self.devices_idle_for())
            self.seconds["steps"] -= idle
            self.seconds["data_wait"] += idle
            yield batch
            asked = time.monotonic()

    def write(self) -> None:
        """A full disk is for the log and the checkpoints to report."""
        self.switch(self.part)
        self.written = self.since
        with contextlib.suppress(OSError):
            if self.file:
                write_whole(self.file, json.dumps({"format": FORMAT, "seconds": self.seconds, "marks": self.marks}))

    def close(self) -> None:
        self.write()
        self.watcher.shutdown(wait=False)

    def log_summary(self) -> None:
        total = sum(self.seconds.values())
        training = sum(self.seconds[part] for part in REDONE)
        parts = (f"{part.replace('_', ' ')} {duration(x)} ({x / total:.0%})" for part, x in self.seconds.items())
        log.info(f"Time so far: {duration(total)}, of which {', '.join(parts)}.")
        for part, (share, way_out) in LIMITS.items():
            if self.seconds[part] > max(share * training, NOTICEABLE):
                log.warning(
                    f"{self.seconds[part] / training:.0%} of the training time was {part.replace('_', ' ')}. {way_out}"
                )
