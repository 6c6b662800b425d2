"""Renders a conversation in the form that its template takes, with the spans to learn and what was left out."""

import bisect
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jaxlm.data.chat.conversation import Conversation, function_of
from jaxlm.data.chat.forms import Form, as_object, forms_of, in_form
from jaxlm.data.chat.outline import GARBLED, LABEL, Outline, Piece
from jaxlm.data.chat.spans import Method, NoMask, Spans, frame_of
from jaxlm.data.chat.template import Refusal, Template

PLANS = 4096  # kept; most conversations have the outline of an earlier one
BY_DESIGN = ("reasoning", "beside_calls", "documents")  # no other form would bring these back
SPOKEN = ("answer", "beside_calls", "reasoning", "calls")
# To look for a header after what others say comes last, since they may spell it out.
ATTEMPTS: tuple[tuple[Method, bool], ...] = (("tags", False), ("loops", False), ("prefixes", False), ("loops", True))


class Plan(NamedTuple):
    """How to render the conversations of one outline."""

    form: Form
    lost: list[Piece]
    method: Method = "tags"
    late_headers: frozenset[int] = frozenset()


def best_form(
    template: Template, conversation: Conversation, lost_from: Callable[[str], list[Piece]], prompt: bool = False
) -> Plan:
    """The first form that loses and garbles nothing, or else the one that does so least."""
    tried = []
    refusals = []
    for form in forms_of(conversation):
        try:
            text = template.render(in_form(conversation, form), prompt)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        lost = lost_from(text)
        faults = sum(piece.kind not in BY_DESIGN for piece in lost) + len(GARBLED.findall(text))
        tried.append((faults, Plan(form, lost)))
        if not faults:
            break
    if not tried:  # the template's own words say more than a TypeError does
        raise min(refusals, key=lambda refusal: refusal.__cause__ is not None)
    return min(tried, key=lambda each: each[0])[1]


def late_headers(outline: Outline, spans: Spans, after_others: bool) -> frozenset[int]:
    """The turns whose header follows only the template's own words or, with `after_others`, those of other roles."""
    barred = {str(i) for i, piece in enumerate(outline.pieces) if piece.kind in SPOKEN or not after_others}
    result = set()
    for turn, (span, *_) in spans.trace.turns.items():
        found = spans.late_header(span)
        if found and barred.isdisjoint(LABEL.findall(spans.text, span[0], found)):
            result.add(turn)
    return frozenset(result)


def is_in_place(outline: Outline, spans: Spans) -> bool:
    """Whether each answer is inside its own spans, and nothing that others say is inside any."""
    found = spans.by_turn()
    turns = spans.trace.turns
    outside: set[str] = set()
    inside: set[str] = set()
    for label in LABEL.finditer(spans.text):
        if int(label[1]) >= len(outline.pieces):  # a speaker's name may look like a label
            continue
        piece = outline.pieces[int(label[1])]
        index = bisect.bisect(found, label.start(), key=lambda span: span[0]) - 1
        is_learnt = index >= 0 and label.start() < found[index][1]
        if is_learnt and piece.kind not in SPOKEN:
            return False
        if piece.kind == "answer" and not spans.has_tags:
            is_own = is_learnt and turns[found[index][2]] == turns[piece.turn]
            (inside if is_own else outside).add(label[1])
    return outside <= inside


class Renderer:
    def __init__(self, source: str, variables: dict[str, str], special: str) -> None:
        self.template = Template(source, variables)
        self.special = re.compile(special)
        self.knows_developer = "developer" in source
        self.plans: dict[bytes, Plan] = {}

    def plan(self, conversation: Conversation) -> Plan:
        outline = Outline(conversation)
        key = hashlib.sha256(repr(outline.conversation).encode()).digest()
        if key not in self.plans:
            try:
                plan = self.plan_for(outline)
            except Refusal:  # it may check the texts themselves, such as a call's name against the tools
                return best_form(self.template, conversation, outline.missing_from)
            if len(self.plans) >= PLANS:
                self.plans.clear()
            self.plans[key] = plan._replace(lost=[piece._replace(text=None) for piece in plan.lost])
        return self.plans[key]

    def plan_for(self, outline: Outline) -> Plan:
        plan = best_form(self.template, outline.conversation, outline.lost_from)
        dropped = frozenset(piece.turn for piece in plan.lost if piece.kind == "answer")
        silent = frozenset(piece.turn for piece in plan.lost if piece.kind == "calls")
        conversation = replace(in_form(outline.conversation, plan.form), context=dropped | silent)
        reason = NoMask("writes other turns with the assistant's, so what to learn cannot be told")
        for method, after_others in ATTEMPTS:
            spans = Spans(self.template, self.special, conversation, method)
            spans.late_headers = late_headers(outline, spans, after_others)
            try:
                if is_in_place(outline, spans):
                    return plan._replace(method=method, late_headers=spans.late_headers)
            except NoMask as error:
                reason = error
        raise reason

    def labelled(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]], set[str]]:
        """The text, the spans to learn, and keys of `NOTICES`."""
        messages = conversation.messages
        if not self.knows_developer and any(message["role"] == "developer" for message in messages):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
            conversation = replace(conversation, messages=messages)
        plan = self.plan(conversation)
        if any(piece.kind == "answer" and piece.turn not in conversation.context for piece in plan.lost):
            raise NoMask("leaves out or rewrites an assistant turn, so what to learn cannot be told")
        # A turn that has lost a call is not what the assistant said.
        context = conversation.context | {piece.turn for piece in plan.lost if piece.kind == "calls"}
        if context.issuperset(conversation.answers) and context != conversation.context:
            raise NoMask("leaves out its tool calls, and nothing else is to be learnt")
        formed = replace(in_form(conversation, plan.form), context=context)
        spans = Spans(self.template, self.special, formed, plan.method)
        spans.late_headers = plan.late_headers
        notices = {piece.kind for piece in plan.lost}
        calls = (function_of(call) for message in messages for call in message.get("tool_calls", ()))
        if any(isinstance(as_object(call.get("arguments")), str) for call in calls):
            notices.add("arguments")
        return spans.text, list(dict.fromkeys(span[:2] for span in spans.by_turn())), notices

    def prompted(self, conversation: Conversation) -> str:
        """The text with the generation prompt."""
        form = best_form(self.template, conversation, Outline(conversation).missing_from, prompt=True).form
        return self.template.render(in_form(conversation, form), prompt=True)

    def end_marker(self, _: None) -> str:
        frame = frame_of(self.template, "{}", False)
        return frame.closing.strip() or frame.trailer
