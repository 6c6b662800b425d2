"""Turns conversations into tokens with a chat template, and marks those that the assistant says."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.chat.conversation import Conversation, Message
from jaxlm.data.chat.worker import Failure, worker_of
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import is_valid
from jaxlm.data.tokenize.declared import read_template
from jaxlm.data.tokenize.masks import encode_with_masks
from jaxlm.data.tokenize.spelt import SplitTokenizer, special_pattern
from jaxlm.data.tokenize.tokenizer import Tokenizer, named_tokens

DEFAULT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt }}"
)


class Labelled(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray  # 1 for each token to learn
    notices: dict[str, int]  # counts, by the keys of `NOTICES`


class ChatEncoder:
    """With `split`, a special token that is spelt out in a conversation is ordinary text."""

    def __init__(self, tokenizer: Tokenizer, template_file: str | None, split: SplitTokenizer | None = None) -> None:
        self.tokenizer = tokenizer
        self.split = split
        self.origin = template_file or f"the tokenizer {tokenizer.name}"
        self.source = read_template(Path(template_file).expanduser()) if template_file else own_template(tokenizer)
        self.variables = named_tokens(tokenizer)
        by_id = {i: text for text, i in tokenizer.special.items()}
        if self.source == DEFAULT_TEMPLATE:
            self.variables = {"bos_token": "".join(by_id.get(i, "") for i in tokenizer.frame[0])}
        self.variables.setdefault("eos_token", by_id[tokenizer.eod])
        self.special = special_pattern(tokenizer)
        self.fault: str | None = None  # kept, so that the other threads do not each wait for the same limit

    def call(self, method: str, items: Sequence[Any], places: Sequence[str] = ()) -> list[Any]:
        """The results of a method of `Renderer`, with a `BadRecord` for each item that the template refuses."""
        worker = worker_of(os.getpid())
        with worker.lock:
            if self.fault or not items:
                results = []
            else:
                results = worker.call((self.source, self.variables, self.special.pattern), method, items)
            if results and isinstance(results[-1], Failure) and results[-1].is_fatal:
                where = f" It was rendering {places[len(results) - 1]}." if places else ""
                self.fault = f"The chat template of {self.origin} {results[-1].reason}.{where}"
        if self.fault:
            raise DataError(f"{self.fault} Mend it, or name another in data.chat_template.")
        refused = f"is refused by the chat template of {self.origin}, which"
        return [BadRecord(f"{refused} {each.reason}") if isinstance(each, Failure) else each for each in results]

    def prompt(self, messages: list[Message]) -> str:
        """The text from which a model goes on as the assistant."""
        [text] = self.call("prompted", [Conversation(messages)])
        if isinstance(text, BadRecord):
            raise text
        return text

    def end_marker(self) -> str:
        """What follows an answer."""
        [marker] = self.call("end_marker", [None])
        return marker

    def end_of_turn(self) -> list[int]:
        """The token that follows an answer, if the end marker is one or begins with a special one."""
        marker = self.end_marker()
        special = self.special.match(marker)
        if special:
            return [self.tokenizer.special[special[0]]]
        ids = self.tokenizer.encode_chat([marker])[0].tolist()
        return ids if marker in self.tokenizer.added and len(ids) == 1 else []

    def encode(self, conversations: Sequence[Conversation], places: Sequence[str]) -> list[Labelled | BadRecord]:
        spelt = [self.count_special(conversation) for conversation in conversations]
        if self.split:
            conversations = [self.escaped(x, self.split) if n else x for x, n in zip(conversations, spelt, strict=True)]
        results = self.call("labelled", conversations, places)
        results = [
            x if isinstance(x, BadRecord) or is_valid(x[0]) else BadRecord("is not valid UTF-8") for x in results
        ]
        good = [i for i, result in enumerate(results) if not isinstance(result, BadRecord)]
        encoded = encode_with_masks(self.split or self.tokenizer, [results[i][:2] for i in good])
        for i, (ids, mask) in zip(good, encoded, strict=True):
            notices = dict.fromkeys(sorted(conversations[i].notices | results[i][2]), 1)
            if spelt[i] and not self.split:
                notices["special_tokens"] = spelt[i]
            results[i] = Labelled(ids, mask, notices)
        return results

    def count_special(self, conversation: Conversation) -> int:
        # The reasoning is there under several names.
        turns = [x | {"thinking": "", "reasoning": ""} if "thinking" in x else x for x in conversation.messages]
        texts = json.dumps([turns, conversation.tools, conversation.documents], ensure_ascii=False, default=str)
        return len(self.special.findall(texts))

    def escaped(self, conversation: Conversation, split: SplitTokenizer) -> Conversation:
        parts = {name: split.escape(getattr(conversation, name)) for name in ("messages", "tools", "documents")}
        return replace(conversation, **parts)


def own_template(tokenizer: Tokenizer) -> str:
    """A template for tool use is joined to the default one, so that a single text can be hashed and exported."""
    default = tokenizer.chat_template()
    with_tools = tokenizer.chat_template("tool_use")
    if not (default and with_tools):
        return default or with_tools or DEFAULT_TEMPLATE
    # Jinja drops a template's last newline, and the one after a tag.
    with_tools, default = (source.removesuffix("\n") for source in (with_tools, default))
    return f"{{% if tools is defined and tools is not none %}}\n{with_tools}{{%+ else %}}\n{default}{{%+ endif %}}"
