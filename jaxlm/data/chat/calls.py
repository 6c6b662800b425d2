"""Reads a record's tools and calls, which data sets store as objects or as JSON in a string."""

import json
from typing import Any

from jaxlm.data.formats.bad_record import BadRecord

MAY_BE_NULL = ("default", "const")  # in a JSON schema


def parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise BadRecord(f"has text in {name} that is not valid JSON ({error})") from None


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value, name) or []
    items = [parsed(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"has something other than a list of objects in {name}")
    return items


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Parquet gives each object the keys of all the others in its column, with null for a value."""
    if isinstance(value, dict):
        return {key: without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def tools_in(value: Any, name: str) -> list[dict[str, Any]]:
    """Null means something in a schema only as a default, and not even there if other keys are padded."""
    tools = objects(value, name)
    return tools if without_nulls(tools, MAY_BE_NULL) == tools else without_nulls(tools)


def calls_in(value: Any, name: str) -> list[dict[str, Any]]:
    calls = objects(value, name)
    return [{key: item for key, item in call.items() if item is not None} for call in calls]
