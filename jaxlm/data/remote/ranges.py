"""Reads parts of a remote file. Indices and checksums are read again and again, so their pages are kept in memory."""

import functools

from jaxlm.data.remote.path import RemotePath
from jaxlm.data.remote.store import Status, Store

PAGE = 2**14  # as checksums, it covers 16 MiB of tokens
KEPT_PAGES = 2**14  # 256 MiB


@functools.lru_cache(KEPT_PAGES)
def page(store: Store, url: str, status: Status, number: int) -> bytes:
    return store.read_range(url, number * PAGE, min((number + 1) * PAGE, status.st_size), status.st_size)


class RemoteBytes:
    def __init__(self, path: RemotePath, status: Status, is_table: bool) -> None:
        self.store = path.store
        self.url = str(path)
        self.status = status
        self.is_table = is_table and status.version is not None

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.status.st_size)
        if start >= stop:
            return b""
        if not self.is_table or stop - start > PAGE:
            return self.store.read_range(self.url, start, stop, self.status.st_size)
        pages = [page(self.store, self.url, self.status, n) for n in range(start // PAGE, (stop - 1) // PAGE + 1)]
        return b"".join(pages)[start % PAGE :][: stop - start]
