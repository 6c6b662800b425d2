"""What simple commands do to variables and what they print. Any other command is unknown, or launches something."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from jaxlm.importers.shell import arithmetic, conditions
from jaxlm.importers.shell.marks import Jump, Truth, first_unknown, plain
from jaxlm.importers.shell.words import array

if TYPE_CHECKING:
    from jaxlm.importers.shell.interpreter import Shell

SIGN = r"(?<![\w-])--(num[-_]layers|hidden[-_]size|seq[-_]length|micro[-_]batch[-_]size)(?![\w-])"
TRAINS = re.compile(rf"{SIGN}|\bpretrain_\w+\.py\b")
SUCCEED = ("true", ":", "mkdir", "popd", "ulimit", "module", "conda", "wait", "trap", "rm", "chmod", "touch")


class Launch(NamedTuple):
    words: list[str]
    place: str
    cause: str  # of the undecided branch that it stands in
    variables: dict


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


def fill(shell: "Shell", name: str, words: list[str]) -> Truth:
    """The builtins that set variables from their input. Only a whole text is followed."""
    unknown = shell.unknown(" ".join([name, *words]))
    is_whole = name == "read" and "-d" in words and "" in words
    for variable in filter(str.isidentifier, words[1:2] if name == "printf" else words):
        shell.assign(variable, shell.stdin.strip() if is_whole else unknown)
    return False if name == "getopts" and not shell.variables["@"] else unknown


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


def start_child(shell: "Shell", action: Callable[[], Truth | None]) -> Truth:
    """Another shell, which sees only the exported variables."""

    def child() -> Truth:
        kept = {*shell.exported, "0", "BASH_SOURCE"}
        names = [name for name in shell.variables if name in kept or "allexport" in kept or not name.isidentifier()]
        shell.variables = {name: shell.variables[name] for name in names}
        return action() or False

    return shell.subshell(child)


def external(shell: "Shell", words: list[str]) -> None:
    """Wrappers such as srun, ssh and docker need no list: they end in a quoted command, a script or the program."""
    for i, word in enumerate(map(plain, words)):
        if word.endswith(".py"):
            break
        is_script = re.fullmatch(r"\S+\.(sh|bash|slurm|sbatch)", word) and word != shell.get("0")
        is_started = i == 0 or re.search(r"(sh|sbatch|srun|mpirun|docker|singularity|apptainer)$", words[0])
        if is_script and is_started and shell.read(word):
            start_child(shell, partial(source, shell, word, words[i + 1 :]))
            return
        is_option = i > 1 and re.fullmatch(r"-\w*c", words[i - 1]) and any(x.endswith("sh") for x in words[: i - 1])
        if is_option or (" " in word.strip() and TRAINS.search(word)):
            text = re.sub(r"^--\S+=", "", words[i])
            start_child(shell, partial(shell.call, partial(shell.run, text), words[i + 2 :]))
            return
    if TRAINS.search(" ".join(words)):
        shell.launches.append(Launch(words, shell.place, shell.cause, dict(shell.variables)))
    elif shell.stdin and any(re.search(r"\b(sbatch|bash|ssh|qsub|bsub)$", word) for word in words):
        text = shell.stdin
        shell.stdin = ""
        start_child(shell, partial(shell.run, text))


def dispatch(shell: "Shell", words: list[str]) -> Truth:
    name = plain(words[0])
    rest = words[1:]
    if name in shell.functions:
        return shell.call(partial(shell.within, *shell.functions[name]), rest)
    if name in ("exit", "return", "break", "continue"):
        raise Jump(name, shell.place, rest[:1] in ([], ["0"]))
    if name == "eval":
        return shell.run(" ".join(rest))
    if name == "test":
        return conditions.test(shell, rest, False)
    if name == "let":
        return conditions.is_nonzero(shell.arithmetic(",".join(rest)))
    if name in ("read", "mapfile", "readarray", "getopts") or words[:2] == ["printf", "-v"]:
        return fill(shell, name, rest)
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
        shell.assign(
            "@", array(list(shell.variables["@"].values())[int(rest[0]) if rest and rest[0].isdecimal() else 1 :])
        )
    elif name == "set":
        if rest[:1] == ["--"]:
            shell.assign("@", array(rest[1:]))
        if rest[:1] == ["-a"] or "allexport" in rest:
            shell.exported.add("allexport")
    elif name == "tee":
        for file in operands(rest):
            shell.assign(shell.written(file), {"0": shell.stdin})
    elif name.startswith("--"):
        shell.loose_words += words
    elif name in PRINTERS or (name.startswith("python") and rest[:1] == ["-c"]):
        try:
            shell.print(PRINTERS[name](shell, rest) if name in PRINTERS else arithmetic.one_liner(rest[1]))
        except arithmetic.CANNOT:
            mark = first_unknown(*rest, shell.stdin) or shell.unknown(" ".join(words))
            shell.print(shell.marks.changed(mark, is_unset=False))
    elif name not in (*SUCCEED, "false"):
        status = shell.unknown(" ".join(words))
        external(shell, words)
        shell.print(status)
        return status
    return name != "false"
