"""Megatron's `.bin/.idx` pair: raw token ids, and an index of where each sequence and document starts.

Beside a pair that jaxlm made stand `.jaxlm.json`, a note of the tokenizer and the counts, `.jaxlm.sums`, its checksums,
and for conversations `.mask`, with one byte for each token: 1 where it is learnt.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.formats.decoding import blaming
from jaxlm.data.store.arrays import COPY_OR_PREPARE, StoredArray, StoredFile

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
NOTE = ".jaxlm.json"
NOTE_FORMAT = 1
SUMS = ".jaxlm.sums"
UNCLOSED = "unclosed_documents"  # in a note, only if some rows of ids do not finish with the end token
COMPANIONS = (NOTE, SUMS, ".bin", ".mask", ".idx")  # in the order in which they are put in place
MAX_SEQUENCE = 2**31 - 1  # the index holds lengths as int32
CHECKED_WHOLE = 2**18  # entries
CHECKED_RUNS = 16  # a larger index is checked in this many runs of 1,024 entries


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def beside(prefix: Path, suffix: str) -> Path:
    """`with_suffix` would cut a prefix that has a dot in it."""
    file = prefix.with_name(prefix.name + suffix)
    if file.exists():
        return file
    capitals = prefix.with_name(prefix.name + suffix.upper())
    return capitals if capitals.exists() else file


@dataclass(frozen=True, eq=False)
class Shard:
    prefix: Path
    tokens: StoredArray
    lengths: StoredArray  # of each sequence
    offsets: StoredArray  # of each sequence, in bytes
    boundaries: StoredArray | np.ndarray  # the first sequence of each document, then the number of sequences
    mask: StoredArray | None
    manifest: dict[str, Any]

    @property
    def documents(self) -> int:
        return len(self.boundaries) - 1

    @property
    def arrays(self) -> dict[str, StoredArray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, StoredArray)}

    @property
    def files(self) -> list[StoredFile]:
        return [array.file for array in (self.tokens, self.lengths, self.mask) if array is not None]

    @property
    def closing_token(self) -> int | None:
        """The one that ends every document, where that is known: jaxlm cuts only one that is too long to index."""
        is_plain = self.manifest.get("reading", 1) > 1 and self.mask is None and len(self.tokens) <= MAX_SEQUENCE
        return self.manifest["eod"] if is_plain and UNCLOSED not in self.manifest else None

    def sequence_start(self, sequence: int) -> int:
        return self.offsets.item(sequence) // self.tokens.itemsize if sequence < len(self.offsets) else len(self.tokens)

    def document_start(self, document: int) -> int:
        return self.sequence_start(self.boundaries.item(document))

    def identity(self) -> str:
        """Tells shards apart wherever they are, by the note's checksum or else by a few runs of their tokens."""
        if "crc32" in self.manifest:
            return f"{len(self.tokens)} {self.documents} {self.manifest['crc32']}"
        return self.digest_of_runs

    @cached_property
    def digest_of_runs(self) -> str:
        places = np.linspace(0, max(len(self.tokens) - 1024, 0), 16, dtype=np.int64)
        sample = np.concatenate([self.tokens[place : place + 1024] for place in places]).astype("<i8")
        return hashlib.sha256(sample.tobytes() + str((len(self.tokens), self.documents)).encode()).hexdigest()[:32]


def write_index(out: IO[bytes], dtype: np.dtype, sequences: int, lengths: Callable[[], Iterator[np.ndarray]]) -> None:
    """One sequence for each document. `lengths` gives them in runs, so that memory does not grow with their number."""
    code = next(code for code, name in TYPES.items() if np.dtype(name) == dtype)
    out.write(HEADER.pack(MAGIC, VERSION, code, sequences, sequences + 1))
    for run in lengths():
        out.write(run.astype("<i4").tobytes())
    start = 0
    for run in lengths():
        ends = start + np.cumsum(run, dtype="<i8")
        out.write(((ends - run) * dtype.itemsize).tobytes())
        start = ends[-1]
    for first in range(0, sequences + 1, 2**16):
        out.write(np.arange(first, min(first + 2**16, sequences + 1), dtype="<i8").tobytes())


def read_manifest(prefix: Path) -> dict[str, Any]:
    file = beside(prefix, NOTE)
    if not file.exists():
        for other in (beside(prefix, ".mask"), beside(prefix, SUMS)):
            if other.exists():
                raise DataError(f"{file} is missing, and {other} cannot be used without it. Copy it too.")
        return {}
    with blaming(file):
        content = file.read_bytes()
    try:
        manifest = json.loads(content)
        newer = manifest["format"] > NOTE_FORMAT
        whole = newer or {"tokenizer", "vocab_size", "vocab_fingerprint", "eod", "chat", "tokens"} <= manifest.keys()
    except (ValueError, KeyError, TypeError):
        whole = newer = False
    if newer:
        raise DataError(
            f"{file} has format {manifest['format']}, and this jaxlm reads up to {NOTE_FORMAT}. Upgrade jaxlm."
        )
    if not whole:
        raise DataError(f"{file} is damaged. {COPY_OR_PREPARE}")
    return manifest


