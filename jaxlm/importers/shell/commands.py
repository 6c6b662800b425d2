"""What a simple command does: it is a builtin, prints, starts another shell, launches the training, or is unknown."""

import re
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from jaxlm.importers.shell import arithmetic, conditions
from jaxlm.importers.shell.marks import Jump, Truth, first_unknown, plain
from jaxlm.importers.shell.printers import PRINTERS
from jaxlm.importers.shell.state import Action
from jaxlm.importers.shell.words import SHIFTS, Array, array

if TYPE_CHECKING:
    from jaxlm.importers.shell.interpreter import Shell

SIGN = r"(?<![\w-])--(num[-_]layers|hidden[-_]size|seq[-_]length|micro[-_]batch[-_]size)(?![\w-])"
TRAINS = re.compile(rf"{SIGN}|\bpretrain_\w+\.py\b")
STARTS_SCRIPTS = re.compile(r"(sh|sbatch|srun|mpirun|docker|singularity|env)$")
RUNS_ITS_INPUT = re.compile(r"\b(sbatch|bash|ssh|qsub|bsub)$")
SUCCEED = ("true", ":", "mkdir", "popd", "ulimit", "module", "conda", "wait", "trap", "rm", "chmod", "touch")


class Launch(NamedTuple):
    words: list[str]
    place: str
    cause: str  # of the undecided branch that it stands in
    variables: dict[str, Array]


def dispatch(shell: "Shell", words: list[str]) -> Truth:
    name = plain(words[0])
    rest = words[1:]
    if name in shell.functions:
        return shell.call(partial(shell.within, *shell.functions[name]), rest, has_locals=True)
    match [name, *rest]:
        case ["exec" | "time" | "nohup", _, *_]:
            return dispatch(shell, rest)
        case ["break" | "continue", count] if count != "1":
            raise shell.refusal("a jump out of several loops", "Use a function")
        case ["exit" | "return" | "break" | "continue", *_]:
            raise Jump(name, shell.place, first_unknown(*rest) or rest in ([], ["0"]))
        case ["eval", *_]:
            if len(rest) == 1 and rest[0] in shell.marks.unknowns:
                shell.warnings.append(f"What eval at {shell.place} sets is not known, and is left out.")
            return shell.run(" ".join(rest))
        case ["test" | "[", *_]:
            return conditions.test(shell, rest[:-1] if name == "[" else rest, is_double=False)
        case ["let", _, *_]:
            return [shell.is_nonzero(each) for each in rest][-1]
        case ["read" | "mapfile" | "readarray" | "getopts", *_]:
            return read(shell, words)
        case ["source" | ".", file, *arguments]:
            return source(shell, file, arguments or None)
        case ["cd" | "pushd", *_, folder]:
            shell.assign("PWD", shell.absolute(folder))
        case ["shift", *_]:
            shift(shell, rest[0] if rest else "1")
        case ["set", "-a", *_] | ["set", "-o", "allexport"]:
            shell.exported.add("allexport")
        case ["set", first, *others] if first == "--" or not first.startswith(("-", "+")):
            shell.set_arguments(others if first == "--" else rest)
        case ["printf", "-v", variable, *others]:
            shell.assign(variable, output_of(shell, "printf", others))
        case ["xargs"] if not re.search(r"""['"\\]""", shell.stdin):
            shell.print(" ".join(shell.stdin.split()) + "\n")
        case ["tee", *_]:
            for file in (word for word in rest if not word.startswith("-")):
                shell.write(file, shell.stdin, appends="-a" in rest)
            shell.print(shell.stdin)
        case _ if name.startswith("--"):
            shell.loose_words += words
        case [_, _, *_] if re.fullmatch(r"[\d.]+", name):
            shell.warnings.append(f"{shell.place} starts with a number, so it is not part of the command above it.")
            shell.loose_words += words
        case _ if name in PRINTERS:
            shell.print(output_of(shell, name, rest))
        case _ if name not in (*SUCCEED, "set", "cd", "false"):
            unknown = shell.unknown(" ".join(words))
            external(shell, words)
            shell.print(unknown)
            return unknown
    return name != "false"


def output_of(shell: "Shell", name: str, words: list[str]) -> str:
    try:
        return PRINTERS[name](shell, words)
    except arithmetic.CANNOT:
        mark = first_unknown(*words, shell.stdin if name == "bc" else "") or shell.unknown(" ".join([name, *words]))
        return shell.marks.changed(mark, is_unset=False)


