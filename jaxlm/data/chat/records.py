"""Finds the conversation in a record."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxlm.base.errors import either
from jaxlm.data.formats.bad_record import BadRecord, checked_text

Conversation = list[dict[str, Any]]  # messages with a `role` and a `content`, as chat templates take them

TURN_FIELDS = ("messages", "conversations", "conversation")
# Alpaca's form, and the prompt and completion pairs of fine-tuning services.
PAIR_FIELDS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
PAIR_EXTRAS = ("history", "input", "context")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


def chat_fields(names: Collection[str]) -> list[str]:
    """Those of a record's fields that hold a conversation, the main one first. Empty if it seems to have none."""
    for turns in TURN_FIELDS:
        if turns in names:
            return [turns, *side_fields(names)]
    for pair in PAIR_FIELDS:
        if all(name in names for name in pair):
            return [name for name in (*pair, *PAIR_EXTRAS) if name in names] + side_fields(names)
    return []


def side_fields(names: Collection[str]) -> list[str]:
    """The fields that go with a conversation's turns, wherever those are."""
    return [name for name in ("system",) if name in names]


def conversation_in(record: Mapping[str, Any]) -> Conversation | None:
    """The conversation in the fields where data sets usually keep one."""
    # A field named like turns may be only an id.
    fields = chat_fields([name for name in record if name not in TURN_FIELDS or isinstance(record[name], list)])
    if not fields:
        return None
    return conversation(record[fields[0]] if fields[0] in TURN_FIELDS else pair_turns(record, *fields[:2]), record)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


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


def conversation(turns: Sequence[Any], record: Mapping[str, Any]) -> Conversation:
    system = record.get("system")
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
