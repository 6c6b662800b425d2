"""A URL that stands wherever a `Path` does. Only its methods reach the store, and not `os` or `open`."""

import contextlib
import errno
import fnmatch
import glob
import io
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PosixPath
from typing import Any, Self

from jaxlm.base.secrets import URL, check_plain_url
from jaxlm.data.remote.store import FOLDER, Store, store_of
from jaxlm.data.remote.stream import Stream


class RemotePath(PosixPath):
    """Its first part is the protocol with its colon, and its second the bucket or the host."""

    def __str__(self) -> str:
        return re.sub(r"^([\w+.-]+:)/", r"\1//", super().__str__())

    @property
    def store(self) -> Store:
        return store_of(self.parts[0].removesuffix(":"))

    def stat(self, **_: Any) -> Any:
        status = self.store.status(str(self))
        if status is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return status

    def exists(self, **_: Any) -> bool:
        return len(self.parts) > 1 and self.store.has(str(self))

    def is_file(self, **_: Any) -> bool:
        return self.exists() and stat.S_ISREG(self.stat().st_mode)

    def is_dir(self, **_: Any) -> bool:
        return self.exists() and stat.S_ISDIR(self.stat().st_mode)

    def is_symlink(self) -> bool:
        return False

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def folders_and_files(self) -> tuple[list[str], list[str]]:
        listing = self.store.listing(str(self))
        return [name for name in listing if listing[name] == FOLDER], [n for n in listing if listing[n] != FOLDER]

    def folders_below(self) -> Iterator[Self]:
        """With this one, and without the hidden ones."""
        yield self
        for name in self.folders_and_files()[0]:
            if not name.startswith("."):
                yield from (self / name).folders_below()

    def matches(self, pattern: Sequence[str]) -> list[Self]:
        if not pattern:
            return [self] if self.exists() else []
        part, *rest = pattern
        if part == "**":
            return [match for folder in self.folders_below() for match in folder.matches(rest or ["*"])]
        names = [part]
        if glob.escape(part) != part:
            folders, files = self.folders_and_files()
            named = fnmatch.filter(folders if rest else folders + files, part)
            names = [name for name in named if name[0] != "." or part[0] == "."]
        return [match for name in names for match in (self / name).matches(rest)]

    def glob(self, pattern: Any, **_: Any) -> Any:
        return iter(self.matches(Path(pattern).parts))

    def open(self, mode: str = "r", *_: Any, **__: Any) -> Any:
        assert mode == "rb"
        return io.BufferedReader(Stream(self.store, str(self), self.stat().st_size))

    def read_bytes(self) -> bytes:
        return self.store.read(str(self))

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A store has no folders but in its files' names."""

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self.store.delete(str(self))


def data_path(spec: str) -> Path:
    """From what a user has typed."""
    url = URL.match(spec)
    if url is None or url[1].lower() == "file":
        return Path(spec[url.end() :] if url else spec).expanduser()
    check_plain_url(spec, "A data path")
    return RemotePath(f"{url[1].lower()}://{spec[url.end() :]}")
