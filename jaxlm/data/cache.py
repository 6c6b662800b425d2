"""Tokenizes raw files once, into a cache that is keyed by their content and the tokenizer."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxlm.config.errors import DataError
from jaxlm.config.paths import cache_folder
from jaxlm.data.indexed import token_type, write_index
from jaxlm.data.readers import documents
from jaxlm.data.tokenizer import Tokenizer

FORMAT = 1
GROUP_CHARACTERS = 2**22

log = logging.getLogger("jaxlm")


def content_hash(file: Path) -> str:
    try:
        with file.open("rb") as raw:
            return hashlib.file_digest(raw, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from None


def grouped(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in texts:
        group.append(text)
        size += len(text)
        if size >= GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    yield group


def tokenized(spec: str, files: Sequence[Path], tokenizer: Tokenizer, field: str | None) -> Path:
    """The prefix of a `.bin/.idx` pair that holds the files' documents, each followed by the end token."""
    identity = json.dumps([FORMAT, tokenizer.fingerprint, field, [content_hash(file) for file in files]])
    folder = cache_folder() / "tokens" / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder / "tokens"
    log.info(f"Tokenizing {spec} with {tokenizer.name}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial, dtype, lengths = Path(scratch) / "partial", token_type(tokenizer.vocab_size), []
        partial.mkdir()
        with (partial / "tokens.bin").open("wb") as out:
            for group in grouped(text for file in files for text in documents(file, field) if text):
                for ids in tokenizer.encode(group):
                    ended = ids if len(ids) and ids[-1] == tokenizer.eod else np.append(ids, [tokenizer.eod])
                    out.write(ended.astype(dtype).tobytes())
                    lengths.append(len(ended))
        if not lengths:
            raise DataError(f"{spec} is empty: it holds no text.")
        write_index(partial / "tokens.idx", np.array(lengths), dtype)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process has just made the same
                raise
    return folder / "tokens"
