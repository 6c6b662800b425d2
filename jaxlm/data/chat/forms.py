"""The ways to hand one conversation to a template. Each template takes only some, and garbles or drops the others."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jaxlm.data.chat.conversation import (
    Conversation,
    Message,
    arguments_key,
    function_of,
    is_parts,
    with_function,
    wrapped,
)


class Form(NamedTuple):
    """By default, all is as the record has it."""

    wrap: bool = False  # tools and calls as {"type": "function", "function": ...}
    content: type | None = None  # `str`, or `list` for parts
    no_text: tuple[str | None, ...] = ()  # the content of a turn that only calls
    arguments: type | None = None  # `dict` or `str`


def as_object(arguments: Any) -> Any:
    """Text that is no JSON object stays as it is."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
    return value if isinstance(value, dict) else arguments


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def call_in_form(call: dict[str, Any], form: Form) -> dict[str, Any]:
    call = wrapped(call) if form.wrap else call
    if form.arguments is None:
        return call
    arguments = function_of(call).get(arguments_key(call)) or {}
    return with_function(call, arguments=as_text(arguments) if form.arguments is str else as_object(arguments))


def message_in_form(message: Message, form: Form) -> Message:
    message = dict(message)
    content = message.get("content")
    if content and form.content is str:
        message["content"] = "".join(part["text"] for part in content) if is_parts(content) else as_text(content)
    if content and form.content is list and not is_parts(content):
        message["content"] = [{"type": "text", "text": as_text(content)}]
    if "tool_calls" in message:
        message["tool_calls"] = [call_in_form(call, form) for call in message["tool_calls"]]
        if form.no_text and not content:
            message["content"] = form.no_text[0]
    return message


def in_form(conversation: Conversation, form: Form) -> Conversation:
    if form == Form():
        return conversation
    tools = conversation.tools
    return replace(
        conversation,
        messages=[message_in_form(message, form) for message in conversation.messages],
        tools=list(map(wrapped, tools)) if tools and form.wrap else tools,
    )


def forms_of(conversation: Conversation) -> Iterator[Form]:
    """Those that make a difference, the record's own first."""
    messages = conversation.messages
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    is_bare = any(wrapped(each) is not each for each in (*calls, *(conversation.tools or ())))
    is_text = all(isinstance(message.get("content", ""), str) for message in messages)
    only_calls = any("tool_calls" in message and not message.get("content") for message in messages)
    choices = itertools.product(
        (False, True) if is_bare else (False,),
        (None, list) if is_text else (None, str, list),
        ((), ("",), (None,)) if only_calls else ((),),
        (None, dict, str) if calls else (None,),
    )
    return itertools.starmap(Form, choices)
