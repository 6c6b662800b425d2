"""Finds what the assistant says in a rendered conversation: from the generation prompt through the end marker.

No text of the conversation is searched for. A turn is what the template wrote for that message, less its header.
"""

import bisect
import contextlib
import functools
import itertools
import json
import re
from dataclasses import replace
from typing import Literal, NamedTuple

from jaxlm.data.chat.conversation import Conversation, Message
from jaxlm.data.chat.forms import Form, in_form
from jaxlm.data.chat.template import Refusal, Span, Template, Trace

# Headers are compared by whole markers and words, or `<think>` and `<tool_call>` would have a start in common.
UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s\d]*\]|\w+|.", re.DOTALL)
DIGITS = re.compile(r"\d+")
QUESTION, FIRST, LAST = "7301946", "7302958", "7303917"  # digits come through whatever a template does to a text
TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": {"properties": {}}}}
PROBE = [("user", QUESTION), ("assistant", FIRST), ("user", "??"), ("assistant", LAST)]

Method = Literal["tags", "loops", "prefixes"]  # the first to try; a template that lacks it gets the next


class NoMask(Exception):
    """Its text says why, and goes on from "the chat template"."""


class Frame(NamedTuple):
    """What the template writes around a plain answer."""

    header: str | None = None
    closing: str = ""  # after the last answer, through its end marker
    runs_on: str = ""  # the start of the next turn, where that is written with an answer
    trailer: str = ""  # after all the messages


def cut(conversation: Conversation, messages: list[Message]) -> Conversation:
    return replace(conversation, messages=messages)


def match_header(header: str, text: str, span: Span) -> tuple[int, bool]:
    """How far the span begins as the header does, and whether that is all of it. A turn's number may differ."""
    at, end = span
    if text.startswith(header, at, end):
        return at + len(header), True
    for unit in UNIT.findall(header):
        number = DIGITS.match(text, at, end) if unit.isdecimal() else None
        if not number and not text.startswith(unit, at, end):
            return at, False
        at = number.end() if number else at + len(unit)
    return at, True


def generation_prompt(template: Template, conversation: Conversation, turn: int, before: str) -> str | None:
    """What the model would be given after `before`, which is the text up to that turn."""
    if not template.has_prompt:
        return None
    for messages in filter(None, (conversation.messages[:turn], conversation.messages)):
        with contextlib.suppress(Refusal):  # some take no conversation that is cut short
            prompted = template.trace(cut(conversation, messages), prompt=True)
            if len(messages) == turn and prompted.text.startswith(before):
                return prompted.text[len(before) :]
            plain = template.render(cut(conversation, messages))
            end = prompted.end or len(plain)
            return prompted.text[min(end, len(plain)) if prompted.text.startswith(plain) else end :]
    return None


def trace_by_prefixes(template: Template, conversation: Conversation, text: str) -> Trace:
    """For a template with no loop to follow: a turn is what it adds to the messages before it.

    Only the last two exchanges are rendered for each, unless the template counts on more.
    """
    messages = conversation.messages
    roles = [message["role"] for message in messages]
    head = messages[: roles.index("user")] if "user" in roles else []

    def render(some: list[Message], trailer: str) -> str:
        return template.render(cut(conversation, some)).removesuffix(trailer) if some else ""

    def added(known: list[Message], new: list[Message], cursor: int) -> Span | None:
        base, before, through = (render(known + more, trailer) for more in ([], new[:-1], new))
        if before.startswith(base) and through.startswith(before) and text.startswith(through[len(base) :], cursor):
            return cursor + len(before) - len(base), cursor + len(through) - len(base)
        return None

    turns = {}
    question = len(head)
    done = cursor = 0
    with contextlib.suppress(Refusal):
        is_prefix = text.startswith(render(messages[: conversation.answers[0]], ""))
        trailer = "" if is_prefix else template.variables.get("eos_token", "")
        for turn in conversation.answers:
            new = messages[done : turn + 1]
            span = added(head + messages[question:done] if done else [], new, cursor)
            span = span or added(messages[:done], new, cursor)
            if span is None:
                break
            if span[0] < span[1]:
                turns[turn] = [span]
            question = max((i for i in range(done, turn) if roles[i] == "user"), default=question)
            done = turn + 1
            cursor = span[1]
    return Trace(text, turns, [], cursor)


