"""Finds the text, the conversation or the token ids in a record. Its fields' names may be in any letter case."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, did_you_mean
from jaxlm.data.chat import records as chat
from jaxlm.data.formats.bad_record import BadRecord, checked_text
from jaxlm.data.formats.token_ids import BESIDE_IDS, ID_FIELDS, TokenIds, is_ids, token_ids

TEXT_FIELDS = ("text", "content", "raw_content", "document", "body")
Content = str | chat.Conversation | TokenIds


def lower_names(value: Any) -> Any:
    """An object, or each in a list of them, with each name in lower case unless that name is taken."""
    if isinstance(value, dict):
        return {name if name.lower() in value else name.lower(): item for name, item in value.items()}
    is_list_of_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(lower_names, value)) if is_list_of_objects else value


def obvious_field(names: Collection[str]) -> str | None:
    lower = [name.lower() for name in names if name not in chat.TURN_FIELDS]  # such a field may be only an id
    return next((name for name in TEXT_FIELDS if name in lower), lower[0] if len(lower) == 1 else None)


def usual_columns(names: Collection[str], field: str | None) -> list[str]:
    """Those named `field`, or else as a text, a conversation or token ids usually are."""
    usual = [*chat.chat_fields([name.lower() for name in names]), *TEXT_FIELDS, *ID_FIELDS]
    return [name for name in names if name.lower() in ([field.lower()] if field else usual)]


def columns_to_read(file: Path, names: Collection[str], field: str | None) -> list[str]:
    """Those that can hold the content. With no `field` they are guessed."""
    lower = [name.lower() for name in names]
    wanted = [field.lower(), field.lower().split(".")[0]] if field else [*chat.chat_fields(lower), obvious_field(names)]
    if not set(wanted).isdisjoint(lower):
        beside = [*chat.side_fields(lower), *(BESIDE_IDS if field else ())]
        return [name for name in names if name.lower() in (*wanted, *beside)]
    if field or set(ID_FIELDS).isdisjoint(lower):
        raise DataError(f"{file} {no_text(names, field)}.")
    return list(names)  # only a row tells whether `tokens` holds ids, or their number


def field_of_ids(record: dict[str, Any]) -> str | None:
    return next((name for name in ID_FIELDS if is_ids(record.get(name), name)), None)


def no_text(names: Collection[str], field: str | None) -> BadRecord:
    problem = f"has no field {field!r}.{did_you_mean(field, names)}" if field else "has no obvious text field."
    listed = ", ".join(map(repr, list(names)[:30])) or "none"
    if not field and {"chosen", "rejected"} <= {name.lower() for name in names}:
        problem += " Pairs are for training with objective=dpo, which evaluates on them too."
    return BadRecord(f"{problem} Its fields are {listed}. Name one with data.text_field, or --text_field in prepare")


def content_at(record: dict[str, Any], field: str | None) -> Content:
    """`field` may be a path, such as `meta.text`."""
    value: Any = record
    for name in [field or ""] if field in record else (field or "").split("."):
        fields = (value if name in value else lower_names(value)) if isinstance(value, dict) else {}
        if value is record and name not in fields and name.lower() not in fields:
            raise no_text(record, field)
        value = fields.get(name, fields.get(name.lower()))
    if is_ids(value, name):
        return token_ids(value, name, lower_names(fields))
    if isinstance(value, list):
        return chat.conversation(lower_names(value), lower_names(record))
    return checked_text(value, repr(field))


def content_of(record: Any, field: str | None, guessed: str | None = None) -> Content:
    """`guessed` is where a file's first text was, and so where the others must be."""
    if isinstance(record, str):
        return checked_text(record, "it")
    if is_ids(record):
        return token_ids(record, "the record", {})
    lower = lower_names(record)
    if isinstance(record, list) and record and chat.is_turn(lower[0]):
        return chat.conversation(lower, {})
    if not isinstance(record, dict):
        raise BadRecord('is not a JSON object. Write each record as {"text": "..."}')
    if field:
        return content_at(record, field)
    if chat.is_turn(lower):
        raise BadRecord('is a single turn. Write each conversation as {"messages": [...]}')
    # Beside a `text`, an `Instruction` and a `Response` are what that was made from.
    found = chat.conversation_in(record if "text" in record else {key: lower_names(x) for key, x in lower.items()})
    return content_at(record, guessed or obvious_field(record) or field_of_ids(lower)) if found is None else found
