"""The tokens that a file gave: JSONL named as text was text, and every text got the tokenizer's frame."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.format_1.chat import ChatEncoder
from jaxlm.data.format_1.records import content_of, fields_in, fields_to_read, no_text
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import TextFile
from jaxlm.data.formats.json_records import parse_line
from jaxlm.data.formats.names import ARRAY_SUFFIXES, kind_suffix
from jaxlm.data.formats.parquet import parquet_records
from jaxlm.data.formats.readers import Document, Reader
from jaxlm.data.store.indexed import token_type
from jaxlm.data.tokenize.encoding import Encoded, Encoder, Part


def mistaken_for_text(file: Path) -> DataError:
    return DataError(
        f"jaxlm 0.1 mistook the array {file} for text, so the work that it began on it cannot go on. "
        "With the tokens in a .npy or a .bin, start anew in another --workdir."
    )


class ReleasedReader(Reader):
    def __iter__(self) -> Iterator[Document]:
        if kind_suffix(self.file) in ARRAY_SUFFIXES:
            raise mistaken_for_text(self.file)
        return super().__iter__()

    def is_json(self, source: TextFile) -> bool:
        kind = kind_suffix(self.file)
        if kind in (".txt", ".text", ".md") and not self.field:
            return False
        if kind in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\[?\s*\{\s*"', source.start[:200]):
            return True
        return any(isinstance(parse_line(line), dict) for line in source.start.split("\n", 2)[:2])

    def columns(self, names: list[str]) -> list[str]:
        columns = fields_to_read(names, self.field)
        if not columns:
            raise DataError(f"{self.file} {no_text(names, self.field)}.")
        return columns

    def rows(self, raw: IO[bytes]) -> Iterator[dict[str, Any]]:
        return parquet_records(self.file, raw, self.columns)

    def document(self, place: str, record: Any) -> Document:
        if isinstance(record, BadRecord):
            return Document(place, record)
        try:
            content: Any = content_of(record, self.field)
            if isinstance(content, str) and isinstance(record, dict) and not self.field:
                found = fields_in(record, None)[0]
                self.guessed = self.guessed or found
                if found != self.guessed:
                    content = content_of(record, self.guessed)
            return Document(place, content)
        except BadRecord as error:
            return Document(place, error)


class ReleasedEncoder(Encoder):
    version = 1

    @cached_property
    def released_chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat_template)

    def reader(self, file: Path) -> Reader:
        return ReleasedReader(file, self.text_field)

    def settings(self, chat: bool) -> list[Any]:
        if self.split_special_tokens:
            raise DataError("data.split_special_tokens cannot apply to a run that jaxlm 0.1 began. Start a new run.")
        template = [self.released_chat.source, self.released_chat.variables] if chat else None
        return [self.version, self.tokenizer.fingerprint, self.text_field, template]

    def encode(self, parts: list[Part], chat: bool) -> Encoded:
        before, after = self.tokenizer.frame
        closing = after if after[-1:] == [self.tokenizer.eod] else [*after, self.tokenizer.eod]
        texts = iter(self.tokenizer.encode([part.content for part in parts if isinstance(part.content, str)]))
        arrays = [np.zeros(0, int)]
        masks = []
        ends = []
        skipped = []
        size = 0
        for part in parts:
            content: Any = part.content
            if not isinstance(content, BadRecord) and isinstance(content, str) == chat:
                raise DataError(f"{part.place} is not of the first record's kind. Keep texts and conversations apart.")
            try:
                if isinstance(content, BadRecord):
                    raise content
                if chat:
                    ids, mask = self.released_chat.encode(content)
                    masks.append(mask)
                else:
                    ids = np.concatenate([before if part.first else [], next(texts), closing if part.last else []])
            except BadRecord as error:
                skipped.append(self.skip_record(part.place, error))
                continue
            arrays.append(ids)
            size += len(ids)
            if part.last:
                ends.append(size)
        ids = np.concatenate(arrays, dtype=token_type(self.tokenizer.vocab_size), casting="unsafe")
        return Encoded(ids, np.concatenate(masks) if masks else None, np.array(ends, np.int64), skipped)