@functools.lru_cache(maxsize=64)
def frame_of(template: Template, options: str, by_prefixes: bool) -> Frame:
    """Learnt from a conversation of our own, in which the answers can be searched for. `options` is JSON."""
    probes = (PROBE, [("system", "!"), *PROBE], PROBE[2:])
    for tools, turns, content in itertools.product((None, [TOOL]), probes, (str, list)):
        messages = [{"role": role, "content": text} for role, text in turns]
        probe = in_form(Conversation(messages, tools=tools, options=json.loads(options)), Form(content=content))
        with contextlib.suppress(Refusal):
            trace = template.trace(probe)
            if by_prefixes or not trace.turns:
                trace = trace_by_prefixes(template, probe, trace.text)
            if LAST in trace.text:
                return frame_in(template, probe, trace)
    return Frame()


def without_next_header(closing: str, text: str) -> str:
    """Some templates open the user's turn after every answer, as they do before the first question."""
    opening, _, rest = text.partition(QUESTION)
    units = list(UNIT.finditer(closing.rstrip()))
    first = next((unit.end() for unit in units if not unit[0].isspace()), 0)
    for unit in units:
        header = closing[unit.start() :].strip()
        is_marker = header in rest.partition(FIRST)[0]  # it follows a question too
        is_whole = closing[unit.start() - 1 : unit.start()] in tuple(">] \n") and unit.start() >= first
        if rest and is_whole and not is_marker and opening.rstrip().endswith(header):
            return closing[: unit.start()]
    return closing


def frame_in(template: Template, probe: Conversation, trace: Trace) -> Frame:
    text = trace.text
    turns = [turn for turn in probe.answers if turn in trace.turns]
    around = [re.split(f"{FIRST}|{LAST}", text[slice(*trace.turns[turn][-1])]) for turn in turns]
    if turns[-1:] != probe.answers[-1:] or any(len(each) < 2 for each in around):
        return Frame(closing=text.rpartition(LAST)[2])
    closing = around[-1][-1]
    before, end_token, after = closing.partition(template.variables["eos_token"])
    closing = before + end_token if after.strip() else closing
    closing = closing if end_token else without_next_header(closing, text)
    between = around[0][-1].strip()
    runs_on = between.removeprefix(closing.strip()).strip() if between.startswith(closing.strip()) else ""

    header = around[0][0]
    prompt = generation_prompt(template, probe, turns[0], text[: trace.turns[turns[0]][0][0]])
    shared, is_whole = match_header(prompt or "", header, (0, len(header)))
    if header.strip() and (prompt or "").endswith(header):  # after something that only the last turn gets
        shared = len(header)
    if shared or (is_whole and prompt is not None):
        header = header[:shared]
    elif header.isspace():  # the prompt would end before it
        header = ""
    return Frame(header, closing, runs_on, text[trace.turns[turns[-1]][-1][1] :].strip())


