"""Variables, and the expansion of words. tree-sitter finds where a word is, but is not exact about what is in it."""

import glob
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from jaxlm.base.errors import DataError
from jaxlm.importers.shell.arithmetic import BASH, CANNOT, calculate, integer
from jaxlm.importers.shell.marks import BREAK, FLAG, Limit, Marks, Unknown, either, first_unknown, plain

MOST_STEPS = 50_000
MOST_CHARACTERS = 2**22
QUOTED = "\1"  # keeps an empty word
SHIFTS = "<"  # among the variables: how far the script's arguments are shifted, or empty where $1 is a function's
PIECE = re.compile(
    r"(?s)\\."  # an escape
    r"|\$[({\[]|\$(?:[a-zA-Z_]\w*|[\d@*#?$!])"  # the start of a substitution, or a variable
    r"|`(?:\\.|[^`\\])*`"  # a command
    r"""|[^\\$`'"{]+|.""",  # plain text, or a quote
    re.ASCII,
)
SINGLE_QUOTES = re.compile(r"'(?P<literal>[^']*)'|\$'(?P<escaped>(?:\\.|[^'\\])*)'")
BRACKET_OR_QUOTES = re.compile(r"""(?s)\\.|"(?:\\.|[^"\\$]|\$(?!\())*"|'[^'\n]*'|[][(){}]""")
BRACES = re.compile(r"\{(?:(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.([1-9]\d{0,9}))?|([^\s{},]*,[^\s{}]*))\}")
PARAMETER = re.compile(r"(?s)([#!](?=.))?(\w+|[@*#?$!])(?:\[(.*?)\])?(:?[-=+?]|##?|%%?|//?|$)(.*)")
UPDATE = re.compile(r"(?s)\s*([a-zA-Z_]\w*)\s*([-+*/%]?)=(?!=)(.*)")
INCREMENT = re.compile(r"\s*(?P<before>\+\+|--)?(?P<name>[a-zA-Z_]\w*)(?(before)|(?P<after>\+\+|--))\s*")
SIDE_EFFECT = re.compile(r"[a-zA-Z_\]]\d*\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--(?!\d))|(?:\+\+|--)[a-zA-Z_]")

Array = Mapping[str, str]  # A plain variable has the one key "0". It is replaced, and never changed.


def array(values: Sequence[str]) -> Array:
    return {str(i): value for i, value in enumerate(values)}


def size_of(value: Array) -> int:
    return sum(map(len, value.values())) + 8 * len(value)


def unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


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

    def refusal(self, what: str, fix: str) -> DataError:
        return DataError(f"{self.place} has {what}, which jaxlm does not follow. {fix}.")

    def unknown(self, what: str) -> str:
        what = " ".join(self.marks.shown(what[:60]).split())
        return self.marks.mark(Unknown("${...}", f"`{what}` at {self.place} is known only when the script runs"))

    def unset(self, name: str) -> str:
        return self.marks.mark(Unknown(f"${{{name}}}", f"${name} at {self.place} is not set", name, is_unset=True))

    def get(self, name: str) -> str:
        if re.fullmatch(r"[1-9]\d{0,5}", name):
            shifts = self.get(SHIFTS)
            missing = self.unset(str(int(name) + int(shifts))) if shifts.isdigit() else shifts
            return self.variables["@"].get(str(int(name) - 1), missing)
        if name == "#":
            is_known = self.variables["@"] or "1" in self.given
            return str(len(self.variables["@"])) if is_known else (self.get("1") or "0")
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
        self.spend(len(text) / 50 + 0.2)
        text = plain(text)
        if increment := INCREMENT.fullmatch(text):
            before = self.arithmetic(increment["name"])
            after = self.arithmetic(f"{increment['name']} {(increment['before'] or increment['after'])[0]}= 1")
            return after if increment["before"] else before
        if update := UPDATE.fullmatch(text):
            name, symbol, right = update.groups()
            self.assign(name, self.arithmetic(f"{name} {symbol} ({right})" if symbol else right))
            return self.get(name)
        text = re.sub(r"\b\w+\[[^][]*\](?!\s*[-+*/%]?=[^=]|\+\+|--)", lambda item: self.parameter(item[0], False), text)
        if SIDE_EFFECT.search(text):
            raise self.refusal("an assignment inside other arithmetic", "Give it a line of its own, as NAME=$((...))")
        values = [text]

        def operand(word: str) -> int:
            if not word.isidentifier():
                return integer(word)
            values.append(self.arithmetic(self.get(word)))
            return int(values[-1])

        try:
            return format(calculate(text.strip() or "0", operand, BASH), "d")
        except CANNOT:
            return first_unknown(*values) or self.unknown(f"$(({text}))")

    def index(self, name: str, text: str) -> str:
        key = self.text(text) if name in self.associative else self.arithmetic(self.text(text))
        return str(len(self.variables.get(name, ())) + int(key)) if re.fullmatch(r"-\d{1,9}", key) else plain(key)

    def is_any_length(self, items: Array) -> bool:
        """Whether an array starts with an unknown list, such as a command's output, so that no index is sure."""
        first = items.get("0", "")
        return first in self.marks.unknowns and not self.marks.is_unset(first)

    def parameter(self, inside: str, is_quoted: bool) -> str:
        """`${inside}`, with BREAK between its words."""
        match = PARAMETER.fullmatch(inside)
        if not match or (match[1] == "!" and not match[3]):
            return self.unknown(f"${{{inside}}}")
        prefix, name, index, symbol, word = match.groups()
        items = self.variables.get("@" if name == "*" else name)
        is_all = (index or name) in ("@", "*")
        if items is None or not (index or is_all):
            values = [self.get(name)]
        elif self.is_any_length(items) and (prefix == "!" or not is_all):
            values = [items["0"]]
        elif is_all:
            values = list(items if prefix == "!" else items.values())
        else:
            key = self.index(name, index)
            values = [items[key] if key in items else first_unknown(key, *items.values())]
        self.spend(len(values) / 100)
        gap = self.separators()[:1] if is_quoted and "*" in (index, name) else BREAK
        value = gap.join(values)
        if prefix == "#":
            if is_all and "*" in value:
                return self.unknown(f"${{{inside}}}")  # it counts files
            return first_unknown(value) or str(len(values) if is_all else len(plain(value)))
        if symbol.endswith(("-", "=", "+")):
            is_missing = self.marks.is_unset(value) or (not value and (":" in symbol or not items))
            return self.default(name, value, is_missing, symbol[-1], word, is_quoted)
        if symbol and "?" not in symbol:
            value = self.joined((self.edited(plain(each), symbol, word) for each in values), gap)
        return self.split(value, is_quoted) if values else ""

    def default(self, name: str, value: str, is_missing: bool, symbol: str, word: str, is_quoted: bool) -> str:
        """`${name:-word}`, `${name:=word}` and `${name:+word}`."""
        if symbol == "+" and value in self.marks.unknowns:
            return either(self.expand(word, is_quoted, splits_text=True), "", value, BREAK)
        takes_word = not is_missing if symbol == "+" else is_missing
        if not takes_word:
            return self.split(value, is_quoted)
        word = self.expand(word, is_quoted, splits_text=True)
        if symbol == "=":
            self.assign(name, word.replace(BREAK, " ").replace(QUOTED, ""))
        return word

    def edited(self, value: str, symbol: str, word: str) -> str:
        """`${name/old/new}`, `${name#prefix}` and `${name%suffix}`, also with the symbol doubled."""
        if "/" in symbol:
            old, *new = re.split(r"(?<!\\)/", word, maxsplit=1)
            old = self.pattern(old)
            if first_unknown(old) or re.search(r"^[#%]|[*?\[]", old):
                return self.unknown(f"${{...{symbol}{word}}}")
            return self.replaced(value, old, self.text("".join(new)), symbol == "//") if old else value
        pattern = self.pattern(word)
        if mark := first_unknown(pattern, value):
            return self.marks.changed(mark, is_unset=False)
        self.spend(len(value) * (len(value) + 100) * (len(pattern) + 10) / 100_000)
        cuts = range(len(value) + 1)
        for cut in cuts if symbol in ("#", "%%") else reversed(cuts):
            if fnmatchcase(value[:cut] if "#" in symbol else value[cut:], pattern):
                return value[cut:] if "#" in symbol else value[:cut]
        return value

    def replaced(self, text: str, old: str, new: str, everywhere: bool) -> str:
        self.spend(0, len(text) + text.count(old) * len(new))
        return text.replace(old, new, -1 if everywhere else 1)

    def separators(self) -> str:
        return self.variables.get("IFS", {}).get("0", " \t\n")

    def split(self, value: str, is_quoted: bool) -> str:
        if is_quoted:
            return QUOTED + value.replace(BREAK, BREAK + QUOTED)
        return value.translate(dict.fromkeys(map(ord, self.separators()), BREAK))

    def substitution(self, text: str, start: int, is_quoted: bool) -> tuple[str, int]:
        """Of the `$(`, `$[` or `${` at `start`: its value, and where it ends."""
        opening = text[start + 1]
        closing = {"(": ")", "[": "]", "{": "}"}[opening]
        depth = 0
        for match in BRACKET_OR_QUOTES.finditer(text, start):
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
        at = 0
        size = 0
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
            elif not is_quoted and (quote := SINGLE_QUOTES.match(text, start)):
                is_literal = True
                at = quote.end()
                piece = QUOTED + (quote["literal"] or unescape(quote["escaped"] or ""))
            elif not is_whole and (braces := BRACES.match(text, start)):
                words = (text[:start] + each + text[braces.end() :] for each in self.alternatives(braces))
                return self.joined(map(self.expand, words))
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

    def numbers(self, first: int, last: int, step: int) -> range:
        numbers = range(first, last + (1 if step > 0 else -1), step)
        self.spend(len(numbers))
        return numbers

    def alternatives(self, braces: re.Match[str]) -> list[str]:
        """Of `{a,b}` or `{00..10..2}`."""
        first, last, step, listed = braces.groups()
        if listed:
            return listed.split(",")
        numbers = self.numbers(int(first), int(last), int(step or 1) * (1 if int(first) <= int(last) else -1))
        width = max(len(first), len(last)) if re.search(r"\b0\d", braces[0]) else 0
        return [f"{number:0{width}}" for number in numbers]

    def words(self, texts: Iterable[str]) -> list[str]:
        return [word.replace(QUOTED, "") for word in self.joined(map(self.expand, texts)).split(BREAK) if word]

    def text(self, text: str, kind: str = "text") -> str:
        return self.expand(text, kind == "document", kind=kind).replace(QUOTED, "").replace(BREAK, " ")

    def pattern(self, text: str) -> str:
        return plain(self.text(text, "pattern"))
