"""Finds the conversation in a record."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxlm.base.errors import either
from jaxlm.data.chat.calls import as_declared, calls_in, calls_in_text, objects, parsed, tools_in, without_nulls
from jaxlm.data.chat.conversation import REASONING_FIELDS, Conversation, Message, wrapped
from jaxlm.data.formats.bad_record import BadRecord, checked_text

TURN_FIELDS = ("messages", "conversations", "conversation")
# Alpaca's form, and the prompt and completion pairs of fine-tuning services.
PAIR_FIELDS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
PAIR_EXTRAS = ("history", "input", "context")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
LABEL_FIELDS = ("label", "kto_tag")
# Of a turn, for one that is only context: as fine-tuning services, Axolotl and ms-swift mark it.
LEARN_FIELDS = ("weight", "label", "train", "training", "loss")
TURNS_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"')
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
SIDE_FIELDS = (*SYSTEM_FIELDS, *LABEL_FIELDS, "tools", "functions", "documents", "chat_template_kwargs")
CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def chat_fields(names: Collection[str]) -> list[str]:
    """Those of a record's fields that hold a conversation, the main one first. Empty if it seems to have none."""
    turns = [name for name in TURN_FIELDS if name in names]
    pair = next((pair for pair in PAIR_FIELDS if all(name in names for name in pair)), ())
    extras = [name for name in PAIR_EXTRAS if pair and name in names]
    return [*turns, *pair, *extras, *(["completion"] if turns and not pair and "completion" in names else [])]


def side_fields(names: Collection[str]) -> list[str]:
    """The fields that go with a conversation's turns, wherever those are."""
    return [name for name in (*SIDE_FIELDS, *(MEDIA_FIELDS if chat_fields(names) else ())) if name in names]


def conversation_in(record: Mapping[str, Any]) -> Conversation | None:
    """The conversation in the fields where data sets usually keep one."""
    as_text = [name for name in TURN_FIELDS if isinstance(record.get(name), str) and TURNS_AS_TEXT.match(record[name])]
    if as_text and "text" not in record:
        record = {**record, **{name: parsed(record[name], repr(name)) for name in as_text}}
    # A field named like turns may be only an id.
    fields = chat_fields([name for name in record if name not in TURN_FIELDS or isinstance(record[name], list)])
    if not fields:
        return None
    if fields[0] in TURN_FIELDS:
        turns = record[fields[0]]
        if not (turns and record.get("completion")) or message(turns[-1], set())["role"] == "assistant":
            return conversation(turns, record)
        fields = [fields[0], "completion"]
    prompt = prompt_turns(record, fields[0])
    answer = [record[fields[1]]] if is_turn(record[fields[1]]) else record[fields[1]]
    completion = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    return conversation([*prompt, *completion], record, len(prompt) if isinstance(record[fields[0]], list) else 0)


def is_false(record: Mapping[str, Any], names: Sequence[str]) -> bool:
    return any(str(record[name]).lower() in ("false", "0", "0.0") for name in names if name in record)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def prompt_turns(record: Mapping[str, Any], question: str) -> list[Any]:
    if isinstance(record[question], list):
        return record[question]
    parts = [record[question], *(record[name] for name in ("input", "context") if record.get(name))]
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("has a 'history' that is not a list of [question, answer] pairs")
    texts = [text for pair in history for text in pair]
    texts.append("\n\n".join(checked_text(part, repr(question)) for part in parts))
    return [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)]


