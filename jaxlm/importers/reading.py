"""Reads a recipe as people save it, into keys that know their lines. YAML's parser reads JSON too."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxlm.base.errors import DataError

MOST_BYTES = 2**20
MOST_DEPTH = 32
MOST_VALUES = 100_000  # an alias counts at its full size, and a long text as one for each 100 characters
WORDS = {"true": True, "false": False, "null": None, "none": None}
PLAIN_WORDS = WORDS | {"yes": True, "no": False, "on": True, "off": False, "~": None, "": None}
NUMBER = re.compile(r"[-+]?(\d{1,30}(_\d{3}){0,9}(\.\d{0,30})?|\.\d{1,30})([eE][-+]?\d{1,2})?", re.ASCII)
STRING_OR_COMMENT = re.compile(
    r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'|#.*|(?<![:\w/])(//.*|/\*(?:[^*]|\*(?!/))*(?:\*/)?)|(\t)"""
)
SURROGATES = re.compile(r"(?i)\\\\|(\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})")  # how JSON escapes an emoji
RUN_ON = re.compile(r"\S:\S|\n")  # in a key
TAGS = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|timestamp|value|seq|map|merge|python/tuple)")
LABELS = ("id2label", "label2id")  # whose values stay text
TITLE = re.compile(r"\A((?:\s*+#.*\n)*+\s*+)(?:[^\s{#\[-][^\n{]*+(?=(?: *\n)++\{)|\w[^\n:{=]*+(?=\n)|```\w*)")


class Entry(NamedTuple):
    key: str  # as the file spells it, with dots between its levels
    value: Any
    place: str
    doubt: str = ""  # why a script does not settle the value, and the flag that would

    def __str__(self) -> str:
        return f"{self.key} ({str(self.value)[:100]}) at {self.place}"


def plain_key(key: str) -> str:
    return ".".join(part.lstrip("-").replace("-", "_") for part in key.split("."))


def text_of(file: Path) -> str:
    try:
        with file.open("rb") as raw:
            data = raw.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise DataError(f"{file} is larger than the limit of 1 MiB for a recipe. Give the config file alone.")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))).replace("\xa0", " ")
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise DataError(f"{file}, line {line} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def scalar(text: str, is_plain: bool = True) -> Any:
    """Quotes change little: people write "true" and "1e-5"."""
    words = PLAIN_WORDS if is_plain else WORDS
    if text.lower() in words and text != "none":
        return words[text.lower()]
    if not NUMBER.fullmatch(text):
        return text
    if text.lstrip("+-").replace("_", "").isdigit():
        return int(text)
    number = float(text)
    return int(number) if number.is_integer() and "e" in text.lower() and number < 2**63 else number


class Section(dict[str, Any]):
    pairs: list[tuple[str, Any, int]]  # each key, its value and its line, with repeats


class Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml's parser under PyYAML's composer, in which the limits hold before anything is built."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self.depth = 0
        self.sizes = Counter[Any]()
        self.heights = Counter[Any]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again
        require(self.depth <= MOST_DEPTH, event, f"is nested past the limit of {MOST_DEPTH} levels")
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        self.sizes[parent] += 1 + self.sizes[node] + len(node.value) // 100
        self.heights[parent] = max(self.heights[parent], self.heights[node] + 1)
        is_bounded = node.end_mark and self.sizes[parent] <= MOST_VALUES and self.heights[node] <= MOST_DEPTH
        require(is_bounded, event, f"expands past the limit of {MOST_VALUES:,} values or {MOST_DEPTH} levels")
        require(TAGS.fullmatch(node.tag), event, f"has the tag {node.tag}, and jaxlm builds no objects. Remove it")
        return node

    def flatten_mapping(self, node: Any) -> None:
        """Drops the merged keys that others override, so that only true repeats stay."""
        for key, _ in node.value:
            is_key = key.id == "scalar" and len(key.value) < 200 and (key.style or not RUN_ON.search(key.value))
            require(is_key, key, "has something else where a key should be. Look for a missing comma or space")
        own = dict.fromkeys(pair for pair in node.value if pair[0].value != "<<")
        super().flatten_mapping(node)
        last = {plain_key(key.value): (key, value) for key, value in node.value}
        node.value = [*(pair for pair in last.values() if pair not in own), *own]

    def construct_object(self, node: Any, deep: bool = False, is_text: bool = False) -> Any:
        if node.id == "scalar":
            return node.value if is_text else scalar(node.value, not node.style)
        if node.id == "sequence":
            return self.construct_sequence(node)
        self.flatten_mapping(node)
        pairs = [
            (key.value, self.construct_object(value, is_text=is_text or key.value in LABELS), key.start_mark.line + 1)
            for key, value in node.value
        ]
        section = Section((key, value) for key, value, _ in pairs)
        section.pairs = pairs
        return section


def require(condition: Any, at: Any, problem: str) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem_mark=at.start_mark, note=problem)


def parse_recipe(file: Path, text: str) -> Section:
    text = re.sub(r"(?m)^```$", "", TITLE.sub(r"\1", text))
    if re.match(r"(\s*(#|//).*\n)*\s*(\{|/\*)", text):  # what JSON has and YAML lacks, with the lines kept
        text = STRING_OR_COMMENT.sub(lambda m: " " + "\n" * m[0].count("\n") if m[1] or m[2] else m[0], text)
        text = SURROGATES.sub(lambda m: json.loads(f'"{m[0]}"') if m[1] else m[0], text)
    try:
        documents = [each for each in yaml.load_all(text, Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        opened = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        problem = error.note or f"is not JSON or YAML: {error.problem}{opened}. Mend it there"
        raise DataError(f"{file}, line {line} {problem}.") from None
    except (yaml.YAMLError, UnicodeError) as error:
        line = text[: getattr(error, "position", 0)].count("\n") + 1
        raise DataError(f"{file}, line {line} has a character that is not text. Remove it.") from None
    if len(documents) != 1 or not isinstance(documents[0], Section) or not documents[0]:
        raise DataError(f"{file} does not hold one set of keys with values. Give a config in JSON or YAML.")
    return documents[0]


def entries(file: Path, section: Section, prefix: str = "") -> Iterator[Entry]:
    """The leaves. A list is one, unless it holds sections."""
    for key, value, line in section.pairs:
        if isinstance(value, Section) and value != section[key]:
            raise DataError(f"{file}, line {line} has the section {key}, which comes again below. Keep one.")
        if isinstance(value, Section) and value:
            yield from entries(file, value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(each, Section) for each in value):
            for i, each in enumerate(value):
                yield from entries(file, each, f"{prefix}{key}.{i}.")
        else:
            yield Entry(prefix + key, None if value == {} else value, f"{file}, line {line}")
