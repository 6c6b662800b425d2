"""What makes a folder a whole checkpoint: `checkpoint.json`, with a checksum of itself and of every other file."""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.paths import sync, write_whole
from jaxlm.checkpoint.sharing import OnProgress, balanced_shares, work_together
from jaxlm.cluster.peers import Peers

FORMAT = 1
MANIFEST = "checkpoint.json"
# The folders under `state/`
WEIGHTS = "weights"
OPTIMIZER = "optimizer"
CHUNK_BYTES = 2**20
# Any other error is the storage's or the reader's, and says nothing of the checkpoint.
SIGNS_OF_DAMAGE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR}

Manifest = dict[str, Any]
Digest = str | int  # a file's SHA-256, or the errno that reading it gave


class Damaged(DataError):
    def __init__(self, checkpoint: object, fault: str) -> None:
        super().__init__(f"The checkpoint {checkpoint} is damaged: {fault}.")
        self.fault = fault


def unreadable(checkpoint: Path, name: str, error: OSError) -> DataError:
    """Raise it from `error`, which decides the exit status."""
    fault = f"{name} cannot be read ({error.strerror})"
    if error.errno in SIGNS_OF_DAMAGE:
        return Damaged(checkpoint, fault)
    return DataError(
        f"In the checkpoint {checkpoint}, {fault}. Nothing was changed. If the storage cannot be mended, move that "
        "checkpoint out of its folder."
    )


def steps_in(folder: Path) -> list[int]:
    """Not by `glob`, which finds nothing where the storage fails, so that the run would start over."""
    try:
        return sorted(int(path.name) for path in folder.iterdir() if is_step(path.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_step(name: str) -> bool:
    return name.isascii() and name.isdecimal() and name == str(int(name))


def checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
    write_whole(checkpoint / MANIFEST, json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1))
    sync(checkpoint)


def parse_manifest(text: bytes, checkpoint: object) -> Manifest:
    try:
        manifest = json.loads(text)
        is_newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise Damaged(checkpoint, f"{MANIFEST} cannot be parsed") from None
    if is_newer and manifest.get("checksum") != checksum(manifest | {"format": FORMAT}):  # unless a bit has flipped
        raise DataError(
            f"{checkpoint} has format {manifest['format']}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm."
        )
    # One flipped bit turns 1e-08 into 1E-08, which parses alike.
    is_as_written = b"".join(text.split()) == b"".join(json.dumps(manifest).encode().split())
    if manifest.get("checksum") != checksum(manifest) or not is_as_written:
        raise Damaged(checkpoint, f"{MANIFEST} does not match its checksum")
    for name in manifest.get("files", ()):
        if name.startswith("/") or ".." in name.split("/"):
            raise Damaged(checkpoint, f"it lists {name}, outside its folder")
    return manifest


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        manifest = parse_manifest((checkpoint / MANIFEST).read_bytes(), checkpoint)
    except OSError as error:
        raise unreadable(checkpoint, MANIFEST, error) from error
    if (
        checkpoint.parent.name == "checkpoints"
        and is_step(checkpoint.name)
        and int(checkpoint.name) != manifest["step"]
    ):
        raise Damaged(checkpoint, f"it holds step {manifest['step']}")
    return manifest


def read_manifest_once(checkpoint: Path, peers: Peers) -> Manifest:
    """Process 0 reads it for all, so that all come to one verdict."""

    def manifest_or_fault() -> Manifest | str:
        try:
            return read_manifest(checkpoint)
        except Damaged as error:
            return error.fault

    found = peers.first(manifest_or_fault)
    if isinstance(found, str):
        raise Damaged(checkpoint, found)
    return found


def is_optimizers(file: str) -> bool:
    return file.startswith(f"state/{OPTIMIZER}/")


def has_optimizer(manifest: Manifest) -> bool:
    return any(map(is_optimizers, manifest["files"]))


def without_optimizer(manifest: Manifest) -> Manifest:
    manifest = manifest | {
        "files": {name: digest for name, digest in manifest["files"].items() if not is_optimizers(name)}
    }
    return manifest | {"checksum": checksum(manifest)}


def hash_file(file: Path, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with file.open("rb", buffering=0) as opened:
        while size := opened.readinto(buffer):
            digest.update(buffer[:size])
            on_progress()
    return digest.hexdigest()


def file_sizes(folder: Path, names: Iterable[str]) -> dict[str, int]:
    sizes = dict.fromkeys(names, 0)
    for name in sizes:
        with contextlib.suppress(OSError):  # reading it tells
            sizes[name] = (folder / name).stat().st_size
    return sizes


def digests(folder: Path, names: Iterable[str], peers: Peers) -> dict[str, Digest]:
    """Each process reads an equal share of the bytes."""

    def digest(name: str) -> Digest:
        try:
            return hash_file(folder / name, peers.heartbeat)
        except OSError as error:
            return error.errno or errno.EIO

    shares = peers.first(lambda: balanced_shares(file_sizes(folder, names), peers.count))
    return work_together(shares[peers.index], digest, peers)


def check_digests(checkpoint: Path, found: Mapping[str, Digest], wanted: Mapping[str, str]) -> None:
    """While the storage fails, nothing else that it says counts as damage."""
    errors = {name: OSError(x, os.strerror(x)) for name, x in found.items() if isinstance(x, int)}
    if errors:
        name = min(errors, key=lambda name: errors[name].errno in SIGNS_OF_DAMAGE)
        raise unreadable(checkpoint, name, errors[name]) from errors[name]
    for name, digest in wanted.items():
        if found[name] != digest:
            raise Damaged(checkpoint, f"{name} does not match its checksum")


def verify_checkpoint(checkpoint: Path, peers: Peers | None = None) -> Manifest:
    """The manifest of a checkpoint whose files are all as they were written. For the run that owns it."""
    peers = peers or Peers()
    manifest = read_manifest_once(checkpoint, peers)
    check_digests(checkpoint, digests(checkpoint, manifest["files"], peers), manifest["files"])
    return manifest


def sync_folders(checkpoint: Path) -> list[str]:
    """Makes its folders durable, and returns the names of its files."""

    def fail(error: OSError) -> None:  # or the files of that folder would go unlisted
        raise error

    names = []
    for folder, _, files in os.walk(checkpoint, onerror=fail):
        sync(Path(folder))
        names += [str(Path(folder, file).relative_to(checkpoint)) for file in files]
    return names
