"""Follows a script's statements. Where a branch cannot be decided, it follows both sides and merges them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from jaxlm.base.errors import DataError
from jaxlm.importers.reading import text_of
from jaxlm.importers.shell import commands, conditions
from jaxlm.importers.shell.marks import BREAK, FLAG, PLACE, UNKNOWN, Jump, Truth, Unknown, either, first_unknown, plain
from jaxlm.importers.shell.syntax import first_error, operands, parse, spans
from jaxlm.importers.shell.words import Array, Words, array

ASSIGNMENT = re.compile(r"(?s)(\w+)(?:\[(.*?)\])?(\+?)=(.*)")
PLACEHOLDER = r"""(?<=[= "])<[a-zA-Z][\w ./-]{0,80}(?<! )>"""  # such as <path to data>, which examples leave to fill in
OUTPUT = ">"  # among the variables, as is each written file after it, so that branches merge them too

Action = Callable[[], Truth]


class Source(NamedTuple):
    text: str
    file: Path
    first_line: int


class Shell(Words):
    def __init__(self, file: Path, given: Mapping[str, str]) -> None:
        super().__init__(file, given)
        self.folder = file.parent.resolve()
        self.source = Source("", file, 1)
        self.functions = dict[str, tuple[Source, Node]]()
        self.exported = {*given, "PWD"}
        self.hidden = dict[str, Array | None]()  # by the running function's local variables
        self.stdin = ""
        self.cause = ""  # of the undecided branch that is being followed
        self.jumps = list[tuple[str, str, dict[str, Array]]]()  # out of such branches: the word, cause and variables
        self.launches = list[commands.Launch]()
        self.loose_words = list[str]()  # of lines that start with a flag
        self.warnings = list[str]()

    def run(self, text: str, file: Path | None = None) -> Truth:
        """Text that has no file of its own counts its lines from the current one."""
        self.spend(1 + len(text) / 300)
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

        lines = re.sub(f"[\0\1]|{PLACE.pattern}|{UNKNOWN.pattern}", "\ufffd", text).split("\n")
        pattern = re.compile(rf"(?<![\w.$/{{]){FLAG}[\w.-]+|{PLACEHOLDER}")
        return "\n".join(pattern.sub(partial(marked, f"{file}, line {i}"), line) for i, line in enumerate(lines, 1))

    def within(self, source: Source, node: Node) -> Truth:
        before = (self.source, self.file, self.line)
        self.source = source
        self.file = source.file
        try:
            return self.execute(node)
        finally:
            self.source, self.file, self.line = before

    def output(self, script: str) -> str:
        return self.printed(partial(self.subshell, partial(self.run, script))).rstrip("\n")

    def printed(self, action: Action) -> str:
        outer = self.variables.get(OUTPUT)
        self.variables[OUTPUT] = {"0": ""}
        try:
            action()
            return self.get(OUTPUT)
        finally:
            self.restore({OUTPUT: outer})

    def print(self, text: str) -> None:
        if OUTPUT in self.variables:
            self.assign(OUTPUT, {"0": self.get(OUTPUT) + text})

    def restore(self, values: Mapping[str, Array | None]) -> None:
        self.variables = {name: value for name, value in (self.variables | values).items() if value is not None}

    def subshell(self, action: Action) -> Truth:
        before = dict(self.variables)
        self.spend(len(before) / 100)
        status = self.until("exit", action)
        self.variables = before | {name: value for name, value in self.variables.items() if name.startswith(OUTPUT)}
        return status

    def absolute(self, name: str) -> str:
        return os.path.normpath(name if first_unknown(name[:1]) else Path(self.get("PWD"), name))

    def written(self, name: str) -> str:
        """The variable that holds a file which the script writes."""
        return OUTPUT + self.marks.shown(self.absolute(name))

    def find(self, name: str) -> tuple[Path, str] | None:
        """A file in the script's folder. The script may have been started there, or in a folder above."""
        self.spend(10 + len(name) / 20)
        *unknown, path = UNKNOWN.split(plain(self.absolute(name)))
        if unknown and not path.startswith("/"):
            return None
        for start in (self.folder, *self.folder.parents):
            file = Path(os.path.realpath(start / (path[1:] if unknown else path)))
            if file.is_relative_to(self.folder) and os.path.isfile(file):  # noqa: PTH113 (a long name raises)
                if unknown and not self.written(name).startswith(OUTPUT + "${PWD}"):
                    self.warnings.append(f"{self.marks.shown(name)} at {self.place} is taken to be {file}.")
                text = text_of(file)
                self.spend(len(text) / 300)
                return file, re.sub(f"[\0\1]|{PLACE.pattern}|{UNKNOWN.pattern}", "\ufffd", text)
        return None

    def read(self, name: str) -> str | None:
        if self.written(name) in self.variables:
            return self.get(self.written(name))
        found = self.find(name)
        return self.placed(found[1], f"{found[0]}, line 1") if found else None

    def placed(self, text: str, place: str) -> str:
        """JSON starts with the mark of its first line."""
        return self.marks.mark(place) + text if text.lstrip().startswith("{") else text

    def merge(self, cause: str, yes: dict[str, Array], no: dict[str, Array]) -> None:
        unknown = self.marks.unknowns[cause]
        why = unknown.why if unknown.why.endswith("a branch") else f"{unknown.why}, and decides a branch"
        mark = self.marks.mark(Unknown(unknown.shown, why, unknown.name))
        self.variables = no | yes
        self.spend(len(self.variables) / 20)
        default, other = (yes, no) if unknown.if_unset else (no, yes)
        for name in [name for name in self.variables if yes.get(name) != no.get(name)]:
            kept = other.get(name, {"0": cause if name == unknown.name else ""}).get("0", "")
            is_default = self.marks.is_unset(kept) and self.marks.unknowns[kept].name == unknown.name
            if is_default and unknown.if_unset is not None and name in default:
                self.variables[name] = default[name]
            elif not name.startswith(OUTPUT) or (name in yes and name in no):
                texts = [BREAK.join(side.get(name, {}).values()) for side in (yes, no)]
                self.spend(sum(map(len, texts)) / 500)
                if all(set(side.get(name, "0")) == {"0"} for side in (yes, no)) and name not in self.arrays:
                    self.assign(name, either(*texts, mark))
                else:
                    self.assign(name, array([word for word in either(*texts, mark, BREAK).split(BREAK) if word]))

    def branch(self, truth: Truth, yes: Action, no: Action = lambda: True) -> Truth:
        if isinstance(truth, str) and not self.marks.unknowns[truth].name:
            name = f"LINE_{self.line}"  # by which --env decides it
            truth = (
                self.given[name].lower() in ("true", "1")
                if name in self.given
                else self.marks.changed(truth, name=name)
            )
        if isinstance(truth, bool):
            return yes() if truth else no()
        before = self.variables
        outer = self.cause
        ends = []
        for side in (yes, no):
            self.cause = truth
            self.variables = dict(before)
            try:
                ends.append((side(), self.variables))
            except Jump as jump:
                self.jumps.append((jump.args[0], truth, self.variables))
        self.cause = outer
        if not ends:
            raise Jump(self.jumps[-1][0], self.place, False)
        self.merge(truth, ends[0][1], ends[-1][1])
        return ends[0][0] if ends[0][0] == ends[-1][0] else self.marks.changed(truth, if_unset=None)

    def until(self, word: str, action: Action) -> Truth:
        """The jump of that name ends `action`. So do those in undecided branches, whose variables join in here."""
        start = len(self.jumps)
        try:
            status = action()
        except Jump as jump:
            if jump.args[0] != word:
                raise
            status = jump.args[2]
        later = self.jumps[start:]
        self.spend(len(later) / 100)
        self.jumps[start:] = [each for each in later if each[0] != word]
        for _, cause, variables in (each for each in later if each[0] == word):
            status = self.marks.changed(cause, if_unset=None)
            self.merge(status, variables, self.variables)
        return status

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
            return self.follow(
                self.execute(parts[0]), node.children[1].type, partial(self.execute, parts[1], redirects)
            )
        if node.type == "pipeline":
            actions = [partial(self.execute, part, redirects if part == parts[-1] else ()) for part in parts]
            return self.pipe(actions)
        if node.type == "command":
            extra = [word for each in redirects for word in each.children_by_field_name("destination")[1:]]
            return self.redirected(redirects, partial(self.command, [*parts, *extra]))
        return self.redirected(redirects, partial(self.statement, node, parts))

    def follow(self, status: Truth, symbol: str, right: Action) -> Truth:
        return self.branch(status, right, lambda: False) if symbol == "&&" else self.branch(status, lambda: True, right)

    def pipe(self, actions: Sequence[Action]) -> Truth:
        stdin = self.stdin
        for action in actions[:-1]:
            self.stdin = self.printed(partial(self.subshell, action))
        status = self.subshell(actions[-1])
        self.stdin = stdin
        return status

    def redirected(self, redirects: Sequence[Node], action: Action) -> Truth:
        if not redirects:
            return action()
        node = redirects[0]
        parts = {child.type: child for child in node.children}
        rest = partial(self.redirected, [*node.children_by_field_name("redirect"), *redirects[1:]], action)
        if node.type == "heredoc_redirect":
            body = parts["heredoc_body"]
            self.line = self.source.first_line + body.start_point.row
            text = re.sub(r"(?m)^\t+", "", self.raw(body)) if "<<-" in parts else self.raw(body)
            text = self.placed(text, self.place)
            if not re.search(r"""['"\\]""", self.raw(parts["heredoc_start"])):
                text = self.text(text, "document")
            if "pipeline" in parts:
                rest = partial(self.pipe, [rest, partial(self.execute, parts["pipeline"])])
        elif node.type == "herestring_redirect":
            text = self.text(self.raw(node).partition("<<<")[2].strip()) + "\n"
        else:
            target = node.child_by_field_name("destination")
            symbol = self.source.text[node.start_byte : target.start_byte].strip(" \\\n") if target else ""
            name = (
                self.text(spans(self.source.text, node.children_by_field_name("destination"))[0][0]) if target else ""
            )
            if symbol.lstrip("1&") in (">", ">>"):
                before = self.variables.get(self.written(name), {}).get("0", "") if ">>" in symbol else ""
                statuses = list[Truth]()
                text = self.printed(lambda: statuses.append(rest()) or True)
                self.assign(self.written(name), {"0": before + text})
                return statuses[0]
            if symbol != "<":
                return self.printed(rest) is not None if symbol in (">&", "1>&") else rest()
            text = self.read(name) or self.unknown(self.raw(node))
        outer = self.stdin
        self.stdin = text
        status = rest()
        self.stdin = outer
        if right := node.child_by_field_name("right"):
            return self.follow(status, "&&" if "&&" in parts else "||", partial(self.execute, right))
        return status

    def statement(self, node: Node, parts: list[Node]) -> Truth:
        kind = node.type
        if kind == "variable_assignment":
            self.assignment(node)
        elif kind == "declaration_command":
            self.declaration(node)
        elif kind == "unset_command":
            self.variables |= {name: {} for name in self.words(self.each_word(parts))}
        elif kind == "function_definition":
            self.functions[self.raw(parts[0])] = (self.source, parts[1])
        elif self.source.text.startswith("((", node.start_byte) and kind != "program":
            return conditions.is_nonzero(self.arithmetic(self.text(self.raw(node)[2:-2])))
        elif kind == "test_command":
            words = list(self.each_word(list(operands(node))[1:-1]))
            is_double = node.children[0].type == "[["
            return conditions.test(self, words if is_double else self.words(words), is_double)
        elif kind == "negated_command":
            return self.marks.negated(self.execute(parts[0]))
        elif kind == "subshell":
            return self.subshell(partial(self.block, parts))
        elif kind == "if_statement":
            return self.clause([node, *(part for part in parts if part.type.endswith("_clause"))])
        elif kind == "case_statement":
            items = [part for part in parts if part.type == "case_item"]
            subject = spans(self.source.text, [part for part in parts if part.type != "case_item"])[0][0]
            return self.case(plain(self.text(subject)), items)
        elif kind in ("for_statement", "c_style_for_statement", "while_statement"):
            return self.until("break", partial(self.loop, node, parts))
        else:
            return self.block(parts)
        return True

    def assignment(self, node: Node) -> None:
        match = ASSIGNMENT.fullmatch(self.raw(node))
        if not match:
            return
        name, index, adds, value = match.groups()
        items = dict(self.variables.get(name, {}))
        self.spend(len(items) / 100)
        if node.children[-1].type == "array":
            items = items if adds else {}
            for word in self.each_word(node.children[-1].named_children):
                if keyed := re.fullmatch(r"(?s)\[(.*?)\]=(.*)", word):
                    items[self.index(name, keyed[1])] = self.text(keyed[2])
                else:
                    items |= {str(i): each for i, each in enumerate(self.words([word]), len(items))}
                    self.spend(0, sum(map(len, items.values())))
            self.arrays.add(name)
            self.assign(name, items)
        elif index:
            key = self.index(name, index)
            self.assign(name, items | {key: (items.get(key, "") if adds else "") + self.text(value)})
        else:
            self.assign(name, (items.get("0", "") if adds else "") + self.text(value))

    def declaration(self, node: Node) -> None:
        command = node.children[0].type
        options = "".join(self.raw(part) for part in node.named_children if self.raw(part).startswith("-"))
        for part in node.named_children:
            is_assignment = part.type == "variable_assignment"
            name, equals, value = (self.raw(part) if is_assignment else self.text(self.raw(part))).partition("=")
            name = name.rstrip("+")
            if command in ("local", "declare") and "g" not in options:
                self.hidden.setdefault(name, self.variables.get(name))
            if command == "export" or "x" in options:
                self.exported.add(name)
            if "A" in options:
                self.associative.add(name)
            if is_assignment:
                self.assignment(part)
            elif name.isidentifier() and (equals or command == "local" or "a" in options.lower()):
                self.assign(name, value if equals else {})
            if "i" in options and equals:
                self.assign(name, self.arithmetic(self.get(name)))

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
            truth = (
                "*" in patterns or first_unknown(subject, *patterns) or any(fnmatchcase(subject, x) for x in patterns)
            )
            if truth:
                return self.branch(
                    truth, partial(self.item, subject, items[i:]), partial(self.case, subject, items[i + 1 :])
                )
        return True

    def item(self, subject: str, items: Sequence[Node]) -> Truth:
        kinds = [child.type for child in items[0].children]
        status = self.block(items[0].children[kinds.index(")") :])
        if items[1:] and kinds[-1] in (";&", ";;&"):
            return (self.item if kinds[-1] == ";&" else self.case)(subject, items[1:])
        return status

    def loop(self, node: Node, parts: list[Node]) -> Truth:
        body = partial(self.until, "continue", partial(self.execute, parts[-1]))
        if node.type == "for_statement":
            values = node.children_by_field_name("value")
            for word in self.words(self.each_word(values) if values else ['"$@"']):
                # A glob, or an unknown list, may be any number of words.
                count = self.unknown(word) if "*" in word else word if word in self.marks.unknowns else True
                self.assign(self.raw(parts[0]), word if count is True else str(count))
                self.branch(count, body)
            return True
        start = condition = update = ""
        if node.type == "c_style_for_statement":
            head = self.source.text[node.start_byte : parts[-1].start_byte]
            start, condition, update = head[head.index("((") + 2 : head.rindex("))")].split(";")[:3]
        self.arithmetic(self.text(start))
        while True:
            truth = (
                self.block(parts[:-1])
                if node.type == "while_statement"
                else conditions.is_nonzero(self.arithmetic(self.text(condition.strip() or "1")))
            )
            if node.children[0].type == "until":
                truth = self.marks.negated(truth)
            # A loop over the script's arguments leaves the defaults, when there are none.
            if not truth or (isinstance(truth, str) and self.marks.unknowns[truth].name == "1"):
                return True
            self.branch(truth, body)
            if truth is not True:
                return True
            self.arithmetic(self.text(update))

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
        status = commands.dispatch(self, words) if words else True
        self.exported -= exported
        if words and before:
            self.restore(before)
        return status

    def call(self, action: Action, arguments: Sequence[str] | None) -> Truth:
        """A function, or a sourced file."""
        outer = self.hidden
        self.hidden = {} if arguments is None else {"@": self.variables["@"]}
        if arguments is not None:
            self.variables["@"] = array(list(arguments))
        try:
            return self.until("return", action)
        finally:
            self.restore(self.hidden)
            self.hidden = outer
