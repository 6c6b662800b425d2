"""Writes and attaches `.jaxlm.sums`, the checksums of a pair that jaxlm made.

The file holds a digest of the note, then the running checksums of the `.bin`, the `.idx` and the `.mask`. A pair
without one is checked whole against its note, once, and gets one then.
"""

import contextlib
import functools
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, writing_whole
from jaxlm.data.store.arrays import CHUNK, COPY_OR_PREPARE, StoredFile, checksums_size
from jaxlm.data.store.indexed import NOTE, SUMS, Shard, beside, read_shard

log = logging.getLogger("jaxlm")

# What of the note bears on the samples. The rest may differ between two copies, such as the tokenizer's path.
GUARDED = ("vocab_size", "vocab_fingerprint", "eod", "chat", "documents", "tokens", "learnt_tokens", "crc32")
DIGEST_SIZE = 32
ANNOUNCED_FROM = 2**30  # bytes

Probe = Callable[[Shard], object]  # reads what was found damaged


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_SIZE]


def note_digest(shard: Shard) -> bytes:
    return digest([shard.manifest.get(key) for key in GUARDED]).encode()


def damaged(file: Path, how: str) -> DataError:
    return DataError(f"{file} is damaged: {how}. {COPY_OR_PREPARE}")


def check_index_and_mask(shard: Shard) -> None:
    """The note has no checksum of these, but the index says all twice, and the note counts the mask's ones."""
    is_sound = shard.documents == len(shard.lengths) == shard.manifest.get("documents")
    end = 0
    for first in range(0, len(shard.lengths), CHUNK // 8):
        run = slice(first, min(first + CHUNK // 8, len(shard.lengths)))
        sizes = shard.lengths[run].astype(np.int64) * shard.tokens.itemsize
        ends = end + np.cumsum(sizes)
        end = ends[-1]
        is_sound &= np.array_equal(shard.offsets[run], ends - sizes)
        is_sound &= np.array_equal(shard.boundaries[run], np.arange(run.start, run.stop))
    if not is_sound:
        raise damaged(shard.lengths.file.path, "its offsets, lengths and document boundaries disagree")
    if shard.mask is not None:
        learnt = sum(int(np.frombuffer(chunk, np.uint8).sum()) for chunk in shard.mask.file.chunks())
        if learnt != shard.manifest.get("learnt_tokens"):
            raise damaged(shard.mask.file.path, f"it marks {learnt:,} tokens, and its note has another count")


def write_checksums(shard: Shard, path: Path) -> None:
    """Reads the whole pair, and raises a `DataError` if it is not what its note describes."""
    check_index_and_mask(shard)
    with writing_whole(path) as out:
        out.write(note_digest(shard))
        for file in shard.files:
            for sums in file.running_checksums():
                out.write(sums.data)
            if file is shard.tokens.file and int(sums[-1]) != shard.manifest.get("crc32"):
                raise damaged(file.path, "it does not match the CRC-32 in its note")


def check_belongs(shard: Shard, checksums: StoredFile) -> None:
    size = DIGEST_SIZE + sum(checksums_size(file.size) for file in shard.files)
    if checksums.size != size or checksums.read(0, DIGEST_SIZE) != note_digest(shard):
        raise damaged(
            checksums.path, f"it does not belong to {beside(shard.prefix, NOTE)}, unless that is the damaged one"
        )


def link_checksums(shard: Shard, checksums: StoredFile) -> None:
    at = DIGEST_SIZE
    for file in shard.files:
        file.checksums = checksums
        file.checksums_at = at
        at += checksums_size(file.size)


def attach_checksums(shard: Shard, path: Path) -> StoredFile:
    """From now on each read of the shard is checked. Returns the open file of checksums."""
    checksums = StoredFile(path)
    check_belongs(shard, checksums)
    if shard.documents != shard.manifest.get("documents"):
        raise damaged(shard.lengths.file.path, "it has another number of documents than its note")
    link_checksums(shard, checksums)
    shard.lengths.file.read(0, 1)  # the index's header was read unchecked
    return checksums


def read_whole(shard: Shard) -> None:
    for file in shard.files:
        for _ in file.chunks():
            pass


def repair_with(shard: Shard, reopen: Callable[[Probe], Shard]) -> Shard:
    """A read of the shard that fails goes on in the files of `reopen`, which must pass the probe that it is given."""

    def repair(name: str, entries: slice) -> StoredFile:
        again = reopen(lambda other: getattr(other, name)[entries])
        if note_digest(again) != note_digest(shard):
            raise DataError(f"{shard.prefix}.bin now holds other tokens than when it was opened. Start the run again.")
        return getattr(again, name).file

    for name, array in shard.arrays.items():
        array.repair = functools.partial(repair, name)
    return shard


def with_cached_checksums(prefix: Path, probe: Probe = id) -> Shard:
    """For a pair that has only its note's CRC. Its folder is the user's, so the checksums go into the cache."""
    shard = read_shard(prefix)
    path = cache_folder() / "checksums" / digest([note_digest(shard).decode(), shard.manifest.get("inputs")])
    with contextlib.suppress(DataError):
        attach_checksums(shard, path)
        probe(shard)
        return shard
    shard = read_shard(prefix)
    if shard.tokens.file.size >= ANNOUNCED_FROM:
        log.warning(f"Checking all of {prefix}.bin, once, since it has no {SUMS}. jaxlm prepare would add that.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # if the pair is the damaged one, the next start must find that
        write_checksums(shard, path)
        attach_checksums(shard, path)
    except OSError:  # prepared data needs no cache that can be written
        with tempfile.TemporaryDirectory() as folder:
            write_checksums(shard, Path(folder, "sums"))
            attach_checksums(shard, Path(folder, "sums"))
    return shard


def open_prepared(prefix: Path, only_to_count: bool = False, only_ends: bool = False) -> Shard:
    """A user's pair, with checked reads if jaxlm made it. `only_to_count` spares an old one its whole check."""
    shard = read_shard(prefix, only_ends)
    if beside(prefix, SUMS).exists():
        attach_checksums(shard, beside(prefix, SUMS))
        return shard
    if only_to_count or "crc32" not in shard.manifest:
        return shard
    return repair_with(with_cached_checksums(prefix), functools.partial(with_cached_checksums, prefix))
