"""Prepares raw files on first use, into a cache that is keyed by their content and by how they are tokenized.

An entry that is found damaged, at the start or in any later read, is made again.
"""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError, RunError, unless_transient
from jaxlm.base.paths import cache_folder, write_whole
from jaxlm.data.formats.decoding import TextFile, blaming
from jaxlm.data.formats.names import kind_suffix
from jaxlm.data.remote.path import RemotePath, check_unchanged
from jaxlm.data.store.derived import KEPT_FROM, derived_arrays
from jaxlm.data.store.indexed import SUMS, Shard, beside, read_shard
from jaxlm.data.store.integrity import (
    Probe,
    attach_checksums,
    digest,
    read_whole,
    repair_with,
    with_cached_checksums,
    write_checksums,
)
from jaxlm.data.store.prepare import Preparation, Progress, stamp
from jaxlm.data.tokenize.encoding import Encoder

log = logging.getLogger("jaxlm")

TRIES = 5  # a second builder may be replacing the files just as they are opened
REMEMBERED_FROM = 2**24  # bytes; a smaller file is quicker to read again
OPENING_COST = 2**14  # bytes that could be hashed in the time that opening a file takes


def memo_of(file: Path) -> Path:
    """A large file is read once, and known from then on by its path, size and times."""
    return cache_folder() / "hashes" / digest(stamp(file))


def has_settled(changed: int) -> bool:
    """A file written this very moment could be written again with no change in its times."""
    return time.time_ns() - changed > 2e9


def has_version(file: Path) -> bool:
    return isinstance(file, RemotePath) and file.stat().version is not None


def content_hash(file: Path, as_text: bool = False) -> str:
    """With `as_text`, it is the same however the file is compressed and encoded."""
    memo = memo_of(file).with_suffix(".text" if as_text else "")
    _, size, _, changed = stamp(file)
    if has_version(file) and not as_text:  # the store's word for it spares a download
        return digest(stamp(file))
    with contextlib.suppress(OSError):
        remembered = memo.read_bytes()
        if re.fullmatch(rb"[0-9a-f]{64}", remembered):
            return remembered.decode()
    with blaming(file), file.open("rb") as raw:
        hasher = hashlib.sha256() if as_text else hashlib.file_digest(raw, "sha256")
        for chunk in iter(TextFile(file, raw).read, "") if as_text else ():
            hasher.update(chunk.encode(errors="surrogateescape"))
    value = hasher.hexdigest()
    if size >= REMEMBERED_FROM and (has_version(file) if isinstance(file, RemotePath) else has_settled(changed)):
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_whole(memo, value)
    return value


def content_hashes(files: Sequence[Path], stamps: Sequence[Any]) -> list[str]:
    """Many local files are read once, and known together from then on by their `stamps`."""

    def hash_all() -> dict[str, np.ndarray]:
        with ThreadPoolExecutor() as pool:
            return {"hashes": np.array(list(pool.map(content_hash, files)), "S64")}

    cost = sum(size + OPENING_COST for _, size, *_ in stamps if size < REMEMBERED_FROM)  # a larger one has its own memo
    is_local = not any(isinstance(file, RemotePath) for file in files)
    is_kept = is_local and cost >= KEPT_FROM and has_settled(max(changed for *_, changed in stamps))
    arrays = derived_arrays(["hashes", *stamps], hash_all) if is_kept else hash_all()
    return arrays["hashes"][:].astype(str).tolist()


def open_entry(prefix: Path) -> Shard:
    """It is read whole only if it has no checksums, or if a file of it was written after them."""
    shard = read_shard(prefix)
    path = beside(prefix, SUMS)
    if not shard.manifest:
        raise DataError(f"{prefix} has lost its note.")
    if not path.exists():
        try:
            write_checksums(shard, path)
        except OSError:  # a cache that can only be read
            return with_cached_checksums(prefix)
    checksums = attach_checksums(shard, path)
    modified = max(file.modified for file in shard.files)
    if modified > checksums.modified:
        read_whole(shard)
        with contextlib.suppress(OSError):
            os.utime(path, ns=(modified, modified))
    return shard


class Entry(Preparation):
    """The cache's pair for some files."""

    def __init__(self, files: Sequence[Path], encoder: Encoder, label: str) -> None:
        super().__init__(files, encoder, label)
        self.prefix = self.prefix_at(self.stamps)

    def prefix_at(self, stamps: Sequence[Any]) -> Path:
        contents = list(zip(map(kind_suffix, self.files), content_hashes(self.files, stamps), strict=True))
        return cache_folder() / "tokens" / digest([self.settings, self.encoder.skip_bad_lines, contents])

    def find(self, probe: Probe = id) -> Shard | None:
        """None if it is missing or damaged."""
        with unless_transient(DataError):
            shard = open_entry(self.prefix)
            probe(shard)
            return shard
        return None

    def find_or_build(self, probe: Probe = id) -> Shard:
        for _ in range(TRIES):
            shard = self.find(probe)
            if shard is not None:
                return shard
            self.write(self.prefix, lambda: self.find(probe) is not None)
        raise RunError(f"{self.prefix}.bin is damaged as soon as it is written. Set JAXLM_CACHE to another disk.")

    def tokenize(self, scratch: Path) -> Progress:
        self.check_files()
        if any(beside(self.prefix, suffix).exists() for suffix in (".idx", ".bin")):
            log.warning(f"The cached tokens of {self.label}, {self.prefix}.*, are damaged. They are made again.")
            beside(self.prefix, ".idx").unlink(missing_ok=True)  # so that a new start knows, if this one is killed
        return super().tokenize(scratch)

    def check_input(self) -> None:
        self.check_files()
        check_unchanged(self.files)

    def check_files(self) -> None:
        """Other text must never be stored under this key."""
        stamps = [stamp(file) for file in self.files]
        if stamps != self.stamps and self.prefix_at(stamps) != self.prefix:
            raise DataError(f"{self.label} has changed since the run began, and cannot be tokenized now. Restore it.")


def open_cached(spec: str, files: Sequence[Path], encoder: Encoder, max_bytes: int | None = None) -> Shard:
    """With `max_bytes`, larger input is refused unless the work is done already."""
    large = max_bytes is not None and sum(stamp(file)[1] for file in files) > max_bytes
    untokenized = DataError(f"{spec} is not tokenized yet. Train on it once, or run jaxlm prepare.")
    slow_to_hash = (file for file in files if not has_version(file) and stamp(file)[1] >= REMEMBERED_FROM)
    if large and not all(memo_of(file).exists() for file in slow_to_hash):
        raise untokenized
    entry = Entry(files, encoder, spec)
    if not large:
        return repair_with(entry.find_or_build(), entry.find_or_build)
    shard = entry.find()
    if shard is None:
        raise untokenized
    return shard
