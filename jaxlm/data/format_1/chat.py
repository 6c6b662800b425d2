"""The tokens and the mask that a conversation gave."""

import datetime
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from jaxlm.base.errors import DataError
from jaxlm.data.format_1.records import Conversation
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import blaming, is_valid
from jaxlm.data.tokenize.tokenizer import Tokenizer, named_tokens

DEFAULT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt }}"
)
# Some templates write today's date. A fixed one keeps the tokens a function of the files; this is Llama 3's own.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template_file: str | None) -> None:
        self.tokenizer = tokenizer
        self.origin = template_file or f"the tokenizer {tokenizer.name}"
        self.source = template_text(tokenizer, template_file)
        self.variables = named_tokens(tokenizer)
        by_id = {i: text for text, i in tokenizer.special.items()}
        if self.source == DEFAULT_TEMPLATE:
            self.variables = {"bos_token": "".join(by_id.get(i, "") for i in tokenizer.frame[0])}
        self.variables.setdefault("eos_token", by_id[tokenizer.eod])
        self.special = re.compile("|".join(map(re.escape, sorted(tokenizer.special, key=len, reverse=True))))

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals.update(raise_exception=refuse, strftime_now=TEMPLATE_DATE.strftime)
        # transformers' own tag for the assistant's text changes nothing in what is rendered.
        source = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", self.source)
        try:
            self.template = sandbox.from_string(re.sub(r"(\{%[-+]?\s*end)generation", r"\1if", source))
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"The chat template of {self.origin} is broken at line {error.lineno}: {error}") from None

    def render(self, messages: Conversation, prompt: bool = False) -> str:
        try:
            return self.template.render(messages=messages, add_generation_prompt=prompt, tools=None, **self.variables)
        except SecurityError as error:
            raise DataError(f"The chat template of {self.origin} does what the sandbox forbids: {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"is refused by the chat template of {self.origin}: {str(error).rstrip('.')}") from None

    def assistant_spans(self, messages: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """From where generation would begin to the end token, for each of the assistant's turns."""
        cursor = 0
        for i, message in enumerate(messages):
            content = message["content"].strip()
            if message["role"] != "assistant":
                continue
            prompt = self.render(messages[:i], prompt=True) if i else ""
            if i and text.startswith(prompt) and prompt != self.render(messages[:i]):
                start = len(prompt)
            else:  # the template rewrites earlier turns, or has no prompt: find the text by a stand-in for it
                marked = self.render([*messages[:i], message | {"content": "\ue000"}, *messages[i + 1 :]])
                start = max(marked.find("\ue000"), cursor) if "\ue000" in marked else -1
            # A template may drop the reasoning of earlier turns.
            kept = next(
                (part for part in (content, content.rpartition("</think>")[2].strip()) if part in text[start:]), None
            )
            if start < 0 or kept is None:
                raise BadRecord(f"has an assistant turn that the chat template of {self.origin} leaves out or rewrites")
            cursor = text.index(kept, start) + len(kept)
            end_token = self.special.search(text, cursor)
            if end_token and (message.get("tool_calls") or not text[cursor : end_token.start()].strip()):
                cursor = end_token.end()
            if (
                message.get("tool_calls")
                and self.render([*messages[:i], message | {"tool_calls": []}, *messages[i + 1 :]]) == text
            ):
                raise BadRecord(f"has tool calls, which the chat template of {self.origin} leaves out")
            if message.get("weight") != 0:  # fine-tuning services mark a turn that is only context so
                yield start, cursor

    def encode(self, messages: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them to learn."""
        text = self.render(messages)
        if not is_valid(text):
            raise BadRecord("is not valid UTF-8")
        edges = [edge for span in self.assistant_spans(messages, text) for edge in span]
        # Tokenizers no longer give offsets, so each edge is found as the point where its prefix's tokens end.
        ids, *prefixes = self.tokenizer.encode_chat([text, *(text[:edge] for edge in edges)])
        learnt = np.zeros(len(ids), np.uint8)
        for before, through in zip(prefixes[::2], prefixes[1::2], strict=True):
            end = shared_length(ids, through)
            learnt[shared_length(ids, before) : end + (end < len(through))] = 1
        return ids, learnt


def template_text(tokenizer: Tokenizer, template_file: str | None) -> str:
    if template_file is None:
        return tokenizer.chat_template() or DEFAULT_TEMPLATE
    file = Path(template_file).expanduser()
    with blaming(file):
        return file.read_text("utf-8-sig")
