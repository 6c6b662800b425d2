"""Text to token ids and back: bytes, or any Hugging Face `tokenizer.json`."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm.config.errors import ConfigError, DataError

# Looked for, in this order, when the tokenizer's own files name no end token.
COMMON_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    name: str
    vocab_size: int
    eod: int
    fingerprint: str  # equal for tokenizers that give the same ids

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decode(self, ids: np.ndarray) -> str: ...

    def count_bytes(self, ids: np.ndarray) -> int:
        """The length in UTF-8 of the text that the ids stand for. Special tokens have none."""


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    name = fingerprint = "bytes"
    vocab_size, eod = 257, 256

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: np.ndarray) -> str:
        return ids[ids < 256].astype(np.uint8).tobytes().decode(errors="replace")

    def count_bytes(self, ids: np.ndarray) -> int:
        return int(np.sum(ids < 256))


class HubTokenizer:
    def __init__(self, name: str, eod_token: str | None) -> None:
        import tokenizers

        self.name, file = name, find_file(name, "tokenizer.json")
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
        self.fingerprint = hashlib.sha256(f"{self.eod} {text}".encode()).hexdigest()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        file = find_file(self.name, "tokenizer_config.json")
        return read_json(file) if file else {}

    def find_eod(self, chosen: str | None) -> int:
        stated = self.settings.get("eos_token")
        stated = stated.get("content") if isinstance(stated, dict) else stated
        for token in (chosen,) if chosen else (stated, *COMMON_END_TOKENS):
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
        return [np.array(encoding.ids, np.int32) for encoding in encode(list(texts))]

    def decode(self, ids: np.ndarray) -> str:
        return self.inner.decode(ids[ids < self.vocab_size].tolist(), skip_special_tokens=True)

    def count_bytes(self, ids: np.ndarray) -> int:
        if (self.definition.get("decoder") or {}).get("type") == "ByteLevel":
            return int(self.byte_lengths[ids].sum())  # exact even where the ids end inside a character
        return len(self.decode(ids).encode())

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(self.vocab.values())] = [len(token) for token in self.vocab]  # one character for each byte
        for token in self.definition.get("added_tokens", ()):
            lengths[self.vocab[token["content"]]] = 0 if token["special"] else len(token["content"].encode())
        return lengths


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{file} is not a Hugging Face tokenizer's file: it holds no JSON object.")
    return content


def find_file(name: str, filename: str) -> Path | None:
    """One of a tokenizer's files: beside a local `tokenizer.json`, in a folder, or on the hub."""
    path = Path(name).expanduser()
    if path.exists():
        file = path if path.is_file() and filename == "tokenizer.json" else None
        file = file or (path if path.is_dir() else path.parent) / filename
        return file if file.is_file() else None
    if name.startswith(("/", ".", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise DataError(f"The tokenizer {name} does not exist. Give bytes, a hub name, a tokenizer.json or its folder.")
    return hub_file(name, filename)


def hub_file(repo: str, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # A copy at hand is used without asking the hub, so that a resume needs no network and sees no new revision.
        cached = try_to_load_from_cache(repo, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repo, filename))
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on huggingface.co and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such file, folder or hub name. Check the spelling, or log in if it is private"
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, OSError) as error:
        if filename != "tokenizer.json" and cached is not None:  # the cache knows that the hub has no such file
            return None
        reason = (
            f"the hub did not serve it ({str(error).splitlines()[0].rstrip('.')}). Check the name, or give a folder"
        )
    raise DataError(f"The tokenizer {repo} cannot be loaded: {reason}.")


@functools.lru_cache(maxsize=4)
def _load(name: str, eod_token: str | None, _changed: int | None) -> Tokenizer:
    return HubTokenizer(name, eod_token)


def load_tokenizer(name: str, eod_token: str | None = None) -> Tokenizer:
    if name == "bytes":
        if eod_token:
            raise ConfigError("data.eod_token cannot be set for the byte tokenizer, whose end token is id 256.")
        return ByteTokenizer()
    local = find_file(name, "tokenizer.json") if Path(name).expanduser().exists() else None
    return _load(name, eod_token, local.stat().st_mtime_ns if local else None)
