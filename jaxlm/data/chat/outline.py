"""A conversation with a numbered label in place of each text. Rendered, it shows where each goes, or is lost."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from jaxlm.data.chat.conversation import (
    REASONING_FIELDS,
    Conversation,
    Message,
    arguments_key,
    function_of,
    is_parts,
    with_function,
)
from jaxlm.data.chat.forms import as_object

LABEL = re.compile(r"zq(\d+)qz", re.IGNORECASE)
KEY = "zqkey"
# An object printed as Python prints it, JSON quoted twice, or a list of parts printed whole.
GARBLED = re.compile(rf"""'{KEY}':|\\"{KEY}\\"|text['"]: ['"]zq\d""")
KINDS = {"system": "system", "developer": "system", "user": "user", "assistant": "answer", "tool": "results"}


class Piece(NamedTuple):
    kind: str  # a key of `NOTICES`
    turn: int
    text: str | None  # what it stands for, where that would be written as it is


class Outline:
    def __init__(self, conversation: Conversation) -> None:
        self.pieces: list[Piece] = []
        tools = conversation.tools
        documents = conversation.documents
        self.conversation = replace(
            conversation,
            messages=[self.message(message, turn) for turn, message in enumerate(conversation.messages)],
            context=frozenset(),
            tools=tools and [with_function(x, name=self.label("tools", -1, function_of(x).get("name"))) for x in tools],
            documents=documents and [self.document(document) for document in documents],
            notices=frozenset(),
        )

    def lost_from(self, text: str) -> list[Piece]:
        """Those whose labels the rendered outline lacks."""
        kept = set(LABEL.findall(text))
        return [piece for i, piece in enumerate(self.pieces) if str(i) not in kept]

    def missing_from(self, text: str) -> list[Piece]:
        """Those that the rendered conversation lacks, as far as a search can tell."""
        return [piece for piece in self.pieces if piece.text and piece.text not in text]

    def label(self, kind: str, turn: int, text: Any) -> Any:
        if isinstance(text, str) and not text.strip():
            return text
        self.pieces.append(Piece(kind, turn, text.strip() if isinstance(text, str) else None))
        return f"zq{len(self.pieces) - 1}qz"

    def document(self, document: dict[str, Any]) -> dict[str, Any]:
        longest = max(document, key=lambda key: len(str(document[key])), default="text")
        return document | {longest: self.label("documents", -1, document.get(longest))}

    def message(self, message: Message, turn: int) -> Message:
        result = dict(message)
        kind = "beside_calls" if "tool_calls" in message else KINDS[message["role"]]
        content = message.get("content")
        if isinstance(content, str):
            result["content"] = self.text(kind, turn, content)
        elif is_parts(content):
            result["content"] = [part | {"text": self.text(kind, turn, part["text"])} for part in message["content"]]
        elif content:
            data = {KEY: self.label(kind, turn, None)}
            result["content"] = [data] if isinstance(content, list) else data
        if message.get("reasoning_content"):
            label = self.label("reasoning", turn, message["reasoning_content"])
            result |= {name: label for name in REASONING_FIELDS if name in message}
        for name in ("tools", "functions"):  # Phi's and OLMo's templates look for them in a turn
            if isinstance(message.get(name), str):
                result[name] = self.label("tools", turn, message[name])
        if "tool_calls" in message:
            result["tool_calls"] = [self.call(call, turn) for call in message["tool_calls"]]
        return result

    def text(self, kind: str, turn: int, text: str) -> str:
        reasoning, tag, answer = text.rpartition("</think>")
        if not tag or kind not in ("answer", "beside_calls"):
            return self.label(kind, turn, text)
        thought = self.label("reasoning", turn, reasoning.replace("<think>", ""))
        return f"<think>{thought}</think>{self.label(kind, turn, answer)}"

    def call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = function_of(call)
        call = with_function(call, name=self.label("calls", turn, function.get("name")))
        key = arguments_key(call)
        arguments = function.get(key)
        parsed = as_object(arguments)
        if parsed == {} and isinstance(arguments, str):  # with no label in it, it would not show whether it is quoted
            parsed = {KEY: None}
        if not parsed:
            return call
        label = self.label("calls", turn, None)
        if not isinstance(parsed, dict):
            return with_function(call, **{key: label})
        return with_function(call, **{key: json.dumps({KEY: label}) if isinstance(arguments, str) else {KEY: label}})
