"""The files of a mirror, through fsspec. Each one appears whole or not at all, however its upload ends."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from jaxlm.base.errors import ConfigError, RunError
from jaxlm.base.paths import sync
from jaxlm.base.secrets import without_keys
from jaxlm.base.threads import in_background
from jaxlm.checkpoint.integrity import MANIFEST, Damaged, is_step
from jaxlm.checkpoint.sharing import OnProgress


class DaemonThreads(ThreadPoolExecutor):
    """Python joins a pool's threads at exit, even one whose call never returns."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        return in_background(lambda: work(*args, **options))


class AfterEachChunk(fsspec.Callback):
    def __init__(self, on_progress: OnProgress) -> None:
        super().__init__()
        self.on_progress = on_progress

    def relative_update(self, inc: Any = 1) -> None:
        self.on_progress()


class Remote:
    """Names are relative to the mirror's URL. `writer` tells this process from the others that write there."""

    def __init__(self, url: str, writer: int) -> None:
        self.url = url
        self.writer = writer
        try:
            self.fs, root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            needs = 'For S3 run: pip install ".[s3]"' if url.startswith("s3") else without_keys(str(error))
            raise ConfigError(f"checkpoint.mirror ({url}) cannot be opened. {needs}") from None
        self.root = root.rstrip("/")
        self.is_folder = "file" in self.fs.protocol
        self.is_object_store = self.fs.async_impl
        if self.is_object_store:  # it looks names up in a pool's thread
            self.fs.loop.set_default_executor(DaemonThreads())
        self.closed = threading.Event()  # from then on nothing there is changed
        self.chunks_sent = 0

    @contextlib.contextmanager
    def named_failures(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, Damaged, RunError):
            raise
        except Exception as error:  # each file system has errors of its own
            reason = without_keys(f"{type(error).__name__}: {error}")[:300].rstrip(".")
            raise RunError(f"The mirror {self.url} failed ({reason}).") from None

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def steps(self) -> list[int]:
        """Whole or not."""
        with contextlib.suppress(FileNotFoundError):
            names = (PurePosixPath(path).name for path in self.fs.ls(self.path("checkpoints"), detail=False))
            return sorted(int(name) for name in names if is_step(name))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files under it, by their names within it."""
        found = self.fs.find(self.path(folder), detail=True)
        return {path.rpartition(f"/{folder}/")[2]: info["size"] or 0 for path, info in found.items()}

    def size(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return self.fs.size(self.path(name))
        return None

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self.fs.cat_file(self.path(name))
        return None

    def download(self, name: str, file: Path, on_progress: OnProgress) -> None:
        self.fs.get_file(self.path(name), str(file), callback=AfterEachChunk(on_progress))

    def upload(self, name: str, file: Path) -> None:
        self.put(name, lambda path: self.fs.put_file(str(file), path, callback=AfterEachChunk(self.count_chunk)))

    def stream(self, name: str, file: Path) -> None:
        """For a file that may be large, and grow meanwhile, as the log does."""

        def write_to(path: str) -> None:
            with file.open("rb") as source, self.fs.open(path, "wb") as target:
                shutil.copyfileobj(source, target)

        self.put(name, write_to)

    def write(self, name: str, content: bytes) -> None:
        self.put(name, lambda path: self.fs.pipe_file(path, content))

    def put(self, name: str, write_to: Callable[[str], None]) -> None:
        self.require_open()
        if self.is_folder:
            file = Path(self.path(name))
            partial = file.with_name(f".{file.name}.{self.writer}")
            file.parent.mkdir(parents=True, exist_ok=True)
            write_to(str(partial))
            sync(partial)
            self.require_open()
            partial.replace(file)
        else:
            write_to(self.path(name))
        self.chunks_sent += 1

    def count_chunk(self) -> None:
        self.require_open()
        self.chunks_sent += 1

    def delete(self, name: str) -> None:
        self.require_open()
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def delete_checkpoint(self, folder: str) -> None:
        for name in sorted(self.sizes(folder), key=lambda name: name != MANIFEST):
            self.delete(f"{folder}/{name}")
        if self.is_folder and self.fs.exists(self.path(folder)):
            shutil.rmtree(self.path(folder))

    def require_open(self) -> None:
        if self.closed.is_set():
            raise RunError(f"The run has left the mirror {self.url}.")
