"""Reads the documents in a raw file of any kind. A text file is one document, and so is each record of the others."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.data.chat.calls import without_nulls
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.formats import arrow, parquet
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.csv_records import csv_records
from jaxlm.data.formats.decoding import TextFile, blaming, is_valid, not_text
from jaxlm.data.formats.json_records import first_lines, json_records, parse_line
from jaxlm.data.formats.names import (
    ARCHIVE_SUFFIXES,
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    REFUSED,
    TEXT_SUFFIXES,
    kind_suffix,
)
from jaxlm.data.formats.records import columns_to_read, content_of, obvious_field
from jaxlm.data.formats.token_ids import TokenIds, is_ids


class Document(NamedTuple):
    place: str  # for messages
    content: str | Iterator[str] | Conversation | TokenIds | BadRecord  # a text file may be huge, so it is in chunks


def text_chunks(source: TextFile) -> Iterator[str]:
    # One zero byte makes a file UTF-16, and an array of token ids has that too.
    start = source.start[:4096]
    has_words = not re.search("[\0-\b\x0e-\x1a]", start) and len(start.split()) > len(start) / 40
    if source.encoding.endswith(("-le", "-be")) and not has_words:
        raise not_text(source.file)
    for line, block in source.blocks():
        if not is_valid(block):
            line += next(i for i, text in enumerate(block.split("\n")) if not is_valid(text))
            raise DataError(f"{source.file}, line {line} is not valid UTF-8. Convert the file, with iconv for example.")
        yield block


def unpadded(row: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls by which a table gives each turn, call and tool the keys of all the others."""
    return {name: without_nulls(x) if isinstance(x, list) and not is_ids(x) else x for name, x in row.items()}


@dataclass
class Reader:
    file: Path
    field: str | None
    raw: IO[bytes] | None = None
    guessed: str | None = None  # the field of the first text

    @property
    def bytes_read(self) -> int:
        return self.raw.tell() if self.raw and not self.raw.closed else 0

    def __iter__(self) -> Iterator[Document]:
        for place, record in self.records():
            yield Document(place, record) if isinstance(record, Iterator) else self.document(place, record)

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each with its place. A text file gives its chunks."""
        with blaming(self.file), self.file.open("rb") as raw:
            self.raw = raw
            if not raw.peek(1) and self.file.suffix.lower() in ARCHIVE_SUFFIXES:
                raise DataError(f"{self.file} is a truncated archive, with no bytes. Download or copy it again.")
            rows = self.table_rows(raw)
            if rows is not None:
                for row, record in enumerate(rows, 1):
                    yield f"{self.file}, row {row}", record
                return
            if kind_suffix(self.file) in REFUSED:
                raise DataError(f"{self.file} is {REFUSED[kind_suffix(self.file)]}.")
            source = TextFile(self.file, raw)
            is_csv = kind_suffix(self.file) in CSV_SUFFIXES
            if is_csv or self.is_json(source):
                for line, record in csv_records(source, self.field) if is_csv else json_records(source):
                    yield f"{self.file}, line {line}", record
            elif source.start:
                yield str(self.file), text_chunks(source)

    def is_json(self, source: TextFile) -> bool:
        """A file named as text needs more proof, since prose may begin with an example."""
        kind = kind_suffix(self.file)
        opens = "".join(source.start[:200].split()).startswith(('{"', '[{"'))
        lines = first_lines(source)
        if kind in TEXT_SUFFIXES and not self.field:
            objects = [isinstance(parse_line(line), dict) for line in lines if line.lstrip()[0] == "{"]
            closes = not source.is_short or source.start.rstrip().endswith(("}", "]"))
            is_jsonl = any(objects) and len(objects) > len(lines) / 2
            return kind != ".md" and (is_jsonl or (opens and closes and not isinstance(parse_line(lines[0]), dict)))
        return kind in JSON_SUFFIXES or opens or any(isinstance(parse_line(line), dict) for line in lines[:2])

    def table_rows(self, raw: io.BufferedReader) -> Iterator[dict[str, Any]] | None:
        """None unless the file is Parquet or Arrow."""
        suffix = self.file.suffix.lower()
        if raw.peek(4).startswith(parquet.MAGIC) or suffix == ".parquet":
            return self.rows(raw)
        if raw.peek(8).startswith(arrow.FILE_MAGIC + b"\0\0") or suffix in ARROW_SUFFIXES:
            return map(unpadded, arrow.arrow_records(self.file, raw, self.columns))
        return None

    def columns(self, names: list[str]) -> list[str]:
        return columns_to_read(self.file, names, self.field)

    def rows(self, raw: IO[bytes]) -> Iterator[dict[str, Any]]:
        return map(unpadded, parquet.parquet_records(self.file, raw, self.columns))

    def document(self, place: str, record: Any) -> Document:
        try:
            content = record if isinstance(record, BadRecord) else content_of(record, self.field, self.guessed)
        except BadRecord as error:
            return Document(place, error)
        if not self.guessed and isinstance(content, str) and isinstance(record, dict):
            self.guessed = obvious_field(record)
        return Document(place, content)
