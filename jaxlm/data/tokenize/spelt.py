"""Special tokens that are spelt out in ordinary text."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm.data.tokenize.tokenizer import HubTokenizer, Tokenizer, byte_definition, compiled, encode_with

# A stand-in is this and a token's id. Digits come through whatever a template does to a text.
STAND_IN = "73190458226031970485"
STAND_INS = re.compile(STAND_IN + r"(\d{8})")


@functools.lru_cache(maxsize=4)
def special_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokenizer.special, key=len, reverse=True))))


class SplitTokenizer:
    """Reads a special token's spelling as text. It is the same tokenizer, with its special tokens renamed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special = tokenizer.special
        self.decode = tokenizer.decode
        self.pattern = special_pattern(tokenizer)
        self.spellings = {i: text for text, i in tokenizer.special.items()}
        definition = tokenizer.definition if isinstance(tokenizer, HubTokenizer) else byte_definition()
        vocab = tokenizer.vocab if isinstance(tokenizer, HubTokenizer) else compiled(json.dumps(definition)).get_vocab()
        added = {token["content"]: token for token in definition.get("added_tokens", ())}
        self.names = {text: f"\ufdd0{STAND_IN[::-1]}{i}\ufdd1" for text, i in self.special.items() if text in added}
        renamed = [token | {"content": self.names.get(text, text)} for text, token in added.items()]
        self.inner = compiled(json.dumps(definition | {"added_tokens": renamed, "post_processor": None}))
        vocab = vocab | {name: vocab[text] for text, name in self.names.items()}
        own = self.inner.get_vocab()
        self.original_ids = np.arange(max(own.values()) + 1, dtype=np.int32)
        self.original_ids[list(own.values())] = [vocab[text] for text in own]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.original_ids[ids] for ids in encode_with(self.inner, texts)]

    def escape(self, value: Any) -> Any:
        """With a stand-in for each spelling, which tells it from those that a chat template writes."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: f"{STAND_IN}{self.special[found[0]]:08}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def encode_chat(self, texts: Sequence[str]) -> list[np.ndarray]:
        renamed = (self.pattern.sub(lambda found: self.names.get(found[0], found[0]), text) for text in texts)
        return self.encode([STAND_INS.sub(lambda x: self.spellings.get(int(x[1]), x[0]), text) for text in renamed])
