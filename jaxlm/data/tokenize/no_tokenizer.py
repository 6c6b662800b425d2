"""Stands in for the tokenizer of records that are token ids already."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import ConfigError, DataError, unless_transient
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.names import holds_tokens
from jaxlm.data.formats.readers import Reader
from jaxlm.data.formats.token_ids import TokenIds
from jaxlm.data.tokenize.tokenizer import ByteTokenizer

RECORDS_TRIED = 100


class NoTokenizer(ByteTokenizer):
    """It knows only how many ids there are. Its name is empty, and so is the one in the note of what it made."""

    name = vocab_fingerprint = json_vocab_fingerprint = ""
    eod: Any = None

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.fingerprint = f"{vocab_size} ids"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        raise ConfigError("Some of the data is raw text and not token ids, and data.tokenizer is not set. Set it.")

    encode_chat = encode


def is_tokenized(file: Path, field: str | None) -> bool:
    """Whether it needs no tokenizer. Of records, the first good one decides."""
    if holds_tokens(file):
        return True
    with unless_transient(DataError):
        first = itertools.islice(Reader(file, field), RECORDS_TRIED)
        good = (content for _, content in first if not isinstance(content, BadRecord))
        return isinstance(next(good, None), TokenIds)
    return False
