"""Finds the text, or the conversation, in a record."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxlm.base.errors import did_you_mean
from jaxlm.data.chat.records import (
    TURN_FIELDS,
    Conversation,
    chat_fields,
    conversation,
    conversation_in,
    is_turn,
    side_fields,
)
from jaxlm.data.formats.bad_record import BadRecord, checked_text

TEXT_FIELDS = ("text", "content", "raw_content", "document", "body")


def fields_to_read(names: Collection[str], field: str | None) -> list[str]:
    """Those of a record's fields that hold its text or conversation, the main one first. None is a guess."""
    if field:
        chosen = [name for name in names if name in (field, field.partition(".")[0])][:1]
        return chosen and chosen + [name for name in side_fields(names) if name not in chosen]
    lower = {name.lower(): name for name in names}
    chat = chat_fields(names)
    if chat:
        return chat + [name for name in TEXT_FIELDS if name in names]
    for text in TEXT_FIELDS:
        if text in lower:
            return [text if text in names else lower[text]]
    return list(names) if len(names) == 1 else []


def no_text(names: Collection[str], field: str | None) -> BadRecord:
    problem = f"has no field {field!r}.{did_you_mean(field, names)}" if field else "has no obvious text field."
    listed = ", ".join(map(repr, list(names)[:30])) or "none"
    return BadRecord(f"{problem} Its fields are {listed}. Name one with data.text_field, or --text_field in prepare")


def fields_in(record: Mapping[str, Any], field: str | None) -> list[str]:
    # A field named like turns may be only an id.
    names = [name for name in record if field or name not in TURN_FIELDS or isinstance(record[name], list)]
    return fields_to_read(names, field)


def content_of(record: Any, field: str | None) -> str | Conversation:
    if isinstance(record, str):
        return checked_text(record, "it")
    if isinstance(record, list) and record and is_turn(record[0]):
        return conversation(record, {})
    if not isinstance(record, dict):
        raise BadRecord('is not a JSON object. Write each record as {"text": "..."}')
    if is_turn(record) and not field:
        raise BadRecord('is a single turn. Write each conversation as {"messages": [...]}')
    found = None if field else conversation_in(record)
    if found is not None:
        return found
    fields = fields_in(record, field)
    if not fields:
        raise no_text(record.keys(), field)
    value = record[fields[0]]
    if field and field not in record:  # a path such as `meta.text`
        for name in field.split(".")[1:]:
            value = value.get(name) if isinstance(value, dict) else None
    if isinstance(value, list):
        return conversation(value, record)
    return checked_text(value, repr(field or fields[0]))
