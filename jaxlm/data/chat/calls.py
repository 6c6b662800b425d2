"""Reads a record's tools and calls, which data sets store as objects or as JSON in a string."""

import json
import re
from typing import Any

from jaxlm.data.chat.conversation import function_of, with_function, wrapped
from jaxlm.data.formats.bad_record import BadRecord

MAY_BE_NULL = ("default", "const")  # in a JSON schema
CALL_START = re.compile(r"(?:\s|</?tool_call>)*+(?=.)", re.DOTALL)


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
    is_text = isinstance(value, str)  # which no table pads
    return tools if is_text or without_nulls(tools, MAY_BE_NULL) == tools else without_nulls(tools)


def calls_in(value: Any, name: str) -> list[dict[str, Any]]:
    calls = ({key: item for key, item in call.items() if item is not None} for call in objects(value, name))
    return list(filter(None, calls))


def calls_in_text(content: Any, name: str) -> tuple[str, list[dict[str, Any]]]:
    """The reasoning and the calls of a ShareGPT turn: a list of calls, or one after another, with or without tags."""
    thought = ""
    values = [content]
    if isinstance(content, str):
        if content.lstrip().startswith("<think>") and "</think>" in content:
            thought = "".join(content.partition("</think>")[:2])
        values = []
        end = len(thought)
        while gap := CALL_START.match(content, end):
            try:
                value, end = json.JSONDecoder().raw_decode(content, gap.end())
            except ValueError as error:
                raise BadRecord(f"has text in {name} that is not valid JSON ({error})") from None
            values.append(value)
    calls = [wrapped(call) for value in values for call in calls_in(value, name)]
    if not calls or not all(function_of(call).get("name") for call in calls):
        raise BadRecord(f'has something other than calls in {name}. Write each as {{"name": ..., "arguments": ...}}')
    return thought, calls


def with_integers(value: Any, schema: Any) -> Any:
    """A table makes floats of a column's integers if one value in it is a float. The tool's schema tells them apart."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(schema.get("properties"), dict):
        return {key: with_integers(item, schema["properties"].get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item, schema.get("items")) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer" else value


def as_declared(call: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    function = function_of(call)
    tool = next((each for each in map(function_of, tools) if each.get("name") == function.get("name")), None)
    if tool is None or not isinstance(function.get("arguments"), dict):
        return call
    return with_function(call, arguments=with_integers(function["arguments"], tool.get("parameters")))
