"""Megatron's `.bin/.idx` pair: raw token ids, and an index of where each sequence and document starts."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAGIC, VERSION = b"MMIDIDX\0\0", 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def beside(prefix: Path, suffix: str) -> Path:
    return prefix.with_name(prefix.name + suffix)  # `with_suffix` would cut a prefix that has a dot in it


@dataclass(frozen=True)
class Shard:
    tokens: np.ndarray
    offsets: np.ndarray  # of each sequence, in bytes
    boundaries: np.ndarray  # the first sequence of each document, then the number of sequences


def write_index(file: Path, lengths: np.ndarray, dtype: np.dtype) -> None:
    """One sequence for each document."""
    code = next(code for code, name in TYPES.items() if np.dtype(name) == dtype)
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize
    with file.open("wb") as out:
        out.write(HEADER.pack(MAGIC, VERSION, code, len(lengths), len(lengths) + 1))
        for part in (lengths.astype("<i4"), offsets, np.arange(len(lengths) + 1, dtype="<i8")):
            out.write(part.tobytes())


def read_shard(prefix: Path) -> Shard:
    index = np.memmap(beside(prefix, ".idx"), np.uint8, "r")
    _, _, code, sequences, boundaries = HEADER.unpack_from(index.data)
    return Shard(
        tokens=np.asarray(np.memmap(beside(prefix, ".bin"), TYPES[code], "r")),
        offsets=np.frombuffer(index, "<i8", sequences, HEADER.size + 4 * sequences),
        boundaries=np.frombuffer(index, "<i8", boundaries, HEADER.size + 12 * sequences),
    )
