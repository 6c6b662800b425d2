"""Variables, and the expansion of words. tree-sitter finds where a word is, but is not exact about what is in it."""

import glob
import io
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from jaxlm.importers.shell.arithmetic import BASH, CANNOT, calculate
from jaxlm.importers.shell.marks import BREAK, FLAG, Limit, Marks, Unknown, either, first_unknown, plain

MOST_STEPS = 50_000
MOST_CHARACTERS = 2**22
QUOTED = "\1"  # keeps an empty word
SHIFTS = "#"  # among the variables: of the script's own arguments, and empty where $1 is a function's
PIECE = re.compile(r"""(?s)\\.|\$[({\[]|\$(?:[a-zA-Z_]\w*|[\d@*#?$!])|`(?:\\.|[^`\\])*`|[^\\$`'"{]+|.""", re.ASCII)
NESTING = re.compile(r"""(?s)\\.|"(?:\\.|[^"\\$]|\$(?!\())*"|'[^'\n]*'|[][(){}]""")
BRACES = re.compile(r"\{(?:(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.([1-9]\d{0,9}))?|([^\s{},]*,[^\s{}]*))\}")
PARAMETER = re.compile(r"(?s)([#!](?=.))?(\w+|[@*#?$!])(?:\[(.*?)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:|$)(.*)")
UPDATE = re.compile(r"(?s)\s*([a-zA-Z_]\w*)\s*(?:([-+*/%]?)=(?!=)(.*)|([-+])\4\s*)")

Array = Mapping[str, str]  # A plain variable has the one key "0". It is replaced, and never changed.


def array(values: list[str]) -> Array:
    return {str(i): value for i, value in enumerate(values)}


def size_of(value: Array) -> int:
    return sum(map(len, value.values())) + 8 * len(value)


