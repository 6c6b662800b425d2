"""Reads parts of local files, with a bound on how many are open."""

import os
import resource
import threading
import weakref
from pathlib import Path

from jaxlm.base.errors import DataError

MOST_OPEN = 512

_holders = weakref.WeakKeyDictionary["LocalBytes", None]()  # the earliest first
_lock = threading.Lock()


def most_open() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MOST_OPEN if limit < 0 else min(MOST_OPEN, limit // 4)


class Descriptor:
    """It is closed when its last reader lets go of it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class LocalBytes:
    """While it is open it stays the same file, even if another takes its name. Opened again, it must be unchanged."""

    def __init__(self, path: Path, status: os.stat_result | None) -> None:
        """With a `status`, the file is opened when it is first read."""
        self.path = os.fspath(path.absolute())
        self.descriptor: Descriptor | None = None
        self.status = status or os.fstat(self.hold(Descriptor(path)).number)

    def hold(self, descriptor: Descriptor) -> Descriptor:
        with _lock:
            self.descriptor = descriptor
            _holders[self] = None
            while len(_holders) > most_open():
                earliest = next(iter(_holders))
                del _holders[earliest]
                if earliest.descriptor and os.fstat(earliest.descriptor.number).st_nlink:  # or it has no name left
                    earliest.descriptor = None
        return descriptor

    def reopen(self) -> Descriptor:
        descriptor = Descriptor(Path(self.path))
        now = os.fstat(descriptor.number)
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise DataError(f"{self.path} has changed since the run began. Restore it, and start the run again.")
        return self.hold(descriptor)

    def read(self, start: int, stop: int) -> bytes:
        descriptor = self.descriptor or self.reopen()
        return os.pread(descriptor.number, stop - start, start)
