"""Token files with no index, read in place: those of nanoGPT, llm.c and OLMo, and NumPy's own `.npy`."""

import io
import math
import re
import tokenize
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.store.arrays import StoredArray, StoredFile
from jaxlm.data.store.indexed import Shard

SAMPLE = 2**14  # bytes that tell a file's kind
LLM_C_HEADER = 1024  # bytes: 256 int32, which are a magic number, a version, the number of tokens, and zeros
LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # for GPT-2 and for Llama 3
ARCHIVES = (b"PK\3\4", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")  # PyTorch saves weights as a zip
LARGEST_ID = 2**20  # four times the largest vocabulary in use


class FlatShard(Shard):
    """One sequence, and no documents: only the end token tells where one ends, and it may go on in the next file."""

    @property
    def files(self) -> list[StoredFile]:
        return [self.tokens.file]


def described_tokens(file: StoredFile, dtype: np.dtype, count: int, offset: int) -> StoredArray:
    expected = offset + count * dtype.itemsize
    if file.size != expected:
        raise DataError(f"{file.path} has {file.size:,} bytes, and its header describes {expected:,}. Copy it again.")
    return StoredArray(file, dtype, count, offset)


def numpy_tokens(file: StoredFile, start: bytes) -> StoredArray:
    """The rows of a matrix follow each other."""
    header = io.BytesIO(start)
    try:
        major, _ = np.lib.format.read_magic(header)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(header)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise DataError(f"{file.path} has a damaged NumPy header. Copy it again.") from None
    if dtype.kind not in "iu" or len(shape) > 2 or by_columns:
        found = f"{dtype} in the shape {shape}{', by columns' * by_columns}"
        raise DataError(f"{file.path} holds {found}, not token ids. Save integers, in one row or row after row.")
    signed = np.dtype(dtype.str.replace("u8", "i8"))  # NumPy would join uint64 and int32 as floats
    return described_tokens(file, signed, math.prod(shape), header.tell())


def llm_c_tokens(file: StoredFile, header: np.ndarray) -> StoredArray:
    magic, version, count = header[:3].tolist()
    if (magic, version) not in LLM_C_TYPES:
        raise DataError(
            f"{file.path} is a file of llm.c with the magic number {magic} and version {version}, which is not one of "
            "training tokens. Leave out its models, tokenizers and HellaSwag files."
        )
    return described_tokens(file, np.dtype(LLM_C_TYPES[magic, version]), count, LLM_C_HEADER)


def id_type(start: bytes) -> np.dtype:
    """Of ids with no header. The upper half of a wide id is nearly empty, and two narrow ids are alike."""
    whole = start[: len(start) // 8 * 8]
    if whole and not np.frombuffer(whole, "<u4")[1::2].any():
        return np.dtype("<i8")
    low, high = np.frombuffer(whole, "<u2").reshape(-1, 2).max(0, initial=0).tolist()
    is_wide = low > 0 if high == 0 else high < LARGEST_ID >> 16 and low >= 256
    return np.dtype("<u4" if is_wide else "<u2")


def headerless_tokens(file: StoredFile, start: bytes, vocab_size: int | None) -> StoredArray:
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{file.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith(ARCHIVES):
        raise DataError(f"{file.path} is an archive or a model's weights, not token ids. Unpack it, or leave it out.")
    if max(start, default=0) <= 1:
        raise DataError(f"{file.path} holds no token ids: it is empty, unfinished, or a mask. Make it again.")
    if len(start) >= 64 and not re.search("[\0-\b\ufffd]", start.decode(errors="replace")[:-1]):
        raise DataError(f"{file.path} holds text, not token ids. Rename it to .txt or .jsonl.")
    dtype = id_type(start)
    if dtype.itemsize == 2 and (vocab_size or 0) > 2**16:
        raise DataError(
            f"{file.path} holds 16-bit ids, if any, and the vocabulary has {vocab_size:,} tokens, which need 32 bits. "
            "Set data.tokenizer, or else model.vocab_size, to that of the tokenizer that made the file."
        )
    if file.size % dtype.itemsize:
        raise DataError(f"{file.path} is cut short: {file.size:,} bytes are no whole number of {dtype}. Copy it again.")
    # nanoGPT and OLMo make the file at its full size, and then fill it.
    if file.size > SAMPLE and not any(file.read(file.size - SAMPLE, file.size)):
        raise DataError(f"{file.path} ends in {SAMPLE:,} bytes of zeros, so it was not finished. Make it again.")
    return StoredArray(file, dtype)


def open_flat(path: Path, vocab_size: int | None) -> Shard:
    file = StoredFile(path)
    start = bytes(file.read(0, min(SAMPLE, file.size)))
    header = np.frombuffer(start[:LLM_C_HEADER].ljust(LLM_C_HEADER, b"\0"), "<i4")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        tokens = numpy_tokens(file, start)
    elif header[0] // 10_000 == 2024 and not header[64:].any():  # llm.c's magic numbers are dates
        tokens = llm_c_tokens(file, header)
    else:
        tokens = headerless_tokens(file, start, vocab_size)
    lengths: Any = np.array([len(tokens)])
    first: Any = np.zeros(1, np.int64)
    return FlatShard(path.with_suffix(""), tokens, lengths, offsets=first, boundaries=first, mask=None, manifest={})
