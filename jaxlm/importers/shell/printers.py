"""What the commands that only print would print. Each raises one of arithmetic.CANNOT where that is not known."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from jaxlm.importers.shell.arithmetic import BASH, bc, calculate, integer
from jaxlm.importers.shell.marks import first_unknown, plain
from jaxlm.importers.shell.state import State
from jaxlm.importers.shell.words import unescape

PLAIN_REPLACEMENT = re.compile(r"s([/|#])(?P<old>[\w<>%@ -]+)\1(?P<new>(?:(?!\1)[^&\\])*)\1(?P<all>g?)")
CONVERSIONS: dict[str, Callable[[str], object]] = {"s": str, "d": integer, "f": float, "e": float, "g": float}


def echo(shell: State, words: list[str]) -> str:
    options = words[0] if words and re.fullmatch("-[ne]+", words[0]) else ""
    text = " ".join(words[1:] if options else words) + ("" if "n" in options else "\n")
    return unescape(text) if "e" in options else text


def cat(shell: State, names: list[str]) -> str:
    return shell.joined((shell.read(name) or shell.unknown(f"cat {name}") for name in names), "") or shell.stdin


def sed(shell: State, words: list[str]) -> str:
    """Only to replace plain text, as scripts do in a template."""
    operands = [word for word in words if not word.startswith("-")]
    scripts = operands[: words.count("-e") or 1]
    names = operands[len(scripts) :]
    text = cat(shell, names)
    for script in scripts:
        match = PLAIN_REPLACEMENT.fullmatch(plain(script))
        if not match or "-n" in words:
            text = shell.unknown(f"sed {script}")
            break
        lines = (shell.replaced(line, match["old"], match["new"], bool(match["all"])) for line in text.split("\n"))
        text = shell.joined(lines, "\n")
    if any(word.startswith("-i") for word in words):
        shell.write(names[0], text)
    return text


def printf(shell: State, words: list[str]) -> str:
    form, *values = words
    letters = re.findall(r"%-?\d{0,2}(?:\.\d\d?)?(.)", form.replace("%%", ""))
    if not letters:
        return unescape(form) % ()
    converted = [CONVERSIONS[letters[i % len(letters)]](value) for i, value in enumerate(values or [""])]
    rows = (tuple(converted[i : i + len(letters)]) for i in range(0, len(converted), len(letters)))
    return shell.joined((unescape(form) % row for row in rows), "")


def seq(shell: State, words: list[str]) -> str:
    form = words[words.index("-f") + 1] if "-f" in words else "%d"
    bounds = [word for word in words if word not in ("-w", "-f", form)]
    if "-w" in words:
        form = f"%0{max(map(len, bounds))}d"
    first = int(bounds[0]) if len(bounds) > 1 else 1
    step = int(bounds[1]) if len(bounds) > 2 else 1
    numbers = shell.numbers(first, int(bounds[-1]), step)
    return printf(shell, [f"{form}\n", *map(str, numbers)]) if numbers else ""


def dirname(shell: State, words: list[str]) -> str:
    path = words[-1]
    if "://" in path:  # of which pathlib would drop a slash
        return path.rstrip("/").rpartition("/")[0]
    return path if first_unknown(path[-1]) and "/" not in path else str(PurePosixPath(path).parent)


def expr(shell: State, words: list[str]) -> str:
    if not all(re.fullmatch(r"-?\d+|[-+*/%()<>]|[<>!]=", word) for word in words):
        raise ValueError
    return f"{calculate(' '.join(words), int, BASH):d}"


PRINTERS: dict[str, Callable[[State, list[str]], str]] = {
    **dict(echo=echo, cat=cat, sed=sed, printf=printf, seq=seq, dirname=dirname, expr=expr),
    "pwd": lambda shell, _: shell.get("PWD"),
    "basename": lambda _, words: PurePosixPath(words[0]).name.removesuffix("".join(words[1:])),
    "realpath": lambda shell, words: shell.absolute(words[-1]),
    "readlink": lambda shell, words: shell.absolute(words[-1]),
    "bc": lambda shell, words: bc(shell.stdin, 20 if "-l" in words else 0),
}
