"""Reads documents from text and JSONL files. A text file is one document."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.config.errors import DataError

TEXT_FIELDS = ("text", "content", "document", "body", "raw_content")
MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def lines(file: Path) -> Iterator[str]:
    with file.open("rb") as raw:
        start = raw.read(4)
    encoding = next((name for mark, name in MARKS.items() if start.startswith(mark)), "utf-8")
    with file.open(encoding=encoding, errors="surrogateescape", newline="") as text:
        for number, line in enumerate(text, 1):
            yield valid(line, f"{file}, line {number}")


def valid(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise DataError(f"{place} is not valid UTF-8. Convert the file, with iconv for example.") from None
    return text


def text_of(record: Any, field: str | None, place: str) -> str:
    if not isinstance(record, dict):
        raise DataError(f'{place} is not a JSON object. Write each line as {{"text": "..."}}.')
    name = field or next((name for name in TEXT_FIELDS if name in record), "text")
    if not isinstance(record.get(name), str):
        raise DataError(f"{place} has no text in {name!r}. Its fields are {list(record)}. Set data.text_field.")
    return valid(record[name], place)


def documents(file: Path, field: str | None) -> Iterator[str]:
    try:
        if file.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
            yield "".join(lines(file))
            return
        for number, line in enumerate(lines(file), 1):
            if line.strip():
                yield text_of(json.loads(line), field, f"{file}, line {number}")
    except json.JSONDecodeError as error:
        raise DataError(f"{file}, line {number} is not JSON: {error.msg} at column {error.colno}.") from None
    except (OSError, UnicodeError) as error:
        raise DataError(f"{file} cannot be read: {error}") from None
