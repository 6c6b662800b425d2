"""Arrays in files, read a slice at a time, and checked at each read against the file's checksums.

They are not memory-mapped: a map answers a storage fault, or a file that was cut, with SIGBUS.

A file's checksums are its running CRC-32 at the start and after each block. So one call checks any run of blocks.
"""

import bisect
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.remote.ranges import RemoteBytes
from jaxlm.data.store.descriptors import LocalBytes

BLOCK = 4096  # bytes; the system reads no less anyway
CHECKSUM = struct.Struct("<I")
CHUNK = 2**22  # bytes at a time, when a whole file is read
PAGE = 256  # entries that are read together when one of them is asked for
TABLES = (".idx", ".sums")
COPY_OR_PREPARE = "Copy it again, or run jaxlm prepare again with --overwrite."


def checksums_size(size: int) -> int:
    return CHECKSUM.size * (1 - (-size // BLOCK))


class StoredFile:
    """Given its `status`, it is not touched until it is read."""

    def __init__(self, path: Path, status: Any = None) -> None:
        self.path = path
        self.source: LocalBytes | RemoteBytes
        try:
            if isinstance(path, RemotePath):
                self.source = RemoteBytes(path, status or path.stat(), path.suffix.lower() in TABLES)
            else:
                self.source = LocalBytes(path, status)
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from None
        self.size = self.source.status.st_size
        self.modified = self.source.status.st_mtime_ns
        self.first_check: Callable[[], None] | None = None  # of the checksums themselves, before any is trusted
        self.checksums: StoredFile | None = None
        self.checksums_at = 0  # where in that file this one's begin

    def read_unchecked(self, start: int, stop: int) -> bytes:
        try:
            data = self.source.read(start, stop)
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}.") from None
        if len(data) == stop - start:
            return data
        if not data:
            raise DataError(f"{self.path} is cut short: it has no byte {start:,}. {COPY_OR_PREPARE}")
        return data + self.read_unchecked(start + len(data), stop)  # one call gives at most 2 GiB

    def read(self, start: int, stop: int) -> memoryview:
        if self.checksums is None:
            return memoryview(self.read_unchecked(start, stop))
        if check := self.checksums.first_check:
            check()
            self.checksums.first_check = None
        first = start // BLOCK
        last = -(-stop // BLOCK)
        begin = first * BLOCK
        data = self.read_unchecked(begin, min(last * BLOCK, self.size))
        sums = self.checksums.read_unchecked(self.checksums_at + 4 * first, self.checksums_at + 4 * last + 4)
        if zlib.crc32(data, int.from_bytes(sums[:4], "little")) != int.from_bytes(sums[-4:], "little"):
            raise DataError(
                f"{self.path} is damaged: bytes {begin:,} to {begin + len(data):,} do not match their checksum in "
                f"{self.checksums.path}. {COPY_OR_PREPARE}"
            )
        return memoryview(data)[start - begin : stop - begin]

    def chunks(self) -> Iterator[memoryview]:
        return (self.read(start, min(start + CHUNK, self.size)) for start in range(0, self.size, CHUNK))

    def running_checksums(self) -> Iterator[np.ndarray]:
        crc = 0
        yield np.zeros(1, "<u4")
        for chunk in self.chunks():
            sums = []
            for start in range(0, len(chunk), BLOCK):
                crc = zlib.crc32(chunk[start : start + BLOCK], crc)
                sums.append(crc)
            yield np.array(sums, "<u4")


class StoredArray:
    """`count` entries from byte `offset` on. A slice is a NumPy array, and an entry is an int."""

    def __init__(self, file: StoredFile, dtype: Any, count: int | None = None, offset: int = 0) -> None:
        self.file = file
        self.dtype = np.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        self.count = file.size // self.itemsize if count is None else count
        self.offset = offset
        self.repair: Callable[[slice], StoredFile] | None = None  # gives a file in which that slice is sound
        self.last_page = (-1, list[int]())
        self.page_starts = dict[int, int]()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, entries: slice) -> np.ndarray:
        start, stop, _ = entries.indices(self.count)
        span = (self.offset + start * self.itemsize, self.offset + max(start, stop) * self.itemsize)
        try:
            return np.frombuffer(self.file.read(*span), self.dtype)
        except DataError:
            if self.repair is None:
                raise
        self.file = self.repair(entries)
        return np.frombuffer(self.file.read(*span), self.dtype)

    def page(self, number: int) -> list[int]:
        last = self.last_page  # another thread may replace it
        if last[0] != number:
            last = (number, self[number * PAGE : (number + 1) * PAGE].tolist())
            self.last_page = last
        return last[1]

    def item(self, entry: int) -> int:
        number, place = divmod(entry + self.count if entry < 0 else entry, PAGE)
        return self.page(number)[place]

    def page_start(self, number: int) -> int:
        if number not in self.page_starts:
            self.page_starts[number] = self.page(number)[0]
        return self.page_starts[number]

    def searchsorted(self, value: int, side: Literal["left", "right"] = "left") -> int:
        """As NumPy's. Once the first entries of the pages are known, it reads one page."""
        search = bisect.bisect_left if side == "left" else bisect.bisect_right
        number = max(search(range(-(-self.count // PAGE)), value, key=self.page_start) - 1, 0)
        return number * PAGE + search(self.page(number), value)
