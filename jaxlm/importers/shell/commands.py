"""What simple commands do to variables and what they print. Any other command is unknown, or launches something."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.importers.shell import arithmetic, conditions
from jaxlm.importers.shell.marks import Jump, Truth, first_unknown, plain
from jaxlm.importers.shell.words import SHIFTS, Array, array

if TYPE_CHECKING:
    from jaxlm.importers.shell.interpreter import Shell

SIGN = r"(?<![\w-])--(num[-_]layers|hidden[-_]size|seq[-_]length|micro[-_]batch[-_]size)(?![\w-])"
TRAINS = re.compile(rf"{SIGN}|\bpretrain_\w+\.py\b")
SUCCEED = ("true", ":", "mkdir", "popd", "ulimit", "module", "conda", "wait", "trap", "rm", "chmod", "touch")


class Launch(NamedTuple):
    words: list[str]
    place: str
    cause: str  # of the undecided branch that it stands in
    variables: dict[str, Array]


def operands(words: list[str]) -> list[str]:
    return [word for word in words if not word.startswith("-")]


def cat(shell: "Shell", names: list[str]) -> str:
    return shell.joined((shell.read(name) or shell.unknown(f"cat {name}") for name in names), "") or shell.stdin


def sed(shell: "Shell", words: list[str]) -> str:
    """Only to replace plain text, as scripts do in a template."""
    scripts = [words[i + 1] for i, word in enumerate(words) if word == "-e"] or operands(words)[:1]
    names = [word for word in operands(words) if word not in scripts]
    text = cat(shell, names)
    for script in scripts:
        match = re.fullmatch(r"s([/|#])([\w<>%@ -]+)\1((?:(?!\1)[^&\\])*)\1(g?)", plain(script))
        if not match or "-n" in words:
            text = shell.unknown(f"sed {script}")
            break
        text = shell.joined(
            (shell.replaced(x, match[2], match[3], -1 if match[4] else 1) for x in text.split("\n")), "\n"
        )
    if "-i" in words:
        shell.assign(shell.written(names[0]), {"0": text})
    return text


def printf(shell: "Shell", words: list[str]) -> str:
    form, *values = words
    kinds = re.findall(r"%-?\d{0,2}(?:\.\d\d?)?(.)", form.replace("%%", ""))
    types = [{"s": str, "d": int, "f": float, "e": float, "g": float}[kind] for kind in kinds]
    rows = (values[i : i + len(types)] for i in range(0, len(values) or 1, len(types) or len(values) + 1))
    form = form.replace("\\n", "\n")
    return shell.joined((form % tuple(kind(x) for kind, x in zip(types, row, strict=True)) for row in rows), "")


def seq(shell: "Shell", words: list[str]) -> str:
    form = words[words.index("-f") + 1] if "-f" in words else "%d"
    bounds = [word for word in words if word not in ("-w", "-f", form)]
    first, *step, last = map(int, ["1", *bounds] if len(bounds) == 1 else bounds)
    form = f"%0{max(map(len, bounds))}d" if "-w" in words else form
    numbers = range(first, last + (-1 if step and step[0] < 0 else 1), *step)
    shell.spend(len(numbers))
    return printf(shell, [f"{form}\n", *map(str, numbers)]) if numbers else ""


def scale(words: list[str]) -> int:
    return 20 if "-l" in words else 0


# What each prints. One of arithmetic.CANNOT means that it is not known.
PRINTERS: dict[str, Callable[["Shell", list[str]], str]] = {
    "echo": lambda _, words: re.sub(r"^-[ne]+ ", "", " ".join(words)) + ("" if words[:1] == ["-n"] else "\n"),
    "cat": cat,
    "sed": sed,
    "printf": printf,
    "seq": seq,
    "pwd": lambda shell, _: shell.get("PWD"),
    "dirname": lambda _, words: (
        words[-1] if first_unknown(words[-1][-1]) and "/" not in words[-1] else str(PurePosixPath(words[-1]).parent)
    ),
    "basename": lambda _, words: PurePosixPath(words[0]).name.removesuffix("".join(words[1:])),
    "realpath": lambda shell, words: shell.absolute(words[-1]),
    "readlink": lambda shell, words: shell.absolute(words[-1]),
    "expr": lambda _, words: str(int(arithmetic.calculate(" ".join(words), int, arithmetic.BASH))),
    "bc": lambda shell, words: arithmetic.bc(shell.stdin, scale(words)),
    "awk": lambda _, words: arithmetic.one_liner(*words),
}


def read(shell: "Shell", name: str, words: list[str]) -> Truth:
    """Also mapfile and getopts, which set variables too."""
    names = [word for i, word in enumerate(words) if word.isidentifier() and words[i - 1 : i] != ["-p"]] or ["REPLY"]
    is_whole = name != "read" or ("-d" in words and "" in words)
    if name == "getopts" or shell.stdin in shell.marks.unknowns or ("-d" in words and not is_whole):
        unknown = shell.unknown(" ".join([name, *words]))
        for each in names:
            shell.assign(each, unknown)
        return False if name == "getopts" and not shell.variables["@"] else unknown
    line, end, shell.stdin = (shell.stdin, "", "") if is_whole else shell.stdin.partition("\n")
    shell.spend(0, len(shell.stdin))
    separators = shell.separators()
    is_array = any(re.fullmatch(r"-r?ar?", word) for word in words)
    gap = f"[{re.escape(separators)}]" + "+" * separators.isspace() if separators else "(?!)"
    fields = re.split(gap, line.strip() if " " in separators else line, maxsplit=0 if is_array else len(names) - 1)
    if name != "read" or is_array:
        shell.arrays.add(names[-1])
        shell.assign(names[-1], array(fields if is_array else line.splitlines()))
    else:
        for each, field in zip(names, [*fields, *[""] * len(names)] if names[1:] else [line.strip()], strict=False):
            shell.assign(each, field)
    return bool(end) or name != "read"


def shift(shell: "Shell", words: list[str]) -> None:
    count = int(words[0]) if words and re.fullmatch(r"[0-9]{1,5}", words[0]) else 1
    shell.assign("@", array(list(shell.variables["@"].values())[count:]))
    if (shifts := shell.variables[SHIFTS]["0"]).isdigit():
        shell.assign(SHIFTS, str(int(shifts) + count))


def source(shell: "Shell", name: str, arguments: list[str] | None) -> Truth | None:
    """None if the file is not at hand."""
    written = shell.variables.get(shell.written(name))
    found = (None, written["0"]) if written else shell.find(name)
    if not found:
        return None
    outer = {"BASH_SOURCE": shell.variables["BASH_SOURCE"]}
    shell.variables["BASH_SOURCE"] = {"0": str(found[0] or name)}
    status = shell.call(partial(shell.run, found[1], found[0]), arguments)
    shell.restore(outer)
    return status


def start_child(shell: "Shell", wrappers: list[str], action: Callable[[], Truth | None]) -> Truth:
    """Another shell. It sees the exported variables, and those that a wrapper such as env sets."""

    def child() -> Truth:
        kept = {*shell.exported, "0", "BASH_SOURCE"}
        names = [name for name in shell.variables if name in kept or "allexport" in kept or not name.isidentifier()]
        shell.variables = {name: shell.variables[name] for name in names}
        for name, _, value in (word.partition("=") for word in wrappers if re.match(r"\w+=", word)):
            shell.assign(name, value)
        return action() or False

    return shell.subshell(child)


def external(shell: "Shell", words: list[str]) -> None:
    """Wrappers such as srun, ssh and docker need no list: they end in a quoted command, a script or the program."""
    for i, word in enumerate(map(plain, words)):
        if word.endswith(".py"):
            break
        is_script = re.fullmatch(r"\S+\.(sh|bash|slurm|sbatch)", word) and word != shell.get("0")
        is_started = i == 0 or any(re.search(r"(sh|sbatch|srun|mpirun|docker|singularity|env)$", x) for x in words[:i])
        if is_script and is_started and shell.read(word):
            start_child(shell, words[:i], partial(source, shell, word, words[i + 1 :]))
            return
        is_option = i > 1 and re.fullmatch(r"-\w*c", words[i - 1]) and any(x.endswith("sh") for x in words[: i - 1])
        if is_option or (" " in word.strip() and TRAINS.search(word)):
            text = re.sub(r"^--\S+=", "", words[i])
            start_child(shell, words[:i], partial(shell.call, partial(shell.run, text), words[i + 2 :]))
            return
    if TRAINS.search(" ".join(words)):
        shell.launches.append(Launch(words, shell.place, shell.cause, dict(shell.variables)))
    elif "\n" in shell.stdin and any(re.search(r"\b(sbatch|bash|ssh|qsub|bsub)$", word) for word in words):
        text = shell.stdin
        shell.stdin = ""
        start_child(shell, words, partial(shell.run, text))


def dispatch(shell: "Shell", words: list[str]) -> Truth:
    name = plain(words[0])
    rest = words[1:]
    if name in shell.functions:
        return shell.call(partial(shell.within, *shell.functions[name]), rest)
    if name in ("exec", "time", "nohup") and rest:
        return dispatch(shell, rest)
    if name in ("break", "continue") and rest not in ([], ["1"]):
        raise DataError(f"{shell.place} leaves several loops at once, which jaxlm does not follow. Use a function.")
    if name in ("exit", "return", "break", "continue"):
        raise Jump(name, shell.place, rest[:1] in ([], ["0"]))
    if name == "eval":
        return shell.run(" ".join(rest))
    if name in ("test", "["):
        return conditions.test(shell, rest[:-1] if name == "[" else rest, False)
    if name == "let":
        return conditions.is_nonzero(shell.arithmetic(",".join(rest)))
    if name in ("read", "mapfile", "readarray", "getopts"):
        return read(shell, name, rest)
    if name in ("source", ".") and rest:
        status = source(shell, rest[0], rest[1:] or None)
        if status is None:
            shell.warnings.append(
                f"{shell.marks.shown(rest[0])} at {shell.place} is not in the script's folder, so it is not read."
            )
        return status is None or status
    if name in ("cd", "pushd") and rest:
        shell.assign("PWD", shell.absolute(rest[-1]))
    elif name == "shift":
        shift(shell, rest)
    elif name == "set":
        if rest[:1] == ["--"]:
            shell.variables |= {"@": array(rest[1:]), SHIFTS: {"0": ""}}
        if rest[:1] == ["-a"] or "allexport" in rest:
            shell.exported.add("allexport")
    elif words[:2] == ["printf", "-v"] and words[2:]:
        shell.assign(words[2], shell.printed(partial(dispatch, shell, ["printf", *words[3:]]))[0])
    elif name == "tee":
        for file in operands(rest):
            shell.assign(shell.written(file), {"0": shell.stdin})
    elif name.startswith("--"):
        shell.loose_words += words
    elif name in PRINTERS or (name.startswith("python") and rest[:1] == ["-c"]):
        try:
            shell.print(PRINTERS[name](shell, rest) if name in PRINTERS else arithmetic.one_liner(rest[1]))
        except arithmetic.CANNOT:
            mark = first_unknown(*rest, shell.stdin if name == "bc" else "") or shell.unknown(" ".join(words))
            shell.print(shell.marks.changed(mark, is_unset=False))
    elif name not in (*SUCCEED, "false"):
        status = shell.unknown(" ".join(words))
        external(shell, words)
        shell.print(status)
        return status
    return name != "false"