def conversation(turns: Sequence[Any], record: Mapping[str, Any], prompt_length: int = 0) -> Conversation:
    """The first `prompt_length` turns are only context."""
    notices = {"media" for name in MEDIA_FIELDS if record.get(name)}
    # No one writes that a user made no call. It is the padding of a table that the record has been through.
    if any(is_turn(turn) and turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in turns):
        turns = without_nulls(list(turns))
    messages = [message(turn, notices) for turn in turns]
    if not any(each["role"] == "assistant" for each in messages[prompt_length:]):
        raise BadRecord("is a conversation with no assistant turn, so there is nothing in it to learn")
    system = next((record[name] for name in SYSTEM_FIELDS if record.get(name)), None)
    if system and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, message({"role": "system", "content": system}, notices))
        prompt_length += 1
    elif system and system != messages[0]["content"]:
        notices.add("second_system")
    if is_false(record, LABEL_FIELDS):
        notices.add("bad_example")

    tools = tools_in(record.get("tools"), "'tools'")
    if "from" in turns[0] or not tools:  # ShareGPT, and OpenAI's first form, have bare functions
        tools = [wrapped(tool) for tool in tools or tools_in(record.get("functions"), "'functions'")]
    for each in messages:
        if "tool_calls" in each:
            each["tool_calls"] = [as_declared(call, tools) for call in each["tool_calls"]]
    context = frozenset(i for i, each in enumerate(messages) if i < prompt_length or is_false(each, LEARN_FIELDS))
    return Conversation(messages, context, tools or None, documents_in(record), options_in(record), frozenset(notices))


def documents_in(record: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Only objects are documents to a template. A field of that name may also hold ids, or where a record came from."""
    documents = record.get("documents")
    is_objects = isinstance(documents, list) and all(isinstance(each, dict) for each in documents)
    return (documents or None) if is_objects else None


def options_in(record: Mapping[str, Any]) -> dict[str, Any]:
    given = objects(record.get("chat_template_kwargs"), "'chat_template_kwargs'")
    return {key: value for each in given for key, value in each.items() if value is not None}


def message(turn: Any, notices: set[str]) -> Message:
    if not isinstance(turn, dict) or not {"role", "from"} & turn.keys():
        raise BadRecord(
            "has a list whose items are not turns with a role and content, or with from and value. "
            "If they are the records, save them as a plain JSON array or as JSONL"
        )
    result = {key: value for key, value in turn.items() if value is not None}
    speaker = str(result.pop("role", result.pop("from", None)))
    content = result.pop("content", result.pop("value", None))
    role = speaker.lower().replace("-", "_")
    if role not in ROLES:
        raise BadRecord(f"has the unknown role {speaker[:50]!r}. The roles are {either(ROLES)}")
    result["role"] = ROLES[role]

    calls = calls_in(result.pop("tool_calls", None), "'tool_calls'")
    calls += map(wrapped, calls_in(result.pop("function_call", None), "'function_call'"))
    if role in CALL_ROLES:
        content, more = ("", []) if calls and not content else calls_in_text(content, f"a {role} turn")
        calls += more
    if calls:
        result["tool_calls"] = calls

    given = [result[name] for name in REASONING_FIELDS if name in result]
    reasoning = next(filter(None, given), given[0] if given else None)
    if content is None and reasoning and not calls:
        content = ""
    if result["role"] == "tool" and content is not None and not isinstance(content, str) and not has_parts(content):
        result["content"] = content if content and isinstance(content, dict | list) else json.dumps(content)
    elif isinstance(content, list):
        result["content"] = text_parts(content, notices) or ""
    elif content is not None or not calls:
        result["content"] = checked_text(content, f"the {speaker} turn")

    # As in transformers, a template finds the reasoning under whichever name it reads.
    if reasoning is None:
        return result
    return result | {"thinking": result.get("thinking") or reasoning, "reasoning_content": reasoning}


def has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") == "text" for part in content)


def text_parts(parts: list[Any], notices: set[str]) -> list[dict[str, str]]:
    texts = []
    for part in parts:
        if isinstance(part, dict) and part.get("text") is None and part.get("type") not in (None, "text"):
            notices.add("media")
        else:
            texts.append(checked_text(part.get("text") if isinstance(part, dict) else part, "each part"))
    return [{"type": "text", "text": text} for text in texts]
