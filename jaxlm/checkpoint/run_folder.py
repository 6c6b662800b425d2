"""What a run folder records of how the run was started: `config.json`, and `run.json` with the folder's format."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.hub import is_local
from jaxlm.config.load import checked
from jaxlm.config.paths import write_whole
from jaxlm.config.schema import Config
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.data.tokenizer_files import tokenizer_files

FORMAT = 1
TOKENIZER_FOLDER = "tokenizer"


def config_json(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def write_record(workdir: Path, config: Config, data: dict[str, str]) -> None:
    write_whole(workdir / "config.json", json.dumps(config_json(config), indent=1) + "\n")
    # Relative paths in the config are relative to where the run was started.
    write_whole(
        workdir / "run.json",
        json.dumps({"format": FORMAT, "started_in": str(Path.cwd()), "data": data}, indent=1) + "\n",
    )


def read_record(workdir: Path) -> tuple[Config, dict[str, Any]]:
    try:
        values, record = (json.loads((workdir / name).read_bytes()) for name in ("config.json", "run.json"))
        if record["format"] > FORMAT:
            raise ConfigError(f"it has format {record['format']}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm")
        return checked(values), record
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
    """Keeps other processes out. The system releases a dead one's lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(refusal) from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def held(workdir: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it."""
    try:
        workdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(workdir, error) from None
    with locked(workdir, f"Another run is using {workdir}. Stop it, or give another --workdir."):
        yield


def unwritable(workdir: Path, error: OSError) -> DataError:
    return DataError(f"Cannot write in {workdir}: {error.strerror}. Give another --workdir.")
