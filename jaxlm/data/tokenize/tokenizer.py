"""Text to token ids and back: bytes, or any Hugging Face `tokenizer.json`."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import find_file, read_json

# Looked for, in this order, when the tokenizer's own files name no end token.
COMMON_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# How SentencePiece and byte-level BPE spell a space, and how SentencePiece spells one byte.
PIECE_SPACE = "\u2581"
BYTE_SPACE = "\u0120"
BYTE_PIECE = re.compile(r"^<0x[0-9A-F]{2}>$")


class Tokenizer(Protocol):
    name: str
    vocab_size: int
    eod: int
    special: dict[str, int]  # the special tokens, by their text
    fingerprint: str  # equal for tokenizers that cut text alike
    vocab_fingerprint: str  # equal for tokenizers whose ids mean the same
    frame: tuple[list[int], list[int]]  # what the tokenizer puts before and after a text, such as a start token

    @property
    def settings(self) -> dict[str, Any]:
        """What `tokenizer_config.json` holds."""

    def __hash__(self) -> int: ...

    def chat_template(self) -> str | None: ...

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Without the frame."""

    def encode_chat(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For what a chat template wrote, where the text of a special token always stands for it."""

    def decode(self, ids: np.ndarray, special: bool = False) -> str: ...

    def count_bytes(self, ids: np.ndarray, before: np.ndarray) -> int:
        """The length in UTF-8 of the ids' text, given the id before each. Special tokens have none."""


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    name = fingerprint = vocab_fingerprint = "bytes"
    vocab_size = 257
    eod = 256
    eod_text = "<|endoftext|>"

    def __init__(self) -> None:
        self.special = {self.eod_text: self.eod}
        self.settings = dict[str, Any]()
        self.frame: tuple[list[int], list[int]] = ([], [])

    def chat_template(self) -> str | None:
        return None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_chat(self, texts: Sequence[str]) -> list[np.ndarray]:
        # UTF-8 never has the byte 255, so it can hold the end token's place.
        marked = (np.frombuffer(text.encode().replace(self.eod_text.encode(), b"\xff"), np.uint8) for text in texts)
        return [ids.astype(np.int32) + (ids == 255) for ids in marked]

    def decode(self, ids: np.ndarray, special: bool = False) -> str:
        known = ids[ids <= self.eod].astype(np.int32)
        data = (known - (known >= 255)).astype(np.uint8).tobytes()  # a model may give 255, and 254 is as invalid
        return data.replace(b"\xff", self.eod_text.encode() * special).decode(errors="replace")

    def count_bytes(self, ids: np.ndarray, before: np.ndarray) -> int:
        return int(np.sum(ids < 256))


class HubTokenizer:
    def __init__(self, name: str, eod_token: str | None) -> None:
        import tokenizers

        self.name = name
        file = find_file(name, "tokenizer.json")
        if file is None:
            raise DataError(
                f"The tokenizer {name} has no tokenizer.json. Make one with transformers: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder."
            )
        self.definition = read_json(file)
        self.definition.update(padding=None, truncation=None)  # a stored limit would silently cut documents
        text = json.dumps(self.definition, ensure_ascii=False)
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            self.inner = loaded.compile() if hasattr(loaded, "compile") else loaded  # needed from tokenizers 1.0 on
        except Exception as error:  # the library raises the base class
            raise DataError(f"{file} is not a Hugging Face tokenizer: {error}") from None
        self.vocab: dict[str, int] = self.inner.get_vocab()
        self.vocab_size = max(self.vocab.values()) + 1
        self.eod = self.find_eod(eod_token)
        added = self.definition.get("added_tokens", ())
        self.special = {token["content"]: self.vocab[token["content"]] for token in added if token["special"]}
        self.special |= {text: i for text, i in self.vocab.items() if i == self.eod}
        self.fingerprint = hashlib.sha256(f"{self.eod} {text}".encode()).hexdigest()
        self.vocab_fingerprint = hashlib.sha256(
            json.dumps(sorted(self.vocab, key=self.vocab.__getitem__)).encode()
        ).hexdigest()
        framed, bare = (list(self.inner.encode("a", add_special_tokens=add).ids) for add in (True, False))
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        self.frame = framed[:start], framed[start + len(bare) :]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        file = find_file(self.name, "tokenizer_config.json")
        return read_json(file) if file else {}

    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        # A file of its own comes first, as in transformers, but is not worth asking the hub for if there is another.
        if not template or Path(self.name).expanduser().exists():
            file = find_file(self.name, "chat_template.jinja")
            if file:
                return file.read_text("utf-8")
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template

    def find_eod(self, chosen: str | None) -> int:
        for token in (chosen,) if chosen else (named_tokens(self).get("eos_token"), *COMMON_END_TOKENS):
            if token in self.vocab:
                return self.vocab[token]
        special = [token["content"] for token in self.definition.get("added_tokens", ())][:10]
        problem = f"has no token {chosen!r}" if chosen else "names no end token"
        raise ConfigError(
            f"The tokenizer {self.name} {problem}. Set data.eod_token to the token that should end a document"
            + (f", such as one of {', '.join(special)}." if special else ".")
        )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = getattr(self.inner, "encode_batch_fast", self.inner.encode_batch)
        encodings = encode(list(texts), add_special_tokens=False)
        if encodings and hasattr(encodings[0], "ids_dlpack"):  # spares a Python int for each token
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    encode_chat = encode

    def decode(self, ids: np.ndarray, special: bool = False) -> str:
        return self.inner.decode(ids[ids < self.vocab_size].tolist(), skip_special_tokens=not special)

    def count_bytes(self, ids: np.ndarray, before: np.ndarray) -> int:
        """Token by token where that can be told, since the ids may begin or end inside a character."""
        if self.byte_lengths is None:
            return len(self.decode(ids).encode())
        firsts = ids[np.isin(before, list(self.special.values()))]
        return int(self.byte_lengths[ids].sum() - np.isin(firsts, self.ids_with_added_space).sum())

    @functools.cached_property
    def ids_with_added_space(self) -> np.ndarray:
        """Those whose space is not the text's when they begin one. SentencePiece usually puts one there."""
        adds = self.byte_lengths is not None and self.byte_lengths[self.encode(["a"])[0]].sum() == 2
        return np.array([i for token, i in self.vocab.items() if adds and token[:1] in (PIECE_SPACE, BYTE_SPACE)], int)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray | None:
        decoder = json.dumps(self.definition.get("decoder"), ensure_ascii=False)
        if '"ByteLevel"' in decoder:
            sizes = [len(token) for token in self.vocab]  # one character for each byte
        elif PIECE_SPACE in decoder:
            sizes = [len(BYTE_PIECE.sub(" ", token).replace(PIECE_SPACE, " ").encode()) for token in self.vocab]
        else:
            return None
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(self.vocab.values())] = sizes
        for token in self.definition.get("added_tokens", ()):
            lengths[self.vocab[token["content"]]] = 0 if token["special"] else len(token["content"].encode())
        return lengths


def named_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    names = ((key, x.get("content") if isinstance(x, dict) else x) for key, x in tokenizer.settings.items())
    return {key: text for key, text in names if key.endswith("_token") and isinstance(text, str)}


@functools.lru_cache(maxsize=4)
def _load(name: str, eod_token: str | None, _version: tuple[Path, int] | None) -> Tokenizer:
    return HubTokenizer(name, eod_token)


def load_tokenizer(name: str, eod_token: str | None = None) -> Tokenizer:
    if name == "bytes":
        if eod_token:
            raise ConfigError("data.eod_token cannot be set for the byte tokenizer, whose end token is id 256.")
        return ByteTokenizer()
    file = find_file(name, "tokenizer.json")
    return _load(name, eod_token, (file, file.stat().st_mtime_ns) if file else None)