class Words:
    def __init__(self, file: Path, given: Mapping[str, str]) -> None:
        self.file = file
        self.line = 1
        self.given = given
        self.marks = Marks()
        self.steps = 0.0
        self.variables: dict[str, Array] = {name: {"0": value} for name, value in given.items()}
        self.arrays = {"@"}
        self.associative = set[str]()
        count = max((int(name) for name in given if name.isdigit()), default=0)
        arguments = array([given.get(str(i), self.unset(str(i))) for i in range(1, count + 1)])
        self.variables |= {"@": arguments, SHIFTS: {"0": "0"}, "0": array([str(file.absolute())])}
        self.variables["BASH_SOURCE"] = self.variables["0"]

    def output(self, script: str) -> str:
        raise NotImplementedError

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    def spend(self, steps: float, characters: int = 0) -> None:
        self.steps += steps + characters / 20_000
        if self.steps > MOST_STEPS or characters > MOST_CHARACTERS:
            raise Limit(f"{MOST_STEPS:,} steps or {MOST_CHARACTERS:,} characters")

    def unknown(self, what: str) -> str:
        what = " ".join(self.marks.shown(what[:60]).split())
        return self.marks.mark(Unknown("${...}", f"`{what}` at {self.place} is known only when the script runs"))

    def unset(self, name: str) -> str:
        return self.marks.mark(Unknown(f"${{{name}}}", f"${name} at {self.place} is not set", name, is_unset=True))

    def get(self, name: str) -> str:
        if re.fullmatch(r"[1-9]\d{0,5}", name):
            shifts = self.variables[SHIFTS]["0"]
            missing = self.unset(str(int(name) + int(shifts))) if shifts.isdigit() else shifts
            return self.variables["@"].get(str(int(name) - 1), missing)
        if name == "#":
            is_known = self.variables["@"] or "1" in self.given
            return str(len(self.variables["@"])) if is_known else self.get("1") or "0"
        if name in "?$!":
            return self.unknown(f"${name}")
        return self.variables[name].get("0", "") if name in self.variables else self.unset(name)

    def assign(self, name: str, value: str | Array) -> None:
        """An unknown that has no name takes the variable's, so that --env can supply it."""
        if isinstance(value, str):
            mark = first_unknown(value)
            if mark and not self.marks.unknowns[mark].name and not re.search(FLAG, value):
                named = self.marks.changed(mark, name=name, shown=f"${{{name}}}")
                value = self.given.get(name, value.replace(mark, named))
            value = {**self.variables.get(name, {}), "0": value}
        self.variables[name] = value
        size = size_of(value)
        if size > 1000:
            self.spend(len(self.variables) / 100)
            size = sum(map(size_of, self.variables.values()))
        self.spend(0, size)

    def arithmetic(self, text: str) -> str:
        """`text` is already expanded."""

        def operand(word: str) -> int:
            if word[0].isdigit():
                return int(word, 16 if "x" in word else 8 if word[0] == "0" else 10)
            if not word.isidentifier():
                raise ValueError
            value = self.arithmetic(self.get(word))
            unknowns.append(first_unknown(value))
            return int(value)

        self.spend(len(text) / 50 + 0.2)
        *earlier, text = re.sub(r"\b10#0*(?=\d)", "", plain(text)).split(",")
        for each in earlier:
            self.arithmetic(each)
        if update := UPDATE.fullmatch(re.sub(r"^\s*(\+\+|--)([a-zA-Z_]\w*)\s*$", r"\2\1", text)):
            name, symbol, right, step = update.groups()
            self.assign(name, self.arithmetic(f"{name}{symbol or step}({right or 1})" if symbol or step else right))
            return self.arithmetic(f"{name}-({step}1)" if text.strip().endswith(("++", "--")) else name)
        text = re.sub(r"\b\w+\[[^][]*\]", lambda match: self.parameter(match[0], True), text)
        unknowns = [first_unknown(text)]
        try:
            if not re.search(r"\w\+\+|\w--\W|\+\+\w", text):  # a side effect deeper in
                return str(int(calculate(text.strip() or "0", operand, BASH)))
        except CANNOT:
            pass
        return first_unknown(*unknowns) or self.unknown(f"$(({text}))")

    def index(self, name: str, text: str) -> str:
        key = self.text(text) if name in self.associative else self.arithmetic(self.text(text))
        return str(len(self.variables.get(name, ())) + int(key)) if re.fullmatch(r"-\d{1,9}", key) else plain(key)

    def parameter(self, inside: str, is_quoted: bool) -> str:
        """`${inside}`, with BREAK between its words."""
        match = PARAMETER.fullmatch(inside)
        if not match:
            return self.unknown(f"${{{inside}}}")
        prefix, name, index, symbol, word = match.groups()
        if prefix == "!" and not index:
            name = self.get(name)
            return first_unknown(name) or self.parameter(plain(name) + symbol + word, is_quoted)
        items = self.variables.get("@" if name == "*" else name)
        is_all = (index or name) in ("@", "*")
        if items is None or not (index or is_all):
            values = [self.get(name)]
        elif is_all:
            values = list(items if prefix == "!" else items.values())
        else:
            key = self.index(name, index)
            values = [items.get(key) or first_unknown(key, *items.values() if key not in items else "")]
        self.spend(len(values) / 100)
        value = (self.separators()[:1] if is_quoted and "*" in (index, name) else BREAK).join(values)
        if prefix == "#":
            return first_unknown(value) or str(len(values) if is_all else len(plain(value)))
        if symbol[-1:] in ("-", "=", "+"):
            is_missing = self.marks.is_unset(value) or (not value and (":" in symbol or not items))
            if is_missing == ("+" in symbol) and not ("+" in symbol and value in self.marks.unknowns):
                return self.split("" if is_missing else value, is_quoted)
            word = self.expand(word, is_quoted, splits_text=True)
            if "=" in symbol:
                self.assign(name, word.replace(BREAK, " ").replace(QUOTED, ""))
            return either(word, "", value, BREAK) if "+" in symbol and value in self.marks.unknowns else word
        if symbol == ":":
            bounds = [self.arithmetic(self.text(each)) for each in word.split(":")[:2]]
            if mark := first_unknown(*bounds, "" if is_all else value):
                return mark
            rest = (values if is_all else list(plain(value)))[int(bounds[0]) - (name in "@*") :]
            value = (BREAK if is_all else "").join(rest[: int(bounds[1])] if bounds[1:] else rest)
        elif symbol and "?" not in symbol:
            value = self.joined(self.edited(plain(each), symbol, word) for each in values)
        return self.split(value, is_quoted) if values else ""

    def edited(self, value: str, symbol: str, word: str) -> str:
        if symbol in ("^^", ",,"):
            return value.upper() if symbol == "^^" else value.lower()
        old, new = [*re.split(r"(?<!\\)/", word, maxsplit=1), ""][:2] if "/" in symbol else (word, "")
        pattern = self.pattern(old)
        if mark := first_unknown(pattern, value):
            return self.marks.changed(mark, is_unset=False) if "/" not in symbol or mark in pattern else value
        if "/" in symbol:
            if re.search(r"^[#%]|[*?\[]", pattern):
                return self.unknown(f"${{...{symbol}{word}}}")
            return self.replaced(value, pattern, self.text(new), -1 if symbol == "//" else 1) if pattern else value
        self.spend(len(value) * (len(value) + 100) * (len(pattern) + 10) / 100_000)
        cuts = range(len(value) + 1)
        for cut in cuts if symbol in ("#", "%%") else reversed(cuts):
            if fnmatchcase(value[:cut] if "#" in symbol else value[cut:], pattern):
                return value[cut:] if "#" in symbol else value[:cut]
        return value

    def replaced(self, text: str, old: str, new: str, count: int) -> str:
        self.spend(0, len(text) + text.count(old) * len(new))
        return text.replace(old, new, count)

    def separators(self) -> str:
        return self.variables.get("IFS", {}).get("0", " \t\n")

    def split(self, value: str, is_quoted: bool) -> str:
        if is_quoted:
            return QUOTED + value.replace(BREAK, BREAK + QUOTED)
        return value.translate(dict.fromkeys(map(ord, self.separators()), BREAK))

    def substitution(self, text: str, start: int, is_quoted: bool) -> tuple[str, int]:
        """Of the `$(`, `$[` or `${` at `start`: its value, and where it ends."""
        opening = text[start + 1]
        closing = ")]}"["([{".index(opening)]
        depth = 0
        for match in NESTING.finditer(text, start):
            depth += (match[0] == opening) - (match[0] == closing)
            if not depth:
                break
        else:
            return self.unknown(text[start:]), len(text)
        inside = text[start + 2 : match.start()]
        self.spend(len(inside) / 200)
        if opening == "{":
            return self.parameter(inside, is_quoted), match.end()
        if opening == "[" or (inside.startswith("(") and inside.endswith(")")):
            return self.arithmetic(self.text(inside if opening == "[" else inside[1:-1])), match.end()
        return self.split(self.output(inside), is_quoted), match.end()

    def expand(self, text: str, in_quotes: bool = False, splits_text: bool = False, kind: str = "words") -> str:
        """`kind` is words, text, pattern or document. Only words are split, and a document has no quotes."""
        pieces = list[str]()
        is_quoted = in_quotes
        at = size = 0
        while match := PIECE.match(text, at):
            piece = match[0]
            start, at = match.span()
            is_literal = is_quoted
            is_whole = is_quoted or kind != "words"
            if piece in ("$(", "${", "$["):
                piece, at = self.substitution(text, start, is_whole)
            elif piece[0] == "$" and piece[1:]:
                piece = self.parameter(piece[1:], is_whole)
            elif piece[0] == "`" and piece[1:]:
                piece = self.split(self.output(re.sub(r"\\([$`\\])", r"\1", piece[1:-1])), is_whole)
            elif piece[0] == "\\" and piece[1:]:
                is_literal = True
                if not is_quoted or piece[1] in ("$`\\\n" if kind == "document" else '$`\\\n"'):
                    piece = piece[1].strip("\n")
            elif piece == '"' and kind != "document":
                is_quoted = in_quotes or not is_quoted
                piece = QUOTED if text.startswith('"', at) else ""
            elif not is_quoted and (quote := re.compile(r"'([^']*)'|\$'((?:\\.|[^'\\])*)'").match(text, start)):
                is_literal = True
                at = quote.end()
                piece = QUOTED + (quote[1] or (quote[2] or "").replace("\\n", "\n").replace("\\t", "\t"))
            elif not is_whole and (braces := BRACES.match(text, start)):
                return self.joined(
                    self.expand(text[:start] + each + text[braces.end() :]) for each in self.alternatives(braces)
                )
            elif splits_text and not is_quoted:
                piece = re.sub(r"\s", BREAK, piece)
            self.line += text.count("\n", start, at)
            pieces.append(glob.escape(piece) if kind == "pattern" and is_literal else piece)
            size += len(piece)
            self.spend(0.05, len(piece) if size <= MOST_CHARACTERS else size)
        return "".join(pieces)

    def joined(self, texts: Iterable[str], gap: str = BREAK) -> str:
        """It stops at the limit, before the memory is taken."""
        result = io.StringIO()
        for text in texts:
            result.write(text + gap)
            self.spend(0.05, len(text) if result.tell() <= MOST_CHARACTERS else result.tell())
        return result.getvalue().removesuffix(gap)

    def alternatives(self, braces: re.Match[str]) -> list[str]:
        first, last, step, listed = braces.groups()
        if listed:
            return listed.split(",")
        sign = 1 if int(first) <= int(last) else -1
        numbers = range(int(first), int(last) + sign, sign * int(step or 1))
        self.spend(len(numbers))
        width = max(len(first), len(last)) if re.search(r"\b0\d", braces[0]) else 0
        return [f"{number:0{width}}" for number in numbers]

    def words(self, texts: Iterable[str]) -> list[str]:
        return [word.replace(QUOTED, "") for word in self.joined(map(self.expand, texts)).split(BREAK) if word]

    def text(self, text: str, kind: str = "text") -> str:
        return self.expand(text, kind == "document", kind=kind).replace(QUOTED, "").replace(BREAK, " ")

    def pattern(self, text: str) -> str:
        return plain(self.text(text, "pattern"))
