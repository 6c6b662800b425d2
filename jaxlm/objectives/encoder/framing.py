"""The special tokens around an encoder's text."""

from typing import Any

import numpy as np

from jaxlm.base.errors import ConfigError
from jaxlm.data.tokenize.tokenizer import ByteTokenizer, Tokenizer, named_tokens

BYTE_MARKS = {"cls": 0xFD, "mask": 0xFE, "sep": ByteTokenizer.eod}  # UTF-8 has neither byte
USUAL_MARKS = {"cls": ("[CLS]", "<s>"), "mask": ("[MASK]", "<mask>"), "sep": ("[SEP]", "</s>")}


def mark(tokenizer: Tokenizer, kind: str) -> int:
    """The id of the token that opens a row (`cls`), ends each of its parts (`sep`), or hides a token (`mask`)."""
    if isinstance(tokenizer, ByteTokenizer):
        return BYTE_MARKS[kind]
    for text in (named_tokens(tokenizer).get(f"{kind}_token"), *USUAL_MARKS[kind]):
        if text in tokenizer.special:
            return tokenizer.special[text]
    raise ConfigError(
        f"The tokenizer {tokenizer.name} has no {USUAL_MARKS[kind][0]} token, which an encoder needs. Set "
        "data.tokenizer to one such as google-bert/bert-base-uncased, or to bytes."
    )


def framed(tokenizer: Tokenizer, *parts: np.ndarray) -> dict[str, Any]:
    """[CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""
    pieces = [np.append(part.astype(np.int32), [mark(tokenizer, "sep")]) for part in parts]
    inputs = np.append(mark(tokenizer, "cls"), np.concatenate(pieces))
    return {"inputs": inputs, "lengths": len(inputs), "token_types": np.arange(len(inputs)) >= len(parts[0]) + 2}
