"""Streams the records of JSONL, of a JSON array, or of indented objects one after another, whatever the file's name."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from jaxlm.base.errors import DataError
from jaxlm.data.formats import decoding
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import TextFile, too_long

DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing
BLANK = " \t\r\n\ufeff"  # joining files leaves byte-order marks between records
GAP = re.compile(f"[{BLANK},]*")
TOO_DEEP = "is nested too deeply, or has a number too long to read"


def parse_line(line: str) -> Any:
    try:
        return orjson.loads(line)  # three times as fast; the standard parser is more lenient, and says more
    except orjson.JSONDecodeError:
        pass
    try:
        return DECODER.decode(line.strip(BLANK))
    except json.JSONDecodeError as error:
        return BadRecord(f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except (RecursionError, ValueError):
        return BadRecord(TOO_DEEP)


def first_lines(source: TextFile) -> list[str]:
    return [line for line in re.split(r"[\r\n]+", source.start.lstrip(BLANK), maxsplit=50)[:50] if line.strip()]


def lines(source: TextFile) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for first, block in source.blocks():
        if not block.isspace():
            block = block.replace("\r\n", "\n").replace("\r", "\n") if "\r" in block else block
            yield from ((number, line) for number, line in enumerate(block.split("\n"), first) if line.strip(BLANK))


def values(source: TextFile) -> Iterator[tuple[int, Any]]:
    """JSON values that may span lines, or an array's items, read with no more than one of them in memory."""
    text = ""
    start = 0
    line = 1
    in_array = False
    while True:
        at = GAP.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, at)
        if text.startswith("]" if in_array else "[", at):
            in_array = not in_array
            start = at + 1
            continue
        try:
            value, start = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            held = len(text) - at
            if held > decoding.RECORD_LIMIT:
                raise too_long(f"{source.file}, the record at line {line}") from None
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            more = source.read(min(max(held, decoding.CHUNK), decoding.RECORD_LIMIT + 1 - held)) if cut_off else ""
            if not (more or held or in_array):
                return
            if not more:
                line += text.count("\n", at, error.pos)
                reason = error.msg.removesuffix(" at") + ("; the file may be cut short" if cut_off else "")
                raise DataError(f"{source.file}, line {line} is not JSON: {reason}. Mend the file there.") from None
            text = text[at:] + more
            start = 0
        except (RecursionError, ValueError):
            raise DataError(f"{source.file}, line {line} {TOO_DEEP}. Mend the file there.") from None
        else:
            yield line, value
            line += text.count("\n", at, start)


def json_records(source: TextFile) -> Iterator[tuple[int, Any]]:
    """Each record with the number of its first line. A `BadRecord` stands for a line that cannot be read."""
    first, *others = first_lines(source) or [""]
    # One broken line at the top does not make JSONL anything else.
    whole_lines = any(line.startswith("{") and isinstance(parse_line(line), dict) for line in others[:1])
    is_array = re.match(r'\[\s*($|[\]\[{"])', first) and not re.match(r'(?i)\[\s*\{\s*"(role|from)".*\]\s*$', first)
    if is_array or (first.startswith("{") and others and not whole_lines and not first.rstrip().endswith("}")):
        return values(source)
    return ((number, parse_line(line)) for number, line in lines(source))
