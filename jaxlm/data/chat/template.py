"""Runs a chat template as transformers does, and notes which message each stretch of the output was written for.

The notes are marks that are added to the template's loops, and taken out of its output again. Only the worker process
runs this, since a template may take any time and memory.
"""

import datetime
import itertools
import json
import secrets
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from jaxlm.data.chat.conversation import Conversation, Message

# Some templates write today's date. A fixed one keeps the tokens a function of the files; this is Llama 3's own.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
MARK = f"\ufdd0{secrets.randbits(64)}\ufdd1"  # no text can hold it
LEAVE, COPY, OTHER, TAG, END_TAG = "/", "+", "-", "(", ")"  # what a mark says, if not a message's number
CAPTURES = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock)
WRITES = (nodes.Output, nodes.CallBlock, nodes.FilterBlock)

Span = tuple[int, int]


class Refusal(Exception):
    """The template does not take this conversation."""


class TooLong(Exception):
    """The output has passed `Template.limit`."""


class Trace(NamedTuple):
    text: str
    turns: dict[int, list[Span]]  # what was written for each of the assistant's turns, by its place in the messages
    tagged: list[Span]  # what was inside `{% generation %}`
    end: int  # where the last message's output ends


class Generation(Extension):
    """transformers' tag for the text to learn."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def raise_exception(message: str) -> NoReturn:
    raise Refusal(message)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def mark(note: object) -> str:
    return f"{MARK}{note}{MARK}"


def grown(node: nodes.Assign) -> nodes.Expr | None:
    """The `ns.text` of `{% set ns.text = ns.text + ... %}`."""
    if not isinstance(node.target, nodes.NSRef):
        return None
    before = nodes.Getattr(nodes.Name(node.target.name, "load"), node.target.attr, "load")
    return before if before in node.find_all(nodes.Getattr) else None


def collects(tree: nodes.Node) -> bool:
    return any(map(grown, tree.find_all(nodes.Assign)))


class AddMarks(NodeTransformer):
    """A template can read what it captures, in a macro, a `set` block or a namespace, and trip on a mark."""

    def __init__(self, in_captures: bool) -> None:
        self.in_captures = in_captures
        self.loops: list[nodes.Node | None] = []  # what to write on leaving an iteration of each enclosing one
        self.entries: list[nodes.Expr] = []  # and the mark with which it was entered

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        return node if isinstance(node, CAPTURES) and not self.in_captures else super().visit(node)

    def visit_Scope(self, node: nodes.Scope) -> nodes.Node:
        self.generic_visit(node)
        if not isinstance(node.body[0] if node.body else None, nodes.ScopedEvalContextModifier):  # `autoescape`
            node.body = [nodes.Output([nodes.Const(mark(TAG))]), *node.body, nodes.Output([nodes.Const(mark(END_TAG))])]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        writes = any(node.find_all(WRITES))
        if not writes and not (self.in_captures and collects(node)):  # it only looks through the messages
            return node
        name = f"mark_{len(self.loops)}_"
        entry = nodes.Name(name, "load")
        leave = nodes.Output([nodes.And(entry, nodes.Const(mark(LEAVE)))])
        is_named = isinstance(node.target, nodes.Name)
        self.loops.append(leave if is_named and writes else None)
        self.entries.append(entry if is_named else nodes.Const(""))
        self.generic_visit(node)
        self.loops.pop()
        self.entries.pop()
        if isinstance(node.target, nodes.Name):
            item = nodes.Name(node.target.name, "load")
            # A loop may count, and take `messages[i]`.
            lists = [each.node for each in node.find_all(nodes.Getitem) if each.arg == item]
            names = [nodes.Name(each.name, "load") for each in lists if isinstance(each, nodes.Name)]
            note = nodes.Filter(item, "entry_mark", names[:1], [], None, None)
            body = [nodes.Output([entry]), *node.body, leave] if writes else node.body
            node.body = [nodes.Assign(nodes.Name(name, "store"), note), *body]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        before = grown(node)
        if before and self.in_captures and self.entries:
            node.node = nodes.Filter(node.node, "mark_added", [before, nodes.List(list(self.entries))], [], None, None)
        return node

    def visit_Continue(self, node: nodes.Node) -> list[nodes.Node]:
        return [*filter(None, self.loops[-1:]), node]

    visit_Break = visit_Continue


class Template:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        self.source = source
        self.variables = variables
        self.limit = sys.maxsize  # characters of output
        self.numbers: dict[int, int] = {}  # of the messages being rendered, by their identity
        self.made: dict[int, tuple[Message, str]] = {}  # those that the template made of them, and the mark of each
        self.sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
        )
        self.sandbox.filters.update(tojson=to_json, entry_mark=self.entry_mark, mark_added=self.mark_added)
        self.sandbox.globals.update(raise_exception=raise_exception, strftime_now=TEMPLATE_DATE.strftime)
        tree = self.sandbox.parse(source)
        for node in tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)):
            raise SecurityError(f"line {node.lineno} reads another template")
        self.has_prompt = any(name.name == "add_generation_prompt" for name in tree.find_all(nodes.Name))
        self.captures_loops = collects(tree) or any(each.find(nodes.For) for each in tree.find_all(CAPTURES))
        self.captures_tags = any(each.find(nodes.Scope) for each in tree.find_all(CAPTURES))
        self.marked = self.with_marks(in_captures=False)

    def with_marks(self, in_captures: bool) -> jinja2.Template:
        tree = AddMarks(in_captures).visit(self.sandbox.parse(self.source))
        return self.sandbox.from_string(tree.set_lineno(1).set_environment(self.sandbox))

    @cached_property
    def marked_throughout(self) -> jinja2.Template:
        return self.with_marks(in_captures=True)

    def entry_mark(self, item: Any, indexed: Any = None) -> str:
        if type(item) is int and isinstance(indexed, list) and 0 <= item < len(indexed):
            item = indexed[item]
        if isinstance(item, dict) and id(item) in self.made:
            return self.made[id(item)][1]
        if not isinstance(item, dict) or "role" not in item:
            return ""
        return mark(self.numbers.get(id(item), COPY) if item["role"] == "assistant" else OTHER)

    def mark_added(self, after: Any, before: Any, entries: list[str]) -> Any:
        """What a text or a list has gained belongs to the message of the innermost loop."""
        entry = next(filter(None, reversed(entries)), "")
        if not entry or not isinstance(before, str | list) or type(after) is not type(before):
            return after
        if after[: len(before)] != before:
            return after
        added: Any = after[len(before) :]
        if isinstance(before, str):
            return before + entry + added + mark(LEAVE)
        self.made |= {id(item): (item, entry) for item in added if isinstance(item, dict)}
        return before + [entry + item + mark(LEAVE) if isinstance(item, str) else item for item in added]

    def run(self, template: jinja2.Template, conversation: Conversation, prompt: bool) -> str:
        self.numbers = {id(message): i for i, message in enumerate(conversation.messages)}
        self.made = {}
        variables: dict[str, Any] = {"tools": conversation.tools, "documents": conversation.documents}
        variables |= self.variables | conversation.options
        try:
            output = template.render(variables, messages=conversation.messages, add_generation_prompt=prompt)
        except (Refusal, SecurityError, MemoryError, RecursionError, OverflowError):
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise Refusal(str(error)) from error
        if len(output) - output.count(MARK) * len(MARK) > self.limit:
            raise TooLong
        return output

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        return "".join(self.run(self.marked, conversation, prompt).split(MARK)[::2])

    def trace(self, conversation: Conversation, prompt: bool = False) -> Trace:
        trace = read_marks(self.run(self.marked, conversation, prompt), conversation.messages)
        if self.captures_tags or (self.captures_loops and not trace.turns):
            try:
                deeper = read_marks(self.run(self.marked_throughout, conversation, prompt), conversation.messages)
            except (Refusal, ValueError, IndexError):  # the template has tripped on a mark, or cut one
                return trace
            return deeper if deeper.text == trace.text else trace
        return trace


def read_marks(output: str, messages: list[Message]) -> Trace:
    pieces = output.split(MARK)
    written: dict[int, list[Span]] = {}
    copies: list[list[Span]] = []  # for messages that the template made itself
    entered: list[list[Span]] = []
    tags = []
    position = len(pieces[0])
    end = 0
    for note, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if note == LEAVE:
            entered.pop()
        elif note in (TAG, END_TAG):
            tags.append(position)
        elif note in (COPY, OTHER):
            entered.append([])
            copies += entered[-1:] if note == COPY else []
        else:
            entered.append(written.setdefault(int(note), []))
        if text and entered:
            spans = entered[-1]
            start = spans.pop()[0] if spans and spans[-1][1] == position else position
            spans.append((start, position + len(text)))
            end = end if text.isspace() and end < position else position + len(text)
        position += len(text)
    whole = "".join(pieces[::2])

    def visible(spans: list[Span]) -> list[Span]:
        """A loop that only checks the messages often writes its own indentation."""
        return [span for span in spans if not whole[slice(*span)].isspace()]

    if any(map(visible, written.values())):
        turns = {i: visible(spans) or spans[-1:] for i, spans in written.items() if spans}
    else:
        turns = dict(match_copies(list(filter(None, map(visible, copies))), messages))
    last = len(messages) - 1
    if end and messages[last]["role"] == "assistant" and last not in written and not copies and whole[end:].strip():
        turns[last] = [(end, len(whole))]  # it is written after a loop over the others
    return Trace(whole, turns, list(zip(tags[::2], tags[1::2], strict=True)), end)


def match_copies(copies: list[list[Span]], messages: list[Message]) -> Iterator[tuple[int, list[Span]]]:
    """In order, if there is a copy for each of the assistant's turns, or for each run of them."""
    by_role = itertools.groupby(range(len(messages)), lambda i: messages[i]["role"])
    groups = [list(group) for role, group in by_role if role == "assistant"]
    if len(groups) != len(copies):
        groups = [[i] for group in groups for i in group]
    if len(groups) == len(copies):
        yield from ((i, spans) for group, spans in zip(groups, copies, strict=True) for i in group)
