"""Where jaxlm keeps what it can make again, and how it writes a file so that nobody sees half of it."""

import contextlib
import difflib
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

SWEEP_FILE = "sweep.json"


def cache_folder() -> Path:
    if own := os.environ.get("JAXLM_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlm"


def nearest_path(missing: Path) -> str:
    """A sentence that mends the first part of the path that does not exist, or nothing if no name there is near."""
    try:
        wrong = next((part for part in (missing, *missing.parents) if part.parent.exists()), missing)
        names = [path.name for path in wrong.parent.iterdir() if path != wrong]
    except OSError:
        return ""
    nearest = difflib.get_close_matches(wrong.name, names, n=1)
    return f" Did you mean {wrong.parent / nearest[0] / missing.relative_to(wrong)}?" if nearest else ""


def is_sweep(folder: Path) -> bool:
    """Other tools have files of that name too."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return json.loads((folder / SWEEP_FILE).read_bytes()).keys() >= {"format", "members"}
    return False


def nearest_run(path: Path) -> str:
    """For a path that is no run: a sentence on the run that it lies in, or on the runs in it. Or nothing."""
    if is_sweep(path):
        member = min(path.glob("*/run.json"), default=path / "MEMBER" / "run.json").parent
        return f" It holds a sweep. Name a member, such as {member}."
    run = next((folder for folder in path.parents[:2] if (folder / "run.json").exists()), None)
    return f" Did you mean {run}?" if run else ""


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name when the block ends, and never if it fails."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as out:
            yield out
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with writing_whole(path) as out:
        out.write(content.encode() if isinstance(content, str) else content)


def remember(memo: Path, content: bytes) -> None:
    """Keeps what can be worked out again, with its CRC. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_whole(memo, content + crc_of(content))


def recall(memo: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = memo.read_bytes()
        if stored[-4:] == crc_of(stored[:-4]):
            return stored[:-4]
    return None


def crc_of(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")  # from 0, four zeros would pass for an empty memo
