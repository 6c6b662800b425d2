"""Reads passages to index: DPR's table of id, text and title, or JSON records with those fields."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import RECORD_LIMIT, TextFile, blaming, is_valid
from jaxlm.data.formats.json_records import first_lines, json_records, lines
from jaxlm.data.formats.records import lower_names

DPR_COLUMNS = ["id", "text", "title"]
TEXT_FIELDS = ("text", "contents")


def names_of(cells: Sequence[str]) -> list[str] | None:
    """The columns, if these cells are a header."""
    names = [cell.strip(' "').lower() for cell in cells]
    return None if set(names).isdisjoint(TEXT_FIELDS) else names


def tab_rows(source: TextFile) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines(source):
        try:
            yield number, next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:  # a quote that only belongs to the text
            yield number, line.split("\t")


def csv_rows(source: TextFile, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Here a quoted cell may span lines."""
    text = (line for _, block in source.blocks() for line in io.StringIO(block, newline=""))
    reader = csv.reader(text, delimiter=separator, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise DataError(f"{source.file}, line {reader.line_num} is not CSV: {error}. Mend the file there.") from None


def table_records(source: TextFile) -> Iterator[tuple[int, Any]]:
    """Only a header can show that the separator is not a tab."""
    csv.field_size_limit(RECORD_LIMIT)
    header = next(iter(first_lines(source)), "")
    separator = next((each for each in ",;|" if each in header and names_of(header.split(each))), None)
    columns = None
    for number, cells in csv_rows(source, separator) if separator and "\t" not in header else tab_rows(source):
        if columns is None and names_of(cells):
            columns = names_of(cells)
            continue
        if cells[0].strip().lower() == "id" and (columns is None or names_of(cells)):
            yield number, BadRecord("is a header, which must be the first line and name a column `text`")
        columns = columns or DPR_COLUMNS[: max(len(cells), 2)]
        problem = (
            f"has {len(cells)} cells, where {', '.join(columns)} should stand with {separator or 'tabs'} between them"
        )
        yield number, dict(zip(columns, cells, strict=True)) if len(cells) == len(columns) else BadRecord(problem)


def read_passages(file: Path) -> Iterator[dict[str, str]]:
    """One without an id gets its number, from 1."""
    with blaming(file), file.open("rb") as raw:
        source = TextFile(file, raw)
        records = json_records(source) if source.start.lstrip().startswith(("{", "[")) else table_records(source)
        for number, (line, record) in zip(itertools.count(1), records):
            if isinstance(record, BadRecord):
                raise DataError(f"{file}, line {line} {record}. Mend the file there.")
            record = lower_names(record)
            text = (
                next((record[key] for key in TEXT_FIELDS if key in record), None) if isinstance(record, dict) else None
            )
            if not isinstance(text, str):
                raise DataError(f'{file}, line {line} has no text. Write {{"id": "1", "title": "...", "text": "..."}}.')
            passage = {
                "id": str(record.get("id", record.get("_id", number))),
                "title": str(record.get("title") or ""),
                "text": text,
            }
            if not all(map(is_valid, passage.values())):
                raise DataError(f"{file}, line {line} is not valid UTF-8. Convert the file, with iconv for example.")
            yield passage
