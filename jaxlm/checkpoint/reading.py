"""Reads a checkpoint that a live run may prune at any moment.

The reader opens all the files first. A deleted file lives on while it is open, so the reader keeps one whole step
however long it takes, needs no right to write, and leaves nothing for the run to clear up.
"""

import contextlib
import os
import resource
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from jaxlm.base.errors import DataError, RunError
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.integrity import (
    SIGNS_OF_DAMAGE,
    Damaged,
    check_digests,
    digests,
    is_optimizers,
    read_manifest,
    read_manifest_once,
    steps_in,
    unreadable,
)
from jaxlm.cluster.peers import Peers

Result = TypeVar("Result")

MOST_TRIES = 10

_verified: set[tuple[object, ...]] = set()


def allow_open_files(count: int) -> None:
    """The usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 512:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 4 * count + 1024, hard))


class Pruned(RunError):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__(
            f"The run deleted {checkpoint} while it was being read. Run the same command again. If that recurs, as it "
            "may over NFS, raise the run's checkpoint.keep."
        )


class OpenCheckpoint:
    """Holds a checkpoint's files open for as long as it lives. With `peers`, every process makes the same calls."""

    def __init__(self, path: Path, peers: Peers | None = None, weights_only: bool = True) -> None:
        self.path = path
        self.peers = peers or Peers()
        try:
            self.manifest = read_manifest_once(path, self.peers)
        except Damaged:
            if not self.peers.first(path.exists):
                raise Pruned(path) from None
            raise
        listed = self.manifest["files"]
        self.files = {name: digest for name, digest in listed.items() if not (weights_only and is_optimizers(name))}
        self.descriptors: dict[str, int] = {}
        weakref.finalize(self, close_all, self.descriptors)
        self.open_files()

    def open_files(self) -> None:
        allow_open_files(len(self.files))
        for name in self.files:
            try:
                self.descriptors[name] = os.open(self.path / name, os.O_RDONLY)
            except OSError as error:
                if error.errno not in SIGNS_OF_DAMAGE and not self.is_replaced():  # verifying names a missing one
                    raise unreadable(self.path, name, error) from error
        counts = set(self.peers.all_gather(len(self.descriptors)))
        if len(counts) > 1 or (counts != {len(self.files)} and self.peers.first(self.is_replaced)):
            raise Pruned(self.path)

    def close(self) -> None:
        close_all(self.descriptors)
        self.descriptors.clear()

    def is_replaced(self) -> bool:
        """Whether the run has since deleted it, dropped its optimizer, or saved that step anew."""
        try:
            return read_manifest(self.path)["checksum"] != self.manifest["checksum"]
        except Damaged:
            return not self.path.exists()

    @contextlib.contextmanager
    def as_folder(self) -> Iterator[Path]:
        """A folder of links to the open files, since Orbax reads by path."""
        with tempfile.TemporaryDirectory(prefix="jaxlm-") as folder:
            for name, descriptor in self.descriptors.items():
                link = Path(folder, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(f"/dev/fd/{descriptor}")
            yield Path(folder)

    def verify(self) -> None:
        with self.as_folder() as folder:
            found = digests(folder, self.files, self.peers)
        try:
            check_digests(self.path, found, self.files)
        except DataError:
            if self.peers.first(self.is_replaced):  # NFS keeps no file open for another host
                raise Pruned(self.path) from None
            raise

    def verify_once(self) -> None:
        """Reading all the files takes a while, so those that have not changed are not read again."""
        stamps = []
        for descriptor in self.descriptors.values():
            with contextlib.suppress(OSError):  # verifying tells
                status = os.fstat(descriptor)
                # Deleting a file changes its ctime too.
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
        state = (self.manifest["checksum"], *stamps)
        if not all(self.peers.all_gather(state in _verified)):
            self.verify()
            _verified.add(state)


def close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        with contextlib.suppress(OSError):
            os.close(descriptor)


def again_if_pruned(read: Callable[[], Result]) -> Result:
    for _ in range(MOST_TRIES - 1):
        with contextlib.suppress(Pruned):
            return read()
    return read()


def newest_good(workdir: Path, peers: Peers | None = None, weights_only: bool = True) -> OpenCheckpoint:
    """The run's newest checkpoint whose weights, or all whose files, are whole. All processes get the same one."""
    peers = peers or Peers()
    folder = workdir / "checkpoints"

    def search() -> OpenCheckpoint:
        steps = peers.first(lambda: steps_in(folder))
        for step in reversed(steps):
            try:
                checkpoint = OpenCheckpoint(folder / str(step), peers, weights_only)
                checkpoint.verify_once()
                return checkpoint
            except Damaged as error:
                warn_once(str(error))
        wanted = "good checkpoint" if steps else "checkpoint"
        raise DataError(f"The run {workdir} has no {wanted}. Train it until it has saved one.")

    return again_if_pruned(search)
