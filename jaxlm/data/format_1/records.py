"""The text or the conversation that a record gave."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxlm.base.errors import did_you_mean, either
from jaxlm.data.formats.bad_record import BadRecord, checked_text

Conversation = list[dict[str, Any]]  # messages with a `role` and a `content`, as chat templates take them

TEXT_FIELDS = ("text", "content", "raw_content", "document", "body")
TURN_FIELDS = ("messages", "conversations", "conversation")
# Alpaca's form, and the prompt and completion pairs of fine-tuning services.
PAIR_FIELDS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
PAIR_EXTRAS = ("system", "history", "input", "context")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


def fields_to_read(names: Collection[str], field: str | None) -> list[str]:
    """Those of a record's fields that hold its text or conversation, the main one first. None is a guess."""
    if field:
        return [name for name in names if name in (field, field.partition(".")[0])][:1]
    lower = {name.lower(): name for name in names}
    for turns in TURN_FIELDS:
        if turns in names:
            return [name for name in (turns, "system", *TEXT_FIELDS) if name in names]
    for pair in PAIR_FIELDS:
        if all(name in names for name in pair):
            return [name for name in (*pair, *PAIR_EXTRAS) if name in names]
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


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def content_of(record: Any, field: str | None) -> str | Conversation:
    if isinstance(record, str):
        return checked_text(record, "it")
    if isinstance(record, list) and record and is_turn(record[0]):
        return conversation(record, None)
    if not isinstance(record, dict):
        raise BadRecord('is not a JSON object. Write each record as {"text": "..."}')
    if is_turn(record) and not field:
        raise BadRecord('is a single turn. Write each conversation as {"messages": [...]}')
    fields = fields_in(record, field)
    if not fields:
        raise no_text(record.keys(), field)
    value = record[fields[0]]
    if field and field not in record:  # a path such as `meta.text`
        for name in field.split(".")[1:]:
            value = value.get(name) if isinstance(value, dict) else None
    if isinstance(value, list):
        return conversation(value, record.get("system"))
    if tuple(fields[:2]) in PAIR_FIELDS:
        return conversation(pair_turns(record, *fields[:2]), record.get("system"))
    return checked_text(value, repr(field or fields[0]))


def pair_turns(record: Mapping[str, Any], question: str, answer: str) -> list[Any]:
    parts = [record[question], *(record[name] for name in ("input", "context") if record.get(name))]
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("has a 'history' that is not a list of [question, answer] pairs")
    pairs = [*history, ("\n\n".join(checked_text(part, repr(question)) for part in parts), record[answer])]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def conversation(turns: Sequence[Any], system: Any) -> Conversation:
    messages = [message(turn) for turn in turns]
    if not any(each["role"] == "assistant" for each in messages):
        raise BadRecord("is a conversation with no assistant turn, so there is nothing in it to learn")
    if system and messages[0]["role"] != "system":
        messages.insert(0, message({"role": "system", "content": system}))
    return messages


def message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict) or not {"role", "from"} & turn.keys():
        raise BadRecord(
            "has a list whose items are not turns with a role and content, or with from and value. "
            "If they are the records, save them as a plain JSON array or as JSONL"
        )
    role = turn.get("role", turn.get("from"))
    content = turn.get("content", turn.get("value"))
    if str(role).lower() not in ROLES:
        raise BadRecord(f"has the unknown role {str(role)[:50]!r}. The roles are {either(ROLES)}")
    if isinstance(content, list):  # the form that has parts
        content = "".join(checked_text(p.get("text") if isinstance(p, dict) else p, "each part") for p in content)
    extras = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    content = "" if content is None and turn.get("tool_calls") else checked_text(content, f"the {role} turn")
    return extras | {"role": ROLES[str(role).lower()], "content": content}
