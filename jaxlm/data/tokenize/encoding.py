"""Turns one raw file's documents into groups of token ids, using every core."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.encoder import ChatEncoder, Labelled
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.readers import Reader
from jaxlm.data.formats.token_ids import TokenIds
from jaxlm.data.store.indexed import token_type
from jaxlm.data.tokenize.pieces import PIECE, pieces
from jaxlm.data.tokenize.spelt import SplitTokenizer, special_pattern
from jaxlm.data.tokenize.tokenizer import Tokenizer

GROUP_CHARACTERS = 2**21
GROUP_PARTS = 2**14


class Part(NamedTuple):
    """A record, or a piece of a long text."""

    place: str
    content: str | Conversation | TokenIds | BadRecord
    first: bool = True
    last: bool = True


class Notice(NamedTuple):
    kind: str  # a key of `NOTICES`
    place: str
    times: int = 1


class Encoded(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None  # for conversations
    ends: np.ndarray  # where documents end in `ids`
    skipped: list[str]
    notices: Sequence[Notice] = ()
    unclosed: int = 0  # rows of ids whose last is not the end token


@dataclass(frozen=True)
class Encoder:
    """All that decides which tokens a file gives."""

    version: ClassVar[int] = 2  # of the rules; raise it when a file would give other tokens, and keep the old ones

    tokenizer: Tokenizer
    text_field: str | None = None
    chat_template: str | None = None
    skip_bad_lines: bool = False
    split_special_tokens: bool = False

    @cached_property
    def split(self) -> SplitTokenizer | None:
        return SplitTokenizer(self.tokenizer) if self.split_special_tokens else None

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat_template, self.split)

    def reader(self, file: Path) -> Reader:
        return Reader(file, self.text_field)

    def settings(self, chat: bool) -> list[Any]:
        """With the files' content, they are the cache's key."""
        template = [self.chat.source, self.chat.variables] if chat else None
        return [self.version, self.tokenizer.fingerprint, self.text_field, template, self.split_special_tokens]

    def parts(self, reader: Reader) -> Iterator[Part]:
        for place, content in reader:
            if not isinstance(content, Iterator) and (not isinstance(content, str) or len(content) < 2 * PIECE):
                if content != "":
                    yield Part(place, content)
                continue
            cut = pieces([content] if isinstance(content, str) else content, self.split or self.tokenizer)
            held = next(cut)
            first = True
            for piece in cut:
                yield Part(place, held, first, last=False)
                held = piece
                first = False
            yield Part(place, held, first)

    def check_kind(self, place: str, content: object, chat: bool) -> None:
        if isinstance(content, str if chat else Conversation):
            kind = "plain text among conversations" if chat else "a conversation among plain texts"
            raise DataError(f"{place} is {kind}. Keep the two kinds apart, and give each as a source in data.mixture.")

    def encode(self, parts: list[Part], chat: bool) -> Encoded:
        for part in parts:
            self.check_kind(part.place, part.content, chat)
        kinds = {type(part.content) for part in parts}
        if TokenIds in kinds or kinds == {BadRecord}:  # neither needs a tokenizer
            return self.encode_ids(parts, chat)
        return self.encode_conversations(parts) if chat else self.encode_texts(parts)

    def joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays or [np.zeros(0)], dtype=token_type(self.tokenizer.vocab_size), casting="unsafe")

    def encode_ids(self, parts: list[Part], chat: bool) -> Encoded:
        """Nothing is added to them, since a row may be a block that ends in the middle of a document."""
        kept = []
        skipped = []
        notices = []
        for place, content, *_ in parts:
            row = self.checked_ids(place, content, chat)
            if isinstance(row, BadRecord):
                skipped.append(self.skip_record(place, row))
            elif chat and (len(row.ids) < 2 or (row.mask is not None and not row.mask[1:].any())):
                notices.append(Notice("nothing_learnt", place))
            elif len(row.ids):
                kept.append(row)
                if not chat and self.tokenizer.name and self.tokenizer.eod not in row.ids:
                    notices.append(Notice("no_end_token", place))
        masks = [np.ones(len(row.ids), bool) if row.mask is None else row.mask for row in kept] if chat else []
        mask = np.concatenate(masks, dtype=np.uint8) if masks else None
        ends = np.cumsum([len(row.ids) for row in kept], dtype=np.int64)
        unclosed = sum(int(row.ids[-1]) != self.tokenizer.eod for row in kept)
        return Encoded(self.joined([row.ids for row in kept]), mask, ends, skipped, notices, unclosed)

    def checked_ids(self, place: str, content: object, chat: bool) -> TokenIds | BadRecord:
        if isinstance(content, BadRecord):
            return content
        if not isinstance(content, TokenIds):
            raise DataError(f"{place} is text among records of token ids. Keep the two kinds in separate files.")
        if content.mask is not None and not chat:
            raise DataError(
                f"{place} leaves some tokens out of the loss, and the first record leaves out none. "
                "Put such a record first, or give each kind as a source in data.mixture."
            )
        size = self.tokenizer.vocab_size
        outside = content.ids[(content.ids < 0) | (content.ids >= size)]
        if len(outside):
            owner = self.tokenizer.name or "model.vocab_size"
            fix = "Name the tokenizer that made the data"
            return BadRecord(f"has the token id {outside[0]}, outside the {size:,} tokens of {owner}. {fix}")
        return content

    def encode_conversations(self, parts: list[Part]) -> Encoded:
        """Each is left as its template renders it."""
        wanted = {
            i: part.content
            for i, part in enumerate(parts)
            if isinstance(part.content, Conversation) and "bad_example" not in part.content.notices
        }
        encoded = self.chat.encode(list(wanted.values()), [parts[i].place for i in wanted])
        results = dict(zip(wanted, encoded, strict=True))
        kept = []
        skipped = []
        notices = []
        for i, part in enumerate(parts):
            result = results.get(i, part.content)
            if isinstance(result, BadRecord):
                skipped.append(self.skip_record(part.place, result))
            elif isinstance(result, Labelled):
                kept.append(result)
                notices += [Notice(kind, part.place, times) for kind, times in result.notices.items()]
            else:
                notices.append(Notice("bad_example", part.place))
        mask = np.concatenate([each.mask for each in kept]) if kept else None
        ends = np.cumsum([len(each.ids) for each in kept], dtype=np.int64)
        return Encoded(self.joined([each.ids for each in kept]), mask, ends, skipped, notices)

    def encode_texts(self, parts: list[Part]) -> Encoded:
        """Each gets the tokenizer's frame and the end token, unless it has them."""
        skipped = [self.skip_record(part.place, part.content) for part in parts if isinstance(part.content, BadRecord)]
        texts = [part.content for part in parts if isinstance(part.content, str)]
        parts = [part for part in parts if isinstance(part.content, str)]
        encoded = (self.split or self.tokenizer).encode(texts)
        with_special = set() if self.split else self.holding_special(encoded)
        before, after = self.tokenizer.frame
        opening = np.array(before, int)
        closing = np.array(after if after[-1:] == [self.tokenizer.eod] else [*after, self.tokenizer.eod])
        arrays = []
        ends = []
        notices = []
        size = 0
        for i, (part, ids) in enumerate(zip(parts, encoded, strict=True)):
            if i in with_special:
                ids, spelt = self.unframed(texts[i], ids, before if part.first else [], closing if part.last else [])
                notices += [Notice("special_tokens", part.place, spelt)] if spelt else []
            new = [opening, ids] if part.first and before else [ids]
            if part.last:
                new.append(closing)
            arrays += new
            size += sum(map(len, new))
            if part.last:
                ends.append(size)
        return Encoded(self.joined(arrays), None, np.array(ends, np.int64), skipped, notices)

    def holding_special(self, texts: list[np.ndarray]) -> set[int]:
        """Which of the texts have a special token."""
        ids = self.joined(texts)
        special = list(self.tokenizer.special.values())
        # They usually lie together, and comparing every id is much quicker than looking it up.
        near = np.flatnonzero((ids >= min(special)) & (ids <= max(special)))
        places = near[np.isin(ids[near], special)]
        return set(np.searchsorted(np.cumsum([len(ids) for ids in texts]), places, side="right").tolist())

    def unframed(self, text: str, ids: np.ndarray, opening: Any, closing: Any) -> tuple[np.ndarray, int]:
        """The ids without those of the frame that the text spells out, and how many other special tokens it does."""
        spelt = list(special_pattern(self.tokenizer).finditer(text))
        special = [self.tokenizer.special[found[0]] for found in spelt]
        if len(closing) and spelt and special[-1] in closing and text[spelt[-1].end() :].isspace():
            ids = self.tokenizer.encode([text.rstrip()])[0]  # a file's last newline
        for token in opening:
            if special[:1] == [token] and ids[:1].tolist() == [token]:
                ids = ids[1:]
                del special[0]
        for token in reversed(closing):
            if special[-1:] == [token] and ids[-1:].tolist() == [token]:
                ids = ids[:-1]
                del special[-1]
        return ids, len(special)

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
        content = part.content.ids if isinstance(part.content, TokenIds) else part.content
        size += len(content) if isinstance(content, str | np.ndarray) else 2**12
        if size >= GROUP_CHARACTERS or len(group) >= GROUP_PARTS:
            yield group
            group = []
            size = 0
    if group:
        yield group