def read(shell: "Shell", words: list[str]) -> Truth:
    """`read -d '' NAME` takes a whole here-document, and a plain `read` a line. Other forms set unknowns."""
    if [word for word in words[:-1] if word != "-r"] in (["read", "-d", ""], ["read", "-rd", ""]):
        shell.assign(words[-1], shell.stdin.strip())
        return False  # it meets the end of its input
    form = re.fullmatch(r"read( -r)?( -r?ar?)?((?: [a-zA-Z_]\w*)+)", " ".join(words))
    if form and shell.stdin.strip() not in shell.marks.unknowns and "\\" not in shell.stdin:
        return read_line(shell, form[3].split(), is_array=bool(form[2]))
    unknown = shell.unknown(" ".join(words))
    for name in filter(str.isidentifier, words[1:]):
        shell.variables[name] = {}
        shell.assign(name, unknown)
    return False if words[0] == "getopts" and not shell.variables["@"] else unknown


def read_line(shell: "Shell", names: list[str], is_array: bool) -> bool:
    """The last name takes the rest of the line."""
    shell.spend(0, len(shell.stdin))
    line, end, shell.stdin = shell.stdin.partition("\n")
    separators = shell.separators()
    blanks = "".join(filter(str.isspace, separators))
    gap = f"[{re.escape(separators)}]" + ("+" if blanks == separators else "")
    fields = [line.strip(blanks)]
    if separators and (is_array or len(names) > 1):
        fields = re.split(gap, fields[0], maxsplit=0 if is_array else len(names) - 1)
    if is_array:
        shell.arrays.add(names[0])
        shell.assign(names[0], array(fields if fields[-1] else fields[:-1]))
    else:
        for name, field in zip_longest(names, fields, fillvalue=""):
            shell.assign(name, field)
    return bool(end)


def shift(shell: "Shell", count: str) -> None:
    arguments = list(shell.variables["@"].values())
    if re.fullmatch(r"[0-9]{1,5}", count):
        shell.assign("@", array(arguments[int(count) :]))
        if shell.get(SHIFTS).isdigit():
            shell.assign(SHIFTS, str(int(shell.get(SHIFTS)) + int(count)))
    elif arguments:
        shell.assign("@", array([shell.unknown(f"shift {count}")] * len(arguments)))


def source(shell: "Shell", name: str, arguments: list[str] | None) -> Truth:
    written = shell.variables.get(shell.written(name))
    found = (None, written["0"]) if written else shell.find(name)
    if not found:
        shown = shell.marks.shown(name)
        shell.warnings.append(f"{shown} at {shell.place} is not in the script's folder, so it is not read.")
        return True
    file, text = found
    outer = {"BASH_SOURCE": shell.variables["BASH_SOURCE"]}
    shell.variables["BASH_SOURCE"] = array([str(file or name)])
    status = shell.call(partial(shell.run, text, file), arguments)
    shell.restore(outer)
    return status


def start_child(shell: "Shell", wrappers: list[str], action: Action) -> None:
    """Another shell. It sees the exported variables, and those that a wrapper such as env sets."""

    def child() -> Truth:
        if "allexport" not in shell.exported:
            shell.restore({name: None for name in shell.variables.keys() - shell.exported if name.isidentifier()})
        for word in wrappers:
            if setting := re.fullmatch(r"(?s)(\w+)=(.*)", word):
                shell.assign(setting[1], setting[2])
        return action()

    shell.subshell(child)


def external(shell: "Shell", words: list[str]) -> None:
    """Wrappers such as srun, ssh and docker need no list: they end in a quoted command, a script or the program."""
    for i, word in enumerate(map(plain, words)):
        if word.endswith(".py"):
            break
        is_script = re.fullmatch(r"\S+\.(sh|bash|slurm|sbatch)", word) and word != shell.get("0")
        if is_script and (i == 0 or any(map(STARTS_SCRIPTS.search, words[:i]))) and shell.read(word):
            return start_child(shell, words[:i], partial(source, shell, word, words[i + 1 :]))
        follows_c = i > 1 and re.fullmatch(r"-\w*c", words[i - 1])
        is_shell_command = follows_c and any(each.endswith("sh") for each in words[: i - 1])
        if is_shell_command or (" " in word.strip() and TRAINS.search(word)):
            command = re.sub(r"^--\S+=", "", words[i])  # as in sbatch --wrap=...
            return start_child(shell, words[:i], partial(shell.call, partial(shell.run, command), words[i + 2 :]))
    if TRAINS.search(" ".join(words)):
        shell.launches.append(Launch(words, shell.place, shell.cause, dict(shell.variables)))
    elif "\n" in shell.stdin and any(map(RUNS_ITS_INPUT.search, words)):
        start_child(shell, words, partial(shell.with_input, "", partial(shell.run, shell.stdin)))
