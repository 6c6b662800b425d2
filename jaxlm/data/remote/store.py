"""One protocol's file system. What it has said of files and folders is kept until `forget_listings`."""

import collections
import contextlib
import datetime
import functools
import re
import stat
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from jaxlm.base.errors import DataError
from jaxlm.base.log import warn_once
from jaxlm.base.secrets import without_keys
from jaxlm.data.remote.retries import Denied, Result, StoreError, Waiter
from jaxlm.data.remote.s3 import S3Ranges

CONNECTIONS = 128
ANSWER_SECONDS = 10.0  # for a read, and then as long as its bytes take at the slowest rate
SLOWEST_RATE = 100_000
WHOLE_COPIES = 16  # of the files of a server that has no ranges
EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified")
TIME_KEYS = ("LastModified", "mtime", "created")


class Status(NamedTuple):
    """As much of `os.stat_result` as a store knows."""

    st_mode: int
    st_size: int = 0
    st_mtime_ns: int = 0
    version: str | None = None  # changes with the content
    st_dev: int = 0
    st_ino: int = 0


FOLDER = Status(stat.S_IFDIR)
Listing = dict[str, Status | None]  # None: a web page links to it, and says no more


def status_of(info: Mapping[str, Any]) -> Status:
    is_index_page = info.get("mimetype") == "text/html" and not info["name"].endswith((".html", ".htm"))
    if info["type"] == "directory" or is_index_page:
        return FOLDER
    time = next((info[key] for key in TIME_KEYS if info.get(key)), 0)
    seconds = time.timestamp() if isinstance(time, datetime.datetime) else time if isinstance(time, float) else 0
    version = next((str(info[key]) for key in VERSION_KEYS if info.get(key)), str(seconds) if seconds else None)
    return Status(stat.S_IFREG, info["size"], round(seconds * 1e9), version)