class Spans:
    """The spans of one conversation's answers. `special` holds the tokenizer's special tokens."""

    def __init__(
        self, template: Template, special: re.Pattern[str], conversation: Conversation, method: Method
    ) -> None:
        self.template = template
        self.special = special
        self.conversation = conversation
        self.trace = template.trace(conversation)
        self.text = self.trace.text
        self.wanted = [turn for turn in conversation.answers if turn not in conversation.context]
        self.has_tags = method == "tags" and bool(self.trace.tagged)
        self.late_headers: frozenset[int] = frozenset()  # the turns in which something else comes before the header
        by_prefixes = method == "prefixes"
        if not self.has_tags and (by_prefixes or not self.trace.turns.keys() >= set(self.wanted)):
            self.trace = trace_by_prefixes(template, conversation, self.text)
        self.frame = frame_of(template, json.dumps(conversation.options, default=str), by_prefixes)
        self.prompts: dict[str, str | None] = {}  # by the role of the message before

    def by_turn(self) -> list[tuple[int, int, int]]:
        """The start, the end and the turn of each span to learn."""
        turns = self.trace.turns
        is_all = len(self.wanted) == len(self.conversation.answers)
        if not (self.has_tags and is_all) and not turns.keys() >= set(self.wanted):
            raise NoMask("leaves out or rewrites an assistant turn, so what to learn cannot be told")
        starts = {turns[turn][0][0] for turn in self.wanted if turn in turns}
        if any(turns[turn][0][0] in starts for turn in self.conversation.context if turn in turns):
            raise NoMask("merges an assistant turn that is to be learnt with one that is not")
        if self.has_tags:
            return self.tagged(is_all)
        return sorted({(*span, turn) for turn in self.wanted for span in self.said(turn) if span[0] < span[1]})

    def tagged(self, is_all: bool) -> list[tuple[int, int, int]]:
        """Each tag belongs to the last answer that began before it."""
        owners = sorted((spans[0][0], turn) for turn, spans in self.trace.turns.items())
        closing = self.frame.closing.rstrip()
        result = []
        for start, end in self.trace.tagged:
            index = bisect.bisect(owners, start, key=lambda owner: owner[0]) - 1
            turn = owners[index][1] if index >= 0 else -1
            # Tags that stop short of the end marker would give a model that never stops.
            if closing and self.text.startswith(closing, end) and closing not in self.text[start:end]:
                end += len(closing)
            if is_all or (turn >= 0 and turn not in self.conversation.context):
                result.append((start, end, turn))
        return result

    def said(self, turn: int) -> list[Span]:
        *spans, (start, end) = [(self.after_header(turn, span), span[1]) for span in self.trace.turns[turn]]
        return [*spans, (start, self.after_marker(turn, start, end))]

    def late_header(self, span: Span) -> int | None:
        """Where the header is, if it follows a moved system prompt, say, or the end of a run of results."""
        header = self.frame.header or ""
        found = self.text.find(header, *span) if header.strip() else -1
        return found if found > span[0] else None

    def after_header(self, turn: int, span: Span) -> int:
        role = self.conversation.messages[turn - 1]["role"] if turn else ""
        if role not in self.prompts:
            self.prompts[role] = generation_prompt(self.template, self.conversation, turn, self.text[: span[0]])
        prompt = self.prompts[role]
        start, is_whole = match_header(prompt or "", self.text, span)
        if prompt and is_whole:
            return start
        found = self.late_header(span) if turn in self.late_headers else None
        if found:
            return self.after_header(turn, (found, span[1]))
        if prompt is None and self.frame.header is None:
            raise NoMask("has no generation prompt, so where an answer begins cannot be told")
        return max(start, match_header(self.frame.header or "", self.text, span)[0])

    def after_marker(self, turn: int, start: int, end: int) -> int:
        text = self.text
        closing = self.frame.closing.strip()
        trailer = self.frame.trailer
        ends_text = turn == len(self.conversation.messages) - 1 and text[end:].strip() == trailer
        if ends_text and trailer == self.template.variables["eos_token"]:  # as in Phi
            return len(text.rstrip())
        said = text[start:end].rstrip()
        if self.frame.runs_on and said.endswith(self.frame.runs_on):
            # With no marker after the last answer, that is what parts the others from the next turn.
            return start + len(said.removesuffix(self.frame.runs_on).rstrip() if closing else said)
        if closing:
            marker = text.rfind(closing, start, end) if self.frame.runs_on else -1
            return marker + len(closing) if marker >= 0 else start + len(said)
        if trailer and text.startswith(trailer, end):  # each turn is closed as the next begins
            return end + len(trailer)
        # With no end marker at all, as in GLM, a model stops by opening the next turn.
        opening = None if self.frame.closing or self.frame.header is None else self.special.match(text, end)
        return opening.end() if opening else end
