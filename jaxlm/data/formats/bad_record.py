"""The error for one record, which `data.skip_bad_lines` may skip."""

from typing import Any

from jaxlm.data.formats.decoding import is_valid


class BadRecord(Exception):
    """Its text goes on from the record's place: `a.jsonl, line 3 ...`."""


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"has {'null' if value is None else f'a {type(value).__name__}'} where {name} should be text")
    if not is_valid(value):
        raise BadRecord("is not valid UTF-8, or has half of a surrogate pair. Convert the file, with iconv for example")
    return value