def file_system(protocol: str) -> Any:
    """With the user's own settings for fsspec, which win."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol == "s3":  # botocore's own retries would hide an outage for minutes
        ours = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    if protocol in ("http", "https"):  # for proxies and ~/.netrc
        options["client_kwargs"] = {"trust_env": True} | fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError, TypeError) as error:
        is_missing = isinstance(error, ImportError) and protocol in EXTRAS
        fix = f'In a checkout, run: pip install ".[{EXTRAS[protocol]}]"' if is_missing else without_keys(str(error))
        raise DataError(f"Paths that begin with {protocol}:// cannot be opened. {fix}") from None


class Store:
    def __init__(self, protocol: str) -> None:
        self.fs = file_system(protocol)
        self.ranges = S3Ranges(self.fs) if protocol == "s3" else self.fs
        self.is_web = protocol in ("http", "https")
        self.is_hub = protocol == "hf"
        self.waiters = collections.defaultdict[str, Waiter](Waiter)
        self.listings: dict[str, Listing] = {}
        self.statuses: dict[str, Status | None] = {}
        self.copies: dict[str, IO[bytes]] = {}
        self.lock = threading.Lock()

    def ask(self, url: str, request: Callable[[], Result]) -> Result:
        """That one web server has answered says nothing of another's address."""
        with self.lock:
            waiter = self.waiters[url.split("/")[2] if self.is_web else ""]
        return waiter.ask(url, request)

    def time_limit(self, size: int = 0) -> dict[str, float]:
        return {"timeout": ANSWER_SECONDS + size / SLOWEST_RATE} if self.fs.async_impl else {}

    def listing(self, folder: str) -> Listing:
        """Empty if there is no such folder."""
        listings = self.listings  # so that an answer from before a `forget` is forgotten too
        if folder not in listings:
            found: Listing = {}
            with contextlib.suppress(FileNotFoundError):
                infos = self.ask(folder, lambda: self.fs.ls(folder + "/" * self.is_web, detail=True))
                found = self.links(folder, infos) if self.is_web else self.entries(folder, infos)
            listings[folder] = found
        return listings[folder]

    def entries(self, folder: str, infos: list[dict[str, Any]]) -> Listing:
        """Some tools mark a folder by an empty object of its name."""
        own = self.fs._strip_protocol(folder).strip("/")
        inside = (info for info in infos if info["name"].strip("/") != own)
        return {info["name"].rstrip("/").rpartition("/")[2]: status_of(info) for info in inside}

    def links(self, folder: str, infos: list[dict[str, Any]]) -> Listing:
        names = (unquote(info["name"].removeprefix(f"{folder}/")) for info in infos)
        inside = (name for name in names if re.fullmatch(r"[^/?#:]+/?", name) and name.strip("./"))
        return {name.rstrip("/"): FOLDER if name.endswith("/") else None for name in inside}

    def status(self, url: str) -> Status | None:
        """None if nothing is there."""
        folder, _, name = url.rpartition("/")
        if folder in self.listings and not self.is_web:
            return self.listing(folder).get(name)
        statuses = self.statuses
        if url not in statuses:
            try:
                statuses[url] = self.look_up(url)
            except FileNotFoundError:
                statuses[url] = None
        return statuses[url]

    def look_up(self, url: str) -> Status:
        info = self.ask(url, lambda: self.fs.info(url, **self.time_limit()))
        if info["size"] is None and status_of(info) != FOLDER:  # a web server need not say
            info["size"] = len(self.keep_whole(url, self.read(url)))
        return status_of(info)

    def has_changed(self, url: str) -> bool:
        """Since the store first spoke of it."""
        known = self.status(url)
        now = self.look_up(url)
        return known is None or (known.st_size, known.version) != (now.st_size, now.version)

    def has(self, url: str) -> bool:
        """A web server that lists nothing may answer 403 for a file that it lacks."""
        with contextlib.suppress(*[Denied] * self.is_web):
            return self.status(url) is not None
        return False

    def read(self, url: str) -> bytes:
        return self.ask(url, lambda: self.fs.cat_file(url))

    def read_range(self, url: str, start: int, stop: int, size: int) -> bytes:
        """Of a file that had `size` bytes."""
        with self.lock:
            if url in self.copies:
                self.copies[url].seek(start)
                return self.copies[url].read(stop - start)
        options = {"cache_type": "none"} if self.is_hub else self.time_limit(stop - start)  # or it reads 5 MiB more
        data = self.ask(url, lambda: self.ranges.cat_file(url, start=start, end=stop, **options))
        if len(data) == size > stop - start:
            return self.keep_whole(url, data)[start:stop]
        if len(data) != stop - start:
            raise StoreError(f"{url} has changed or was cut short: it no longer has {size:,} bytes. Copy it again.")
        return data

    def keep_whole(self, url: str, data: bytes) -> bytes:
        warn_once(f"{'/'.join(url.split('/')[:3])} does not serve parts of files, so each is fetched whole.")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy.write(data)
        with self.lock:
            self.copies.setdefault(url, copy)
            if len(self.copies) > WHOLE_COPIES:
                self.copies.pop(next(iter(self.copies))).close()
        return data

    def change(self, url: str, request: Callable[[], object]) -> None:
        if self.is_web or self.is_hub:
            raise DataError(f"{url} can only be read. Write to a folder, or to object storage such as s3://.")
        try:
            self.ask(url, request)
        finally:
            self.forget()

    def write(self, url: str, content: bytes) -> None:
        self.change(url, lambda: self.fs.pipe_file(url, content))

    def upload(self, url: str, file: Path) -> None:
        self.change(url, lambda: self.fs.put_file(str(file), url))

    def delete(self, url: str) -> None:
        self.change(url, lambda: self.fs.rm_file(url))

    def forget(self) -> None:
        self.listings = {}
        self.statuses = {}
        self.fs.invalidate_cache()
        with self.lock:
            while self.copies:
                self.copies.popitem()[1].close()


_opened: list[Store] = []


@functools.cache
def store_of(protocol: str) -> Store:
    _opened.append(Store(protocol))
    return _opened[-1]


def forget_listings() -> None:
    """Others may have changed the files."""
    for store in _opened:
        store.forget()
