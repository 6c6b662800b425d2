"""Reads the documents in a raw file of any kind. A text file is one document, and so is each record of the others."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.data.chat.records import Conversation
from jaxlm.data.formats import decoding, parquet
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import TextFile, blaming, is_valid, too_long
from jaxlm.data.formats.files import ARCHIVE_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES, kind_suffix
from jaxlm.data.formats.json_records import Broken, json_records, parse_line
from jaxlm.data.formats.records import content_of, fields_in, fields_to_read, no_text

TABLE_SUFFIXES = (".csv", ".tsv")


class Document(NamedTuple):
    place: str  # for messages
    content: str | Iterator[str] | Conversation | BadRecord  # a text file comes in chunks, since it may be huge


def text_chunks(source: TextFile, start: str) -> Iterator[str]:
    line = 1
    column = 0
    for chunk in itertools.chain([start], iter(source.read, "")):
        if not is_valid(chunk):
            line += next(i for i, text in enumerate(chunk.split("\n")) if not is_valid(text))
            raise DataError(f"{source.file}, line {line} is not valid UTF-8. Convert the file, with iconv for example.")
        breaks = chunk.count("\n")
        line = line + breaks
        column = len(chunk) - chunk.rfind("\n") - 1 + (0 if breaks else column)
        if column > decoding.RECORD_LIMIT:
            raise too_long(f"{source.file}, line {line}")
        yield chunk


def is_json(file: Path, start: str, field: str | None) -> bool:
    """The name decides if it names a kind, unless a field is asked of a text file. Otherwise the first lines do."""
    kind = kind_suffix(file)
    if kind in TABLE_SUFFIXES:
        raise DataError(f"{file} is a table, which jaxlm does not read. Save it as JSONL or Parquet.")
    if kind in JSON_SUFFIXES or (kind in TEXT_SUFFIXES and not field):
        return kind in JSON_SUFFIXES
    opening = "".join(start[:200].split())
    return opening.startswith(('{"', '[{"')) or any(
        isinstance(parse_line(line), dict) for line in start.split("\n", 2)[:2]
    )


@dataclass
class Reader:
    file: Path
    field: str | None
    raw: IO[bytes] | None = None
    guessed: str | None = None  # where the first text was, and so where the others must be

    @property
    def bytes_read(self) -> int:
        return self.raw.tell() if self.raw and not self.raw.closed else 0

    def __iter__(self) -> Iterator[Document]:
        with blaming(self.file), self.file.open("rb") as raw:
            self.raw = raw
            if not raw.peek(1) and self.file.suffix.lower() in ARCHIVE_SUFFIXES:
                raise EOFError("it has no bytes")
            if raw.peek(4).startswith(parquet.MAGIC) or self.file.suffix.lower() == ".parquet":
                for row, record in enumerate(parquet.parquet_records(self.file, raw, self.columns), 1):
                    yield self.document(f"{self.file}, row {row}", record)
                return
            source = TextFile(self.file, raw)
            start = source.read()
            if is_json(self.file, start, self.field):
                for line, record in json_records(source, start):
                    yield self.document(f"{self.file}, line {line}", record)
            elif start:
                yield Document(str(self.file), self.with_named_errors(text_chunks(source, start)))

    def with_named_errors(self, chunks: Iterator[str]) -> Iterator[str]:
        with blaming(self.file):  # the caller reads these, outside the block above
            yield from chunks

    def columns(self, names: Sequence[str]) -> list[str]:
        columns = fields_to_read(names, self.field)
        if not columns:
            raise DataError(f"{self.file} {no_text(names, self.field)}.")
        return columns

    def document(self, place: str, record: Any) -> Document:
        try:
            if isinstance(record, Broken):
                raise BadRecord(record.reason)
            content = content_of(record, self.field)
            if isinstance(content, str) and isinstance(record, dict) and not self.field:
                found = fields_in(record, None)[0]
                self.guessed = self.guessed or found
                if found != self.guessed:
                    content = content_of(record, self.guessed)
            return Document(place, content)
        except BadRecord as error:
            return Document(place, error)
