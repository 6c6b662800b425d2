"""A shell's values are text. One private-use character in it, a mark, stands for an unknown or a flag's line."""

import re
from typing import Any, NamedTuple

PLACE = re.compile("[\U000f0000-\U000fffff]")
UNKNOWN = re.compile("[\U00100000-\U0010ffff]")
BREAK = "\0"  # between words
RESERVED = re.compile("[\0\1\U000f0000-\U0010ffff]")
FLAG = "--(?=[a-zA-Z])"
BEFORE_FLAG = re.compile(rf"(?<![^\s\0])(?={FLAG})")

Truth = bool | str  # the mark of what it depends on, if it cannot be decided


class Unknown(NamedTuple):
    shown: str
    why: str
    name: str = ""  # what --env supplies it by
    is_unset: bool = False
    if_unset: bool | None = None  # of a condition: its result if nothing sets its variables


class Limit(Exception):
    """The script passes a limit, which the message names."""


class Jump(Exception):
    """exit, return, break or continue: the word, its place, and whether it reports success."""


def plain(text: str) -> str:
    return PLACE.sub("", text)


def first_unknown(*texts: str) -> str:
    match = UNKNOWN.search("".join(texts))
    return match[0] if match else ""


class Marks:
    def __init__(self) -> None:
        self.by_meaning = dict[str | Unknown, str]()
        self.places = dict[str, str]()
        self.unknowns = dict[str, Unknown]()

    def mark(self, meaning: str | Unknown) -> str:
        if meaning not in self.by_meaning:
            table: dict[str, Any] = self.places if isinstance(meaning, str) else self.unknowns
            if len(table) == 60_000:
                raise Limit("60,000 lines with flags, or unknown values")
            first = 0xF0000 if table is self.places else 0x100000
            self.by_meaning[meaning] = chr(first + len(table))
            table[self.by_meaning[meaning]] = meaning
        return self.by_meaning[meaning]

    def changed(self, mark: str, **changes: Any) -> str:
        return self.mark(self.unknowns[mark]._replace(**changes))

    def is_unset(self, text: str) -> bool:
        return text in self.unknowns and self.unknowns[text].is_unset

    def negated(self, truth: Truth) -> Truth:
        if isinstance(truth, bool):
            return not truth
        if_unset = self.unknowns[truth].if_unset
        return self.changed(truth, if_unset=None if if_unset is None else not if_unset)

    def shown(self, text: str) -> str:
        return UNKNOWN.sub(lambda match: self.unknowns[match[0]].shown, plain(text))


def split_flags(text: str) -> tuple[str, dict[str, str]]:
    """What stands before the first flag, and each flag with its values, by their plain text."""
    head, *flags = (part.strip(" \t\n\0") for part in BEFORE_FLAG.split(text))
    return head, {" ".join(plain(flag).split()): flag for flag in flags}


def either(one: str, other: str, mark: str, gap: str = " ") -> str:
    """What is sure of text that is one or the other. A flag that only one has gets the mark after its name."""
    if plain(one) == plain(other):
        return one
    our_head, our_flags = split_flags(one)
    their_head, their_flags = split_flags(other)
    if not our_flags and not their_flags:
        return mark
    heads_agree = our_head == their_head or not one or not other
    parts = [(our_head or their_head) if heads_agree else mark]
    for text, flag in (our_flags | their_flags).items():
        is_sure = text in our_flags and text in their_flags
        parts.append(flag if is_sure else re.sub(r"^[^\s\0=]+", rf"\g<0>{mark}", flag))
    return gap.join(parts) + gap
