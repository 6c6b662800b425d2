"""`sweep.json`: which folder each member has, and the config that it was given."""

import contextlib
import dataclasses
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.paths import SWEEP_FILE, write_whole

LOCK_FILE = ".sweep.lock"
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    config_name: str
    overrides: dict[str, Any]  # as they were typed
    config: dict[str, Any]  # with those, and with the command's --config.KEY flags
    components: dict[str, str]

    @property
    def spelling(self) -> str:
        """How the command line asked for it."""
        return json.dumps([self.config_name, self.overrides], sort_keys=True)


@dataclasses.dataclass
class Record:
    eval_tokens: int | None = None  # for members that set no size of their own
    members: dict[str, Entry] = dataclasses.field(default_factory=dict)  # by their folders' names


def read_versioned(file: Path, way_out: str) -> dict[str, Any] | None:
    """None if there is no such file."""
    try:
        content = json.loads(file.read_bytes())
        stored = content.pop("format")
        is_newer = stored > FORMAT
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{file} is damaged. {way_out}") from None
    if is_newer:
        raise DataError(f"{file} has format {stored}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm.")
    return content


def write_versioned(file: Path, content: dict[str, Any]) -> None:
    write_whole(file, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False) + "\n")


def read_record(workdir: Path) -> Record:
    if workdir.exists() and not workdir.is_dir():
        raise DataError(f"{workdir} is a file. Give --workdir a folder.")
    if (workdir / "run.json").exists():
        raise DataError(f"{workdir} holds a run, and a sweep needs a folder of its own. Give another --workdir.")
    file = workdir / SWEEP_FILE
    way_out = "Restore it, or give another --workdir."
    content = read_versioned(file, way_out)
    if content is None:
        return Record()
    try:
        members = {name: Entry(**entry) for name, entry in content["members"].items()}
        if any(name != Path(name).name or name.startswith(".") for name in members):
            raise ValueError
        return Record(content["eval_tokens"], members)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{file} is damaged. {way_out}") from None


def write_record(workdir: Path, record: Record) -> None:
    write_versioned(workdir / SWEEP_FILE, dataclasses.asdict(record))


@contextlib.contextmanager
def taking_turns(workdir: Path) -> Iterator[None]:
    """The tasks of an array share the folder's own files. This waits for the others to leave them."""
    workdir.mkdir(parents=True, exist_ok=True)
    with (workdir / LOCK_FILE).open("a") as lock:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