def index_arrays(index: StoredFile, sequences: int, boundaries: int) -> tuple[StoredArray, StoredArray, StoredArray]:
    """The lengths, the offsets and the document boundaries."""
    return (
        StoredArray(index, "<i4", sequences, HEADER.size),
        StoredArray(index, "<i8", sequences, HEADER.size + 4 * sequences),
        StoredArray(index, "<i8", boundaries, HEADER.size + 12 * sequences),
    )


def read_shard(prefix: Path, only_ends: bool = False) -> Shard:
    """Checks that the files fit together, and the index or `only_ends` of it. `integrity.py` adds the checksums."""
    idx = beside(prefix, ".idx")
    data = beside(prefix, ".bin")
    for file, other in ((idx, data), (data, idx)):
        if not file.is_file():
            raise DataError(f"{file} is missing, and {other} cannot be read without it. Keep the two together.")
    index = StoredFile(idx)
    if index.size < HEADER.size or index.read(0, len(MAGIC)) != MAGIC:
        raise DataError(f"{idx} is not the index of a memory-mapped Megatron data set: it does not begin with MMIDIDX.")
    _, version, code, sequences, boundaries = HEADER.unpack(index.read(0, HEADER.size))
    if version != VERSION or code not in TYPES:
        raise DataError(f"{idx} has version {version} and type {code}. jaxlm reads version 1, with integer token ids.")
    if index.size - HEADER.size - 8 * boundaries not in (12 * sequences, 13 * sequences):  # a mode may follow for each
        raise DataError(f"{idx} is truncated or damaged: its {index.size:,} bytes do not hold {sequences:,} sequences.")

    manifest = read_manifest(prefix)
    lengths, offsets, stored_boundaries = index_arrays(index, sequences, boundaries)
    shard = Shard(
        prefix=prefix,
        tokens=StoredArray(StoredFile(data), TYPES[code]),
        lengths=lengths,
        offsets=offsets,
        boundaries=close_boundaries(stored_boundaries, sequences),
        mask=StoredArray(StoredFile(beside(prefix, ".mask")), np.uint8) if manifest.get("chat") else None,
        manifest=manifest,
    )
    check_index(shard, idx, only_ends)
    size = shard.tokens.file.size
    expected = int(shard.offsets[-1:][0]) + int(shard.lengths[-1:][0]) * shard.tokens.itemsize if sequences else 0
    if size != expected:
        raise DataError(
            f"{data} has {size:,} bytes, and {idx} describes {expected:,}. One of them is truncated, or they belong "
            "to different data sets. Copy both again."
        )
    if manifest.get("tokens", len(shard.tokens)) != len(shard.tokens) or (
        shard.mask is not None and len(shard.mask) != len(shard.tokens)
    ):
        raise DataError(f"{beside(prefix, NOTE)} or its .mask does not belong to {data}. Run jaxlm prepare again.")
    return shard


class ClosedBoundaries(StoredArray):
    """Those that are stored, and then the number of sequences. With fewer than two, each sequence is a document."""

    def __init__(self, stored: StoredArray, sequences: int) -> None:
        super().__init__(stored.file, stored.dtype, 1 + (sequences if len(stored) < 2 else len(stored)))
        self.stored = stored
        self.sequences = sequences

    def __getitem__(self, entries: slice) -> np.ndarray:
        start, stop, _ = entries.indices(self.count)
        if len(self.stored) < 2:
            return np.arange(start, stop)
        part = self.stored[start:stop]
        return np.append(part, self.sequences) if start < stop == self.count else part


def close_boundaries(boundaries: StoredArray, sequences: int) -> StoredArray:
    """Some writers record no documents, or leave the last one open."""
    is_open = len(boundaries) < 2 or boundaries[-1:][0] < sequences
    return ClosedBoundaries(boundaries, sequences) if is_open else boundaries


def slices_to_check(count: int) -> Iterator[slice]:
    if count <= CHECKED_WHOLE:
        return iter([slice(None)])
    return (slice(start, start + 1024) for start in np.linspace(0, count - 1024, CHECKED_RUNS, dtype=np.int64))


def check_index(shard: Shard, idx: Path, only_ends: bool) -> None:
    sequences = len(shard.lengths)
    sound = not shard.offsets[:1].any() and shard.boundaries[:1][0] == 0 and shard.boundaries[-1:][0] == sequences
    for run in () if only_ends else slices_to_check(sequences):
        sizes = shard.lengths[run].astype(np.int64) * shard.tokens.itemsize
        sound = sound and (sizes >= 0).all() and np.array_equal(np.diff(shard.offsets[run]), sizes[:-1])
    for run in () if only_ends else slices_to_check(len(shard.boundaries)):
        part = shard.boundaries[run]
        sound = sound and (part[1:] >= part[:-1]).all()
    if not sound:
        raise DataError(f"{idx} is damaged: its offsets, lengths and document boundaries disagree. Copy it again.")
