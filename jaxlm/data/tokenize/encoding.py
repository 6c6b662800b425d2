"""Turns one raw file's documents into groups of token ids, using every core."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.chat.records import Conversation
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.readers import Reader
from jaxlm.data.store.indexed import token_type
from jaxlm.data.tokenize.pieces import PIECE, pieces
from jaxlm.data.tokenize.tokenizer import Tokenizer

GROUP_CHARACTERS = 2**21
GROUP_PARTS = 2**14


class Part(NamedTuple):
    """A record, or a piece of a long text."""

    place: str
    content: str | Conversation | BadRecord
    first: bool = True
    last: bool = True


class Encoded(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None  # for conversations
    ends: np.ndarray  # where documents end in `ids`
    skipped: list[str]


@dataclass(frozen=True)
class Encoder:
    """All that decides which tokens a file gives."""

    version: ClassVar[int] = 2  # of the rules; raise it when a file would give other tokens, and keep the old ones

    tokenizer: Tokenizer
    text_field: str | None = None
    chat_template: str | None = None
    skip_bad_lines: bool = False

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat_template)

    def reader(self, file: Path) -> Reader:
        return Reader(file, self.text_field)

    def settings(self, chat: bool) -> list[Any]:
        """With the files' content, they are the cache's key."""
        template = [self.chat.source, self.chat.variables] if chat else None
        return [self.version, self.tokenizer.fingerprint, self.text_field, template]

    def parts(self, reader: Reader) -> Iterator[Part]:
        for place, content in reader:
            if isinstance(content, list | BadRecord) or (isinstance(content, str) and len(content) < 2 * PIECE):
                if content != "":
                    yield Part(place, content)
                continue
            cut = pieces([content] if isinstance(content, str) else content, self.tokenizer)
            held = next(cut)
            first = True
            for piece in cut:
                yield Part(place, held, first, last=False)
                held = piece
                first = False
            yield Part(place, held, first)

    def encode(self, parts: list[Part], chat: bool) -> Encoded:
        """A text gets the tokenizer's frame and the end token. A conversation is left as its template renders it."""
        before, after = self.tokenizer.frame
        opening = np.array(before, int)
        closing = np.array(after if after[-1:] == [self.tokenizer.eod] else [*after, self.tokenizer.eod])
        texts = iter(self.tokenizer.encode([part.content for part in parts if isinstance(part.content, str)]))
        arrays = []
        masks = []
        ends = []
        skipped = []
        size = 0
        for place, content, first, last in parts:
            if not isinstance(content, BadRecord) and isinstance(content, list) != chat:
                raise DataError(
                    f"{place} is {'plain text among conversations' if chat else 'a conversation among plain texts'}. "
                    "Keep the two kinds apart, and give each as a source in data.mixture."
                )
            try:
                if isinstance(content, BadRecord):
                    raise content
                if isinstance(content, str):
                    new = [opening] if first and len(before) > 0 else []
                    new.append(next(texts))
                    if last:
                        new.append(closing)
                else:
                    ids, mask = self.chat.encode(content)
                    new = [ids]
                    masks.append(mask)
            except BadRecord as error:
                skipped.append(self.skip_record(place, error))
                continue
            arrays += new
            size += sum(map(len, new))
            if last:
                ends.append(size)
        ids = np.concatenate(arrays or [opening[:0]], dtype=token_type(self.tokenizer.vocab_size), casting="unsafe")
        return Encoded(ids, np.concatenate(masks) if masks else None, np.array(ends, np.int64), skipped)

    def skip_record(self, place: str, error: BadRecord) -> str:
        if not self.skip_bad_lines:
            raise DataError(
                f"{place} {error}. To skip such records, set data.skip_bad_lines, or --skip_bad_lines in prepare."
            ) from None
        return f"{place} {error}"


def group_parts(parts: Iterator[Part]) -> Iterator[list[Part]]:
    group: list[Part] = []
    size = 0
    for part in parts:
        group.append(part)
        size += len(part.content) if isinstance(part.content, str) else 2**12
        if size >= GROUP_CHARACTERS or len(group) >= GROUP_PARTS:
            yield group
            group = []
            size = 0
    if group:
        yield group
