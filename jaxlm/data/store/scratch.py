"""Chooses one of the processes that want the same output to make it, with no lock: many cluster file systems have none.

Each builder works in a folder that bears its own name, inside `.NAME.partial`, and writes a heartbeat there. The others
wait. One of them takes over the work of a builder that has stopped, by renaming its folder, which only one can do.
All this only saves work: if two do build at once, each has its own files, and they make the same bytes.
"""

import contextlib
import hashlib
import logging
import os
import random
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from jaxlm.base.heartbeat import heartbeat

log = logging.getLogger("jaxlm")

HEARTBEAT_SECONDS = 1.0
DEAD_AFTER = 30.0  # seconds with no new heartbeat, by the waiter's own clock, since those of two hosts may differ
LONGEST_PAUSE = 2.0  # seconds between two looks
PROGRESS = "progress.json"  # a folder that has this holds work worth keeping
IDLE = "idle"  # begins the name of a folder that its builder has left


def pid_space() -> str:
    """Tells apart hosts, and containers that share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    parts = (socket.gethostname(), namespace.readlink() if namespace.is_symlink() else None)
    return hashlib.sha256(str(parts).encode()).hexdigest()[:12]


def has_ended(builder: Path) -> bool:
    """Whether that is known with no wait."""
    space, _, rest = builder.name.partition("-")
    if space != pid_space():
        return space == IDLE
    try:
        return psutil.Process(int(rest.partition("-")[0])).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def content_of(file: Path) -> bytes:
    """It tells of a change better than the file's times, which NFS serves from a cache."""
    with contextlib.suppress(OSError):
        return file.read_bytes()
    return b""


class Scratch:
    """This process's folder for the work on `prefix`."""

    def __init__(self, prefix: Path) -> None:
        self.shared = prefix.with_name(f".{prefix.name}.partial")
        self.folder = self.shared / f"{pid_space()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"
        self.patience = DEAD_AFTER

    def other_builders(self) -> list[Path]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.shared) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_dir() and entry.name != self.folder.name)
        return []

    def claim(self) -> bool:
        """Whether the work is now this process's. If not, it has waited for another, who may have done it."""
        self.shared.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.shared.mkdir()
        builders = self.other_builders()
        with contextlib.suppress(FileNotFoundError):  # another was quicker, or has just cleared up
            if builders:
                return self.take_over(builders[0])
            self.folder.mkdir()
            if not self.other_builders():
                return True
            self.folder.rmdir()
        time.sleep(random.uniform(0, 0.2))  # so that those who met do not meet again
        return False

    def take_over(self, builder: Path) -> bool:
        """Waits until that builder has finished or stopped, and takes its folder if it is still there."""
        began = heard_at = time.monotonic()
        heard = content_of(builder / "heartbeat")
        progress = content_of(builder / PROGRESS)
        has_said = False
        while not has_ended(builder) and time.monotonic() - heard_at < self.patience:
            time.sleep(min(0.02 + (time.monotonic() - began) / 10, LONGEST_PAUSE))
            if builder not in self.other_builders():
                return False
            beat = content_of(builder / "heartbeat")
            if beat != heard:
                heard = beat
                heard_at = time.monotonic()
            before = progress
            progress = content_of(builder / PROGRESS)
            if progress != before:
                heartbeat()  # for this run's watchdog, since the builder may be another run's
            if not has_said and time.monotonic() - began > 5:
                log.warning(f"Waiting for another process, which is at work in {builder}.")
                has_said = True
        builder.rename(self.folder)
        return True

    def was_taken(self) -> bool:
        """Whether another took this process for dead. It then waits longer, lest two trade the work for ever."""
        if self.folder.exists():
            return False
        self.patience *= 2
        return True

    def beat(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self.folder / "heartbeat").write_text(uuid.uuid4().hex)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        stopped = threading.Event()
        heart = threading.Thread(target=self.beat, args=(stopped,), daemon=True)
        heart.start()
        try:
            yield
        finally:
            stopped.set()
            heart.join()
            with contextlib.suppress(OSError):
                self.leave()

    def leave(self) -> None:
        if (self.folder / PROGRESS).exists():
            self.folder.rename(self.shared / f"{IDLE}-{uuid.uuid4().hex}")
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        self.shared.rmdir()  # unless another builder is in it
