"""Megatron's arguments in a launch script. The script is never run: only its own plain assignments are filled in."""

import re
import shlex
from pathlib import Path

from jaxlm.config.errors import DataError
from jaxlm.importers.interpolation import LONGEST
from jaxlm.importers.reading import Entry, scalar

SIGN = re.compile(
    r"""(?m)^(?![ \t]*#)[^\n:]{0,500}?(?<![\w-])--(num-layers|hidden-size|seq-length|micro-batch-size)[ =]"""
)
ASSIGNMENT = re.compile(r"""(?:export )?(\w+)=(["']?)([^\s"'()`;]*)\2""")
VARIABLE = re.compile(r"\$(?:\{(\w+)(?::-([^${}]*))?\}|(\w+))")
FLAG = re.compile(r"(?<![\w-])(--[a-zA-Z][\w-]*)")


def is_script(text: str) -> bool:
    return bool(SIGN.search(text))


def script_entries(file: Path, text: str) -> list[Entry]:
    variables, found = dict[str, str | None](), list[Entry]()

    def filled(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        return (variables[name] if name in variables else match[2]) or f"${{{name}}}"

    for number, raw in enumerate(text.split("\n"), 1):
        line = VARIABLE.sub(filled, re.sub(r"(^|\s)#.*", "", raw).strip()[:LONGEST])
        if match := ASSIGNMENT.fullmatch(line):  # one that is set twice depends on a branch, and so is unknown
            variables[match[1]] = match[3][:LONGEST] if variables.get(match[1], match[3]) == match[3] else None
        _, *parts = FLAG.split(line)
        for flag, rest in zip(parts[::2], parts[1::2], strict=True):
            rest = re.sub(r"\s(\S+\.py\b|[|>&]|2>).*", "", rest.removeprefix("=")).rstrip(" \\)")
            try:
                words = shlex.split(rest[:-1] if rest.count('"') % 2 else rest)
            except ValueError:
                raise DataError(
                    f"{file}, line {number} has a quote that is not closed. Keep a value on one line."
                ) from None
            values = [
                scalar(word)
                for word in words[:1] + [word for word in words[1:] if not re.fullmatch(r"\$\{\w+(\[@\])?\}", word)]
            ]
            found.append(
                Entry(flag, values if len(values) > 1 else values[0] if values else True, f"{file}, line {number}")
            )
    return found
