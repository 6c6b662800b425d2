"""Follows a script's statements."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from jaxlm.base.errors import DataError
from jaxlm.importers.shell import commands, conditions
from jaxlm.importers.shell.marks import FLAG, RESERVED, Limit, Truth, Unknown, first_unknown, plain
from jaxlm.importers.shell.state import Action, State
from jaxlm.importers.shell.syntax import first_error, operands, parse, spans
from jaxlm.importers.shell.words import MOST_CHARACTERS, Array

MOST_DEPTH = 20
ASSIGNMENT = re.compile(r"(?s)(\w+)(?:\[(.*?)\])?(\+?)=(.*)")
PLACEHOLDER = r"""(?<=[= "])<[a-zA-Z][\w ./-]{0,80}(?<! )>"""  # such as <path to data>, which examples leave to fill in


class Source(NamedTuple):
    text: str
    file: Path
    first_line: int


class Shell(State):
    def __init__(self, file: Path, given: Mapping[str, str]) -> None:
        super().__init__(file, given)
        self.source = Source("", file, 1)
        self.depth = 0
        self.functions = dict[str, tuple[Source, Node]]()
        self.launches = list[commands.Launch]()
        self.loose_words = list[str]()  # of lines that start with a flag

    def run(self, text: str, file: Path | None = None) -> Truth:
        """Text that has no file of its own counts its lines from the current one."""
        self.spend(1 + len(text) / 50)
        if file:
            text = self.with_marks(text, file)
        source = Source(text, file or self.file, 1 if file else self.line)
        if error := first_error(parse(text)):
            raise DataError(
                f"{source.file}, line {source.first_line + error.start_point.row} has shell syntax that jaxlm cannot "
                f"read. Look there for an open quote or bracket, or a missing fi or done."
            )
        return self.within(source, parse(text))

    def with_marks(self, text: str, file: Path) -> str:
        def marked(place: str, match: re.Match[str]) -> str:
            if match[0].startswith("<"):
                return self.marks.mark(Unknown("${...}", f"{match[0]} at {place} is left to fill in"))
            return match[0] + self.marks.mark(place)

        lines = re.sub(r"(?m)^```\w*$", "", RESERVED.sub("\ufffd", text)).split("\n")
        pattern = re.compile(rf"(?<![\w.$/{{]){FLAG}[\w.-]+|{PLACEHOLDER}")
        return "\n".join(pattern.sub(partial(marked, f"{file}, line {i}"), line) for i, line in enumerate(lines, 1))

    def within(self, source: Source, node: Node) -> Truth:
        before = (self.source, self.file, self.line)
        if self.depth == MOST_DEPTH:
            raise Limit(f"{MOST_DEPTH} calls, files or substitutions inside each other")
        self.depth += 1
        self.source = source
        self.file = source.file
        try:
            return self.execute(node)
        finally:
            self.depth -= 1
            self.source, self.file, self.line = before

    def output(self, script: str) -> str:
        script = re.sub(r"^\s*<(?![<(])", "cat ", script)  # $(< FILE)
        return self.printed(partial(self.subshell, partial(self.run, script)))[0].rstrip("\n")

    def raw(self, node: Node) -> str:
        return self.source.text[node.start_byte : node.end_byte]

    def each_word(self, nodes: Sequence[Node]) -> Iterator[str]:
        for text, row in spans(self.source.text, nodes):
            self.line = self.source.first_line + row
            yield text

    def block(self, nodes: Sequence[Node]) -> Truth:
        status: Truth = True
        for node in (node for node in nodes if node.is_named and node.type != "comment"):
            is_background = node.next_sibling and node.next_sibling.type == "&"
            status = self.subshell(partial(self.execute, node)) if is_background else self.execute(node)
        return status

    def execute(self, node: Node, redirects: Sequence[Node] = ()) -> Truth:
        """The grammar hangs the redirects of a list's or a pipeline's last command on the whole."""
        self.spend(1)
        self.line = self.source.first_line + node.start_point.row
        parts = [child for child in node.named_children if child.type != "comment"]
        own = [child for child in parts if child.type.endswith("_redirect")]
        parts = [child for child in parts if child not in own]
        redirects = [*own, *redirects]
        if node.type == "redirected_statement" and parts:
            return self.execute(parts[0], redirects)
        if node.type == "list":
            status = self.execute(parts[0])
            return self.follow(status, node.children[1].type == "&&", partial(self.execute, parts[1], redirects))
        if node.type == "pipeline":
            actions = [partial(self.execute, part, redirects if part == parts[-1] else ()) for part in parts]
            return self.pipe(actions)
        if node.type == "command":
            extra = [word for each in redirects for word in each.children_by_field_name("destination")[1:]]
            return self.redirected(redirects, partial(self.command, [*parts, *extra]))
        return self.redirected(redirects, partial(self.statement, node, parts))

    def follow(self, status: Truth, is_and: bool, right: Action) -> Truth:
        return self.branch(status, right, lambda: False) if is_and else self.branch(status, lambda: True, right)

    def pipe(self, actions: Sequence[Action]) -> Truth:
        text = self.stdin
        for action in actions[:-1]:
            text, _ = self.printed(partial(self.with_input, text, partial(self.subshell, action)))
        return self.with_input(text, partial(self.subshell, actions[-1]))

    def redirected(self, redirects: Sequence[Node], action: Action) -> Truth:
        if not redirects:
            return action()
        node = redirects[0]
        rest = partial(self.redirected, [*node.children_by_field_name("redirect"), *redirects[1:]], action)
        if node.type == "heredoc_redirect":
            return self.here_document(node, rest)
        if node.type == "herestring_redirect":
            return self.with_input(self.text(self.raw(node).partition("<<<")[2].strip()) + "\n", rest)
        symbol = re.split(r"[^\d&<>]", self.raw(node))[0].lstrip("1&")
        name = self.text(next(self.each_word(node.children_by_field_name("destination")), ""))
        if symbol == "<":
            return self.with_input(self.read(name) or self.unknown(self.raw(node)), rest)
        if not symbol.startswith(">"):
            return rest()
        text, status = self.printed(rest)
        self.write(name, text, appends=">>" in symbol)
        return status

    def here_document(self, node: Node, action: Action) -> Truth:
        """The grammar puts the rest of the line in it."""
        parts = {child.type: child for child in node.children}
        body = parts["heredoc_body"]
        self.line = self.source.first_line + body.start_point.row
        text = re.sub(r"(?m)^\t+", "", self.raw(body)) if "<<-" in parts else self.raw(body)
        text = self.placed(text, self.place)
        is_literal = re.search(r"""['"\\]""", self.raw(parts["heredoc_start"]))
        if not is_literal:
            text = self.text(text, "document")
        if "pipeline" in parts:
            action = partial(self.pipe, [action, partial(self.execute, parts["pipeline"])])
        status = self.with_input(text, action)
        right = node.child_by_field_name("right")
        return self.follow(status, "&&" in parts, partial(self.execute, right)) if right else status

    def statement(self, node: Node, parts: list[Node]) -> Truth:
        match node.type:
            case "variable_assignment":
                self.assignment(node)
            case "declaration_command":
                self.declaration(node)
            case "unset_command":
                for word in self.words(self.each_word(parts)):
                    name, _, index = word.partition("[")
                    self.variables[name] = {"0": self.unknown(f"unset {word}")} if index else {}
            case "function_definition":
                name = self.raw(parts[0])
                if self.cause and self.functions.get(name, (self.source, parts[1])) != (self.source, parts[1]):
                    raise self.refusal(f"a second {name}() in a branch", "Put the branch inside the function")
                self.functions[name] = (self.source, parts[1])
            case kind if kind != "program" and self.source.text.startswith("((", node.start_byte):
                return self.is_nonzero(self.text(self.raw(node)[2:-2]))
            case "test_command":
                return conditions.test(self, list(self.each_word(list(operands(node))[1:-1])), is_double=True)
            case "negated_command":
                return self.marks.negated(self.execute(parts[0]))
            case "subshell":
                return self.subshell(partial(self.block, parts))
            case "if_statement":
                return self.clause([node, *(part for part in parts if part.type.endswith("_clause"))])
            case "case_statement":
                subject, _ = spans(self.source.text, [part for part in parts if part.type != "case_item"])[0]
                return self.case(plain(self.text(subject)), [part for part in parts if part.type == "case_item"])
            case kind if kind in LOOPS:
                body = partial(self.until, "continue", partial(self.execute, parts[-1]))
                return self.until("break", partial(LOOPS[kind], self, node, parts, body))
            case _:
                return self.block(parts)
        return True

    def is_nonzero(self, expression: str) -> Truth:
        number = self.arithmetic(expression)
        return first_unknown(number) or number != "0"

    def assignment(self, node: Node) -> None:
        match = ASSIGNMENT.fullmatch(self.raw(node))
        if not match:
            return
        name, index, adds, value = match.groups()
        items = self.variables.get(name, {})
        if node.children[-1].type == "array":
            self.arrays.add(name)
            self.assign_items(name, items if adds else {}, self.elements(name, node.children[-1].named_children))
        elif index:
            key = self.index(name, index)
            self.assign_items(name, items, [(key, (items.get(key, "") if adds else "") + self.text(value))])
        else:
            itself = rf"\$\{{?{name}\}}?"
            if name not in self.variables and re.search(rf'{itself}"?\s|\s{itself}"|^"\$\{{{name}\}}[^/].*\s', value):
                self.assign(name, "")  # a list of words may start by adding to itself
            self.assign(name, (items.get("0", "") if adds else "") + self.text(value))

    def elements(self, name: str, nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
        """Each with its key, or with none to go at the end."""
        for element in self.each_word(nodes):
            if keyed := re.fullmatch(r"(?s)\[(.*?)\]=(.*)", element):
                yield self.index(name, keyed[1]), self.text(keyed[2])
            else:
                yield from (("", word) for word in self.words([element]))

    def assign_items(self, name: str, old: Array, new: Iterable[tuple[str, str]]) -> None:
        """An index that is unknown, or leaves a gap, makes the whole array unknown."""
        items = dict(old)
        size = 0
        self.spend(len(items) / 1000)
        for key, value in new:
            end = str(len(items))
            has_place = name in self.associative or key in items or key == end
            if key and (first_unknown(key) or not has_place or self.is_any_length(items)):
                items = {"0": self.unknown(f"{name}[{key}]")}
                break
            items[key or end] = value
            size += len(value)
            self.spend(0.05, len(value) if size <= MOST_CHARACTERS else size)
        self.assign(name, items)

    def declared(self, node: Node) -> Iterator[tuple[Node, str]]:
        """One part may give several words, as in `export $(cat settings)`."""
        for part in node.named_children:
            words = [self.raw(part)] if part.type == "variable_assignment" else self.words([self.raw(part)])
            yield from ((part, word) for word in words)

    def declaration(self, node: Node) -> None:
        command = node.children[0].type
        options = "".join(self.raw(part) for part in node.named_children if self.raw(part).startswith("-"))
        if command != "export" and re.search("[ilnu]", options):
            raise self.refusal(f"{command} {options}", "Use a plain assignment")
        for part, word in self.declared(node):
            is_assignment = part.type == "variable_assignment"
            name, equals, value = word.partition("=")
            name = name.rstrip("+")
            if command in ("local", "declare") and "g" not in options:
                self.hidden.setdefault(name, self.variables.get(name))
            if command == "export" or "x" in options:
                self.exported.add(name)
            if "A" in options:
                self.associative.add(name)
            is_new_array = "a" in options.lower() and name not in self.variables
            if is_assignment:
                self.assignment(part)
            elif name.isidentifier() and (equals or command == "local" or is_new_array):
                self.assign(name, value if equals else {})
            elif first_unknown(name):
                self.warnings.append(f"What {command} at {self.place} sets is not known, and is left out.")

    def clause(self, clauses: Sequence[Node]) -> Truth:
        """The first of an if, its elifs and its else."""
        if not clauses:
            return True
        children = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((i for i, child in enumerate(children) if child.type == "then"), 0)
        truth = self.block(children[:then])
        return self.branch(truth, partial(self.block, children[then:]), partial(self.clause, clauses[1:]))

    def case(self, subject: str, items: Sequence[Node]) -> Truth:
        for i, item in enumerate(items):
            self.spend(0.2, len(subject))
            patterns = [self.pattern(word) for word in self.each_word(item.children_by_field_name("value"))]
            matches = any(fnmatchcase(subject, pattern) for pattern in patterns)
            truth = "*" in patterns or first_unknown(subject, *patterns) or matches
            if truth:
                kinds = [child.type for child in item.children]
                if kinds[-1] in (";&", ";;&"):
                    raise self.refusal("a case that falls through", "End it with ;;")
                body = partial(self.block, item.children[kinds.index(")") :])
                return self.branch(truth, body, partial(self.case, subject, items[i + 1 :]))
        return True

    def for_loop(self, node: Node, parts: list[Node], body: Action) -> Truth:
        values = node.children_by_field_name("value")
        for word in self.words(self.each_word(values) if values else ['"$@"']):
            is_open = "*" in word or node.children[0].type == "select"
            value = self.unknown(word) if is_open else word
            self.assign(self.raw(parts[0]), value)
            self.branch(value if value in self.marks.unknowns else True, body)  # it may be any number of words
        return True

    def counting_loop(self, node: Node, parts: list[Node], body: Action) -> Truth:
        head = self.source.text[node.start_byte : parts[-1].start_byte]
        start, _, rest = head[head.index("((") + 2 : head.rindex("))")].partition(";")
        condition, _, update = rest.partition(";")
        self.arithmetic(self.text(start))
        while (truth := self.is_nonzero(self.text(condition.strip() or "1"))) is True:
            body()
            self.arithmetic(self.text(update))
        return self.branch(truth, body)

    def while_loop(self, node: Node, parts: list[Node], body: Action) -> Truth:
        events = len(self.departures) + len(self.launches)
        while True:
            truth = self.block(parts[:-1])
            if node.children[0].type == "until":
                truth = self.marks.negated(truth)
            if self.raw(parts[0]) in ("true", ":") and len(self.departures) + len(self.launches) > events:
                truth = self.unknown("while true")  # it tries again after a failure
            if truth is not True:
                break
            body()
        # A loop over the script's arguments leaves the defaults, when there are none.
        takes_arguments = isinstance(truth, str) and self.marks.unknowns[truth].name.isdigit()
        return True if takes_arguments and "shift" in self.raw(node) else self.branch(truth, body)

    def command(self, parts: Sequence[Node]) -> Truth:
        prefixes = [part for part in parts if part.type == "variable_assignment"]
        line = self.line
        words = self.words(self.each_word(parts[len(prefixes) :]))
        names = [self.raw(prefix).partition("=")[0] for prefix in prefixes]
        before = {name: self.variables.get(name) for name in names}
        exported = set(names) - self.exported
        self.block(prefixes)
        self.exported |= exported
        self.line = line
        self.forwards = self.raw(parts[-1]).strip('"') in ("$@", "${@}", "$*")
        status = commands.dispatch(self, words) if words else True
        self.exported -= exported
        if words and before:
            self.restore(before)
        return status


LOOPS = dict(for_statement=Shell.for_loop, c_style_for_statement=Shell.counting_loop, while_statement=Shell.while_loop)
