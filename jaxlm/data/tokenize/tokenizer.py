"""Text to token ids and back: bytes, or any Hugging Face `tokenizer.json`."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import find_file, read_json
from jaxlm.data.tokenize.declared import optional_json, read_settings, read_template, with_declared_tokens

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
    added: set[str]  # those, and the ordinary tokens that are matched whole
    fingerprint: str  # equal for tokenizers that cut text alike
    vocab_fingerprint: str  # equal for tokenizers whose ids mean the same
    json_vocab_fingerprint: str  # the same for its tokenizer.json alone, which is what jaxlm 0.1 recorded
    frame: tuple[list[int], list[int]]  # what the tokenizer puts before and after a text, such as a start token

    @property
    def settings(self) -> dict[str, Any]:
        """What `tokenizer_config.json` holds."""

    def __hash__(self) -> int: ...

    def chat_template(self, name: str = "default") -> str | None: ...

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Without the frame."""

    def encode_chat(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For what a chat template wrote, where the text of a special token always stands for it."""

    def decode(self, ids: np.ndarray, special: bool = False) -> str: ...

    def count_bytes(self, ids: np.ndarray, before: np.ndarray) -> int:
        """The length in UTF-8 of the ids' text, given the id before each. Special tokens have none."""


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    name = fingerprint = vocab_fingerprint = json_vocab_fingerprint = "bytes"
    vocab_size = 257
    eod = 256
    eod_text = "<|endoftext|>"

    def __init__(self) -> None:
        self.special = {self.eod_text: self.eod}
        self.added = {self.eod_text}
        self.settings = dict[str, Any]()
        self.frame: tuple[list[int], list[int]] = ([], [])

    def chat_template(self, name: str = "default") -> str | None:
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


def byte_definition() -> dict[str, Any]:
    """The byte tokenizer as a byte-level BPE with no merges. That format spells each byte as a visible character."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte if byte in visible else 256 + hidden.index(byte)): byte for byte in range(256)}
    level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [dict(id=ByteTokenizer.eod, content=ByteTokenizer.eod_text, special=True, **plain)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


class HubTokenizer:
    """With `json_alone`, as jaxlm 0.1 read it: without the tokens that only its other files declare."""

    def __init__(self, name: str, eod_token: str | None, json_alone: bool = False) -> None:
        self.name = name
        self.json_alone = json_alone
        file = find_file(name, "tokenizer.json")
        if file is None:
            raise DataError(
                f"The tokenizer {name} has no tokenizer.json. Make one with transformers: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder."
            )
        self.definition = read_json(file)
        self.definition.update(padding=None, truncation=None)  # a stored limit would silently cut documents
        text = self.load(file)
        self.json_vocab_fingerprint = self.vocab_fingerprint = fingerprint_of(self.vocab)
        added = self.definition.get("added_tokens", [])
        declared = added if json_alone else with_declared_tokens(name, added, self.vocab, self.settings)
        if declared != added:
            self.definition["added_tokens"] = declared
            text = self.load(file)
            self.vocab_fingerprint = fingerprint_of(self.vocab)
        self.vocab_size = max(self.vocab.values()) + 1
        self.eod = self.find_eod(eod_token)
        self.special = {token["content"]: self.vocab[token["content"]] for token in declared if token["special"]}
        self.added = {token["content"] for token in declared}
        self.special |= {text: i for text, i in self.vocab.items() if i == self.eod}
        self.fingerprint = hashlib.sha256(f"{self.eod} {text}".encode()).hexdigest()
        framed, bare = (list(self.inner.encode("a", add_special_tokens=add).ids) for add in (True, False))
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        self.frame = framed[:start], framed[start + len(bare) :]

    def load(self, file: Path) -> str:
        """Builds the library's tokenizer from `definition`, and returns that as JSON."""
        text = json.dumps(self.definition, ensure_ascii=False)
        try:
            self.inner = compiled(text)
        except Exception as error:  # the library raises the base class
            raise DataError(f"{file} is not a Hugging Face tokenizer: {error}") from None
        self.vocab: dict[str, int] = self.inner.get_vocab()
        return text

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return optional_json(self.name, "tokenizer_config.json") if self.json_alone else read_settings(self.name)

    def chat_template(self, name: str = "default") -> str | None:
        templates = self.settings.get("chat_template")
        # A file of its own comes first, as in transformers. jaxlm 0.1 asked the hub for it only if there was no other.
        if not (self.json_alone and templates) or Path(self.name).expanduser().exists():
            file = find_file(self.name, "chat_template.jinja")
            if file and name != "default":
                file = find_file(self.name, f"additional_chat_templates/{name}.jinja")
                templates = None
            if file:
                return file.read_text("utf-8") if self.json_alone else read_template(file)
        if isinstance(templates, list):
            templates = {each["name"]: each["template"] for each in templates}
        return (templates if isinstance(templates, dict) else {"default": templates}).get(name)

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
        return encode_with(self.inner, texts)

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


def compiled(definition: str) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(definition)
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # needed from tokenizers 1.0 on


def encode_with(inner: Any, texts: Sequence[str]) -> list[np.ndarray]:
    encode = getattr(inner, "encode_batch_fast", inner.encode_batch)
    encodings = encode(list(texts), add_special_tokens=False)
    if encodings and hasattr(encodings[0], "ids_dlpack"):  # spares a Python int for each token
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def fingerprint_of(vocab: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(vocab, key=vocab.__getitem__)).encode()).hexdigest()


def vocab_fingerprints(tokenizer: Tokenizer) -> set[str]:
    """Those of the stored ids that mean the same to this tokenizer."""
    return {tokenizer.vocab_fingerprint, tokenizer.json_vocab_fingerprint}


def vocab_of(tokenizer: Tokenizer) -> dict[str, int]:
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer.vocab
    return byte_definition()["model"]["vocab"] | tokenizer.special


def named_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    names = ((key, x.get("content") if isinstance(x, dict) else x) for key, x in tokenizer.settings.items())
    return {key: text for key, text in names if key.endswith("_token") and isinstance(text, str)}


@functools.lru_cache(maxsize=4)
def _load(name: str, eod_token: str | None, json_alone: bool, _version: tuple[Path, int] | None) -> Tokenizer:
    return HubTokenizer(name, eod_token, json_alone)


def load_tokenizer(name: str, eod_token: str | None = None, json_alone: bool = False) -> Tokenizer:
    if name == "bytes":
        if eod_token:
            raise ConfigError("data.eod_token cannot be set for the byte tokenizer, whose end token is id 256.")
        return ByteTokenizer()
    file = find_file(name, "tokenizer.json")
    return _load(name, eod_token, json_alone, (file, file.stat().st_mtime_ns) if file else None)
