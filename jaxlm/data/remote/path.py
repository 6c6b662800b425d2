"""A URL that stands wherever a `Path` does. Only its methods reach the store, and not `os` or `open`."""

import contextlib
import errno
import fnmatch
import glob
import io
import itertools
import re
import stat
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any, Self, TypeVar

from jaxlm.base.errors import DataError
from jaxlm.base.secrets import URL, check_plain_url
from jaxlm.base.threads import map_on_threads
from jaxlm.data.remote.hub import hub_url
from jaxlm.data.remote.retries import Denied
from jaxlm.data.remote.store import FOLDER, Store, store_of
from jaxlm.data.remote.stream import Stream

Remote = TypeVar("Remote", bound="RemotePath")

LISTED_AT_ONCE = 16  # folders


class RemotePath(PosixPath):
    """Its first part is the protocol with its colon, and its second the bucket or the host."""

    def __str__(self) -> str:
        return re.sub(r"^([\w+.-]+:)/", r"\1//", super().__str__())

    @property
    def store(self) -> Store:
        return store_of(self.parts[0].removesuffix(":"))

    @property
    def root_parts(self) -> int:
        """Those that name its bucket, its host or its repository."""
        return 4 if self.parts[:2] == ("hf:", "datasets") else 2

    def stat(self, **_: Any) -> Any:
        status = self.store.status(str(self))
        if status is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return status

    def exists(self, **_: Any) -> bool:
        return len(self.parts) >= self.root_parts and self.store.has(str(self))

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

    def require_bucket(self) -> None:
        """A store says the same of a missing bucket as of a missing file. Some keys may not ask which it is."""
        with contextlib.suppress(Denied):
            if self.parts[0] in ("s3:", "gs:") and not self.with_segments(*self.parts[:2]).exists():
                raise DataError(f"{self} is in no bucket that the store has. Check its name, and the endpoint.")

    def folders_and_files(self) -> tuple[list[str], list[str]]:
        listing = self.store.listing(str(self))
        return [name for name in listing if listing[name] == FOLDER], [n for n in listing if listing[n] != FOLDER]

    def folders_below(self) -> list[Self]:
        """With this one, and without the hidden ones."""
        found = list[Self]()
        level = [self]
        while level:
            found += level
            level = entries_like(level, "*", only_folders=True)
        return found

    def matches(self, pattern: Sequence[str]) -> list[Self]:
        parts = [*pattern, "*"] if pattern and pattern[-1] == "**" else pattern
        paths = [self]
        for number, part in enumerate(parts, 1):
            if part == "**":
                paths = [folder for path in paths for folder in path.folders_below()]
            elif glob.escape(part) == part:
                paths = [path / part for path in paths]
            else:
                paths = entries_like(paths, part, only_folders=number < len(parts))
        exist = map_on_threads(RemotePath.exists, paths, LISTED_AT_ONCE)
        return list(itertools.compress(paths, exist))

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


def entries_like(folders: Sequence[Remote], pattern: str, only_folders: bool) -> list[Remote]:
    found = []
    listings = map_on_threads(RemotePath.folders_and_files, folders, LISTED_AT_ONCE)
    for folder, (inner, files) in zip(folders, listings, strict=True):
        names = fnmatch.filter(inner if only_folders else inner + files, pattern)
        found += [folder / name for name in names if name[0] != "." or pattern[0] == "."]
    return found


def check_unchanged(files: Sequence[Path]) -> None:
    """`stat` only repeats what the store said first, so this asks again."""
    remote = [file for file in files if isinstance(file, RemotePath)]
    changed = map_on_threads(lambda file: file.store.has_changed(str(file)), remote, LISTED_AT_ONCE)
    for file in itertools.compress(remote, changed):
        raise changed_while_read(file)


def changed_while_read(file: Path) -> DataError:
    return DataError(f"{file} changed while it was read. Run the command again once it is written.")


def data_path(spec: str) -> Path:
    """From what a user has typed. One on the hub gets its commit, and loses its subset and split."""
    url = URL.match(spec)
    if url is None or url[1].lower() == "file":
        return Path(spec[url.end() :] if url else spec).expanduser()
    check_plain_url(spec, "A data path")
    on_hub = hub_url(spec)
    if on_hub:
        return RemotePath(on_hub.root(), on_hub.path)
    return RemotePath(f"{url[1].lower()}://{spec[url.end() :]}")
