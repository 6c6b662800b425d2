"""Streams the rows of a CSV or TSV file as records, named by its header."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.data.formats import decoding
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import TextFile
from jaxlm.data.formats.names import kind_suffix
from jaxlm.data.formats.records import no_text, usual_columns

HEADER_WITHIN = 20  # lines that are not blank


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]  # "" for a column with no name, such as pandas' index
    is_spaced: bool  # a space follows each separator

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name]

    @property
    def has_only_words(self) -> bool:
        return all(re.fullmatch(r"\w+", name) for name in self.named)


def lines_of(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")  # `splitlines` would also cut at a form feed or U+2028


def names_in(cells: list[str]) -> list[str]:
    return [cell.strip(' \t\r\n\xa0\ufeff"') for cell in cells]


def as_header(number: int, line: str, separators: str) -> Header:
    """Cut by the separator that gives the most cells."""
    cuts = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in separators}
    separator = max(cuts, key=lambda each: len(cuts[each]))
    return Header(number, separator, names_in(cuts[separator]), f"{separator} " in line)


def find_header(source: TextFile, field: str | None) -> Header | None:
    """The first line that names a column to read. Only lines with fewer cells, such as a title, may stand above it."""
    separators = "\t,;|" if kind_suffix(source.file) == ".tsv" else ",;\t|"
    lines = ((number, line) for number, line in enumerate(lines_of(source.start), 1) if re.search(r"\w", line))
    headers = [as_header(number, line, separators) for number, line in itertools.islice(lines, HEADER_WITHIN)]
    if not headers:
        return None
    widest = 0
    for header in headers:
        if usual_columns(header.named, field) and (len(header.named) > widest or widest == 1):
            return header
        widest = max(widest, len(header.named))
    first = headers[0]
    is_title = any(second.has_only_words and len(second.named) > 1 for second in headers[1:2])
    if len(first.named) == 1 and first.has_only_words and not (field or is_title):  # the only column
        return first
    shown = next((header for header in headers if len(header.named) > 1), first)
    names = [name[:40] for name in shown.named]
    raise DataError(
        f"{source.file}, line {shown.line} {no_text(names, field)}. If that line is no header, add one above it."
    )


def rows_below(header: Header, source: TextFile) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Each with the number of its first line. After a bad one it goes on from that one's second line, since a quote
    that is never closed takes in the good rows that follow."""
    lines = (line for _, block in source.blocks() for line in lines_of(block))
    lines = itertools.islice(lines, header.line, None)  # type: ignore[assignment]
    again = collections.deque[str]()
    taken: list[str] = []  # the lines of the row that is being read

    def next_line() -> str:
        taken.append(again.popleft() if again else next(lines))
        return taken[-1]

    number = header.line + 1
    while True:
        taken.clear()
        options: dict[str, Any] = dict(delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
        row: list[str] | BadRecord | None
        try:
            row = next(csv.reader(iter(next_line, None), **options), None)
        except csv.Error as error:
            row = BadRecord(f"is not CSV: {error}. Put a cell that has a quote in quotes, and double its own")
        if row is None:
            return
        if header.separator == "\t" and is_unquoted(taken, row, len(header.names)):
            row = taken[0].rstrip("\r\n").split("\t")
            used = 1
        else:
            used = 1 if isinstance(row, BadRecord) else len(taken)
        again.extendleft(reversed(taken[used:]))
        yield number, row
        number += used


def is_unquoted(lines: list[str], row: list[str] | BadRecord, width: int) -> bool:
    """Many TSV files quote nothing, so that a quote only belongs to the text, and each line is a row."""
    return isinstance(row, BadRecord) or (len(lines) > 1 < width and all(x.count("\t") == width - 1 for x in lines))


def record_of(header: Header, cells: list[str]) -> dict[str, str] | BadRecord:
    least = max(i for i, name in enumerate(header.names, 1) if name)
    if len(cells) < least or any(cell.strip() for cell in cells[least:]):
        return BadRecord(
            f"has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header in line {header.line} has {least}. "
            f"Put a cell that holds {header.separator!r} or a line end in quotes"
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}


def csv_records(source: TextFile, field: str | None) -> Iterator[tuple[int, Any]]:
    """Each record with the number of its first line. A `BadRecord` stands for a row that cannot be read."""
    csv.field_size_limit(decoding.RECORD_LIMIT)
    header = find_header(source, field)
    if header is None:
        return
    for name in usual_columns(header.named, field):
        if header.names.count(name) > 1:
            raise DataError(f"{source.file}, line {header.line} names two columns {name!r}. Rename one.")
    for number, row in rows_below(header, source):
        if isinstance(row, BadRecord):
            yield number, row
        elif any(cell.strip() for cell in row) and names_in(row) != header.names:  # joined files repeat the header
            yield number, record_of(header, row)
