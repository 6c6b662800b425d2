"""A remote file that is read as a stream, by ranges that grow while it is read in order."""

import io
from typing import Any

from jaxlm.data.remote.store import Store

SMALLEST_READ = 2**16
LARGEST_READ = 2**24


class Stream(io.RawIOBase):
    def __init__(self, store: Store, url: str, size: int) -> None:
        self.store = store
        self.url = url
        self.size = size
        self.position = 0
        self.block = memoryview(b"")
        self.block_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = int(offset) + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        if not 0 <= self.position - self.block_start < len(self.block):
            goes_on = self.position == self.block_start + len(self.block)
            count = max(min(4 * len(self.block) * goes_on, LARGEST_READ), len(buffer), SMALLEST_READ)
            stop = min(self.position + count, self.size)
            self.block = memoryview(self.store.read_range(self.url, self.position, stop, self.size))
            self.block_start = self.position
        part = self.block[self.position - self.block_start :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(part)] = part
        self.position += len(part)
        return len(part)
