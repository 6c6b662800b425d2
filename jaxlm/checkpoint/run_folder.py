"""What a run folder records of how the run was started: `config.json`, and `run.json` with the folder's format."""

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import is_local
from jaxlm.base.paths import nearest_path, write_whole
from jaxlm.cluster.peers import Peers
from jaxlm.config.load import parse_config
from jaxlm.config.schema import Config, as_dict
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.data.tokenize.tokenizer_files import tokenizer_files

FORMAT = 1
TOKENIZER_FOLDER = "tokenizer"
LOCK_FILE = ".lock"
SHARING_SECONDS = 20  # a network file system may take a while to show a new file


def config_json(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(as_dict(config)))


def write_record(workdir: Path, config: Config, record: dict[str, Any]) -> None:
    write_whole(workdir / "config.json", json.dumps(config_json(config), indent=1) + "\n")
    # Relative paths in the config are relative to where the run was started.
    record = {"format": FORMAT, "started_in": str(Path.cwd()), **record}
    write_whole(workdir / "run.json", json.dumps(record, indent=1) + "\n")


def read_record(workdir: Path) -> tuple[Config, dict[str, Any]]:
    if not workdir.exists():
        raise DataError(f"{workdir} is not a run folder: it does not exist.{nearest_path(workdir)}")
    try:
        values, record = (json.loads((workdir / name).read_bytes()) for name in ("config.json", "run.json"))
        if record["format"] > FORMAT:
            raise ConfigError(f"it has format {record['format']}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm")
        return parse_config(values), record
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{workdir} is not a run folder that can be read: {str(error).rstrip('.')}.") from None


def write_tokenizer(workdir: Path, tokenizer: Tokenizer | None, template_file: str | None) -> None:
    """With its own copy, a run can be used wherever it is moved, and with no network."""
    folder = workdir / TOKENIZER_FOLDER
    if tokenizer is None or (
        is_local(tokenizer.name) and Path(tokenizer.name).resolve().is_relative_to(folder.resolve())
    ):
        return
    folder.mkdir(exist_ok=True)
    for name, text in tokenizer_files(tokenizer, template_file).items():
        write_whole(folder / name, text)


@contextlib.contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Keeps other processes out. The system releases a dead one's lock. It is on a file, since NFS locks no folder."""
    file = folder / LOCK_FILE
    while True:
        with file.open("a") as opened:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                try:
                    fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DataError(refusal) from None
            if not (file.exists() and file.stat().st_ino == os.fstat(opened.fileno()).st_ino):
                continue  # its last holder removed it meanwhile
            try:
                yield
                return
            finally:
                with contextlib.suppress(OSError):
                    file.unlink()


@contextlib.contextmanager
def lock_run_folder(workdir: Path, peers: Peers | None = None) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. If nothing gets written there, it is removed again."""
    peers = peers or Peers()
    if "\\" in str(workdir.resolve()):
        raise DataError(f"The path of {workdir} has a backslash, and Orbax cannot save there. Give another --workdir.")
    with contextlib.ExitStack() as stack:
        if peers.is_first:
            try:
                for folder in (*reversed(workdir.parents), workdir):
                    if not folder.is_dir():
                        folder.mkdir(exist_ok=True)
                        stack.callback(remove_if_empty, folder)
                stack.enter_context(
                    locked(workdir, f"Another run is using {workdir}. Stop it, or give another --workdir.")
                )
            except OSError as error:
                raise unwritable(workdir, error) from None
        if peers.count > 1:
            check_shared(workdir / LOCK_FILE, peers)
        yield


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def check_shared(file: Path, peers: Peers) -> None:
    mark = peers.first(lambda: uuid.uuid4().hex)
    peers.first(lambda: file.write_text(mark))
    deadline = time.monotonic() + SHARING_SECONDS
    while not (file.is_file() and file.read_text() == mark):
        if time.monotonic() > deadline:
            raise ConfigError(
                f"{file.parent} is not the folder that process 0 writes in. Give all a --workdir on a file system "
                "that they share."
            )
        time.sleep(0.2)


def unwritable(workdir: Path, error: OSError) -> DataError:
    return DataError(f"Cannot write in {workdir}: {error.strerror}. Give another --workdir.")
