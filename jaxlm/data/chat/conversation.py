"""A conversation, as a record gives it."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]  # with a `role` and usually a `content`, as chat templates take it

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass
class Conversation:
    messages: list[Message]
    context: frozenset[int] = frozenset()  # the assistant's turns that are not to be learnt
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # further variables for the template
    notices: frozenset[str] = frozenset()  # keys of `NOTICES`

    @property
    def answers(self) -> list[int]:
        """Where the assistant's turns are."""
        return [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]


def is_parts(content: Any) -> bool:
    """Whether it is a list of text parts, and not a tool's result that happens to be a list."""
    return isinstance(content, list) and all(isinstance(p, dict) and p.keys() == {"type", "text"} for p in content)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object that holds the name of a call or a tool."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def arguments_key(call: dict[str, Any]) -> str:
    """Llama and LangChain have their own words for a call's arguments."""
    return next((key for key in ("arguments", "parameters", "args") if key in function_of(call)), "arguments")


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return function | changes if function is call else call | {"function": function | changes}


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call as OpenAI and transformers write it."""
    if "function" in function:
        return function if "type" in function else {"type": "function", **function}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return {**({"id": function["id"]} if "id" in function else {}), "type": "function", "function": inner}
