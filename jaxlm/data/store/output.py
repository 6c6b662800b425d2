"""Puts prepared files in their place, on a disk or in a store. Each appears whole or not at all."""

import uuid
from pathlib import Path

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, sync, write_whole
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.store.indexed import COMPANIONS, beside
from jaxlm.data.store.integrity import digest


def local_place(prefix: Path) -> Path:
    """Beside which the work is done. For a store that is in the cache, until it is uploaded."""
    return cache_folder() / "uploads" / digest(str(prefix)) if isinstance(prefix, RemotePath) else prefix


def require_writable(prefix: Path) -> None:
    """A store would otherwise refuse only the upload, after all the work."""
    if isinstance(prefix, RemotePath):
        probe = prefix.with_name(f".{prefix.name}.{uuid.uuid4().hex}")
        try:
            put(probe, b"")
        except DataError:
            prefix.require_bucket()
            raise
        probe.unlink()


def put(file: Path, content: bytes) -> None:
    try:
        if isinstance(file, RemotePath):
            return file.store.write(str(file), content)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content)
    except OSError as error:
        raise DataError(f"Cannot write {file}: {error.strerror}.") from None


def move_pair(made: Path, prefix: Path) -> None:
    """Nothing reads a pair that has no index, so the old one goes first and the new one comes last."""
    files = {suffix: beside(made, suffix) for suffix in COMPANIONS if beside(made, suffix).exists()}
    if isinstance(prefix, RemotePath):
        for suffix in (".idx", ".mask"):  # an upload replaces the others
            prefix.with_name(prefix.name + suffix).unlink(missing_ok=True)
        for suffix, file in files.items():
            prefix.store.upload(f"{prefix}{suffix}", file)
        return
    for suffix in reversed(COMPANIONS):
        beside(prefix, suffix).unlink(missing_ok=True)
    for suffix, file in files.items():
        file.replace(beside(prefix, suffix))
    sync(prefix.parent)
