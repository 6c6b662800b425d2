"""What a script changes: variables, output and files. Both sides of an undecided branch are followed, and merged."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxlm.importers.reading import text_of
from jaxlm.importers.shell.marks import BREAK, RESERVED, UNKNOWN, Jump, Truth, Unknown, either, first_unknown, plain
from jaxlm.importers.shell.words import SHIFTS, Array, Words, array

OUTPUT = ">"  # among the variables, as is each written file after it, so that branches merge them too

Action = Callable[[], Truth]


class State(Words):
    def __init__(self, file: Path, given: Mapping[str, str]) -> None:
        super().__init__(file, given)
        self.folder = file.parent.resolve()
        self.exported = {*given, "PWD"}
        self.hidden = dict[str, Array | None]()  # by the running function's local variables
        self.stdin: str = self.unknown("the input")
        self.forwards = False  # whether the running command ends in "$@"
        self.cause = ""  # of the undecided branch that is being followed
        self.jumps = list[tuple[str, str, dict[str, Array]]]()  # out of such branches: the word, cause and variables
        self.warnings = list[str]()

    def printed(self, action: Action) -> tuple[str, Truth]:
        outer = self.variables.get(OUTPUT)
        self.variables[OUTPUT] = {"0": ""}
        try:
            status = action()
            return self.get(OUTPUT), status
        finally:
            self.restore({OUTPUT: outer})

    def with_input(self, text: str, action: Action) -> Truth:
        outer = self.stdin
        self.stdin = text
        try:
            return action()
        finally:
            self.stdin = outer

    def print(self, text: str) -> None:
        if OUTPUT in self.variables:
            self.assign(OUTPUT, {"0": self.get(OUTPUT) + text})

    def restore(self, values: Mapping[str, Array | None]) -> None:
        self.variables = {name: value for name, value in {**self.variables, **values}.items() if value is not None}

    def subshell(self, action: Action) -> Truth:
        before = dict(self.variables)
        self.spend(len(before) / 100)
        status = self.until("exit", action)
        self.variables = before | {name: value for name, value in self.variables.items() if name.startswith(OUTPUT)}
        return status

    def absolute(self, name: str) -> str:
        path = name if first_unknown(name[:1]) else str(Path(self.get("PWD"), name))
        known = UNKNOWN.split(path)[-1]
        if known == path or not known.startswith("/"):
            return os.path.normpath(path)
        # The known part alone is shortened, since .. must not cancel an unknown.
        return f"{path.removesuffix(known)}/{os.path.normpath(known[1:])}".removesuffix("/.")

    def written(self, name: str) -> str:
        """The variable that holds a file which the script writes."""
        return OUTPUT + self.marks.shown(self.absolute(name))

    def find(self, name: str) -> tuple[Path, str] | None:
        """A file in the script's folder. The script may have been started there, or in a folder above."""
        *unknown, path = UNKNOWN.split(plain(self.absolute(name)))
        self.spend(10 + len(path))
        is_guess = bool(unknown) and not self.written(name).startswith(OUTPUT + "${PWD}")
        paths = [start / (path[1:] if unknown else path) for start in (self.folder, *self.folder.parents)]
        if is_guess and ".." not in path:
            paths.append(self.folder / Path(path).name)
        for file in (Path(os.path.realpath(each)) for each in paths if path.startswith("/")):
            if file.is_relative_to(self.folder) and os.path.isfile(file):  # noqa: PTH113 (a long name raises)
                if is_guess:
                    self.warnings.append(f"{self.marks.shown(name)} at {self.place} is taken to be {file}.")
                text = text_of(file)
                self.spend(len(text) / 300)
                return file, RESERVED.sub("\ufffd", text)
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
        self.spend(2 + len(self.variables) / 20)
        default, other = (yes, no) if unknown.if_unset else (no, yes)
        for name in [name for name in self.variables if yes.get(name) != no.get(name)]:
            kept = other.get(name, {"0": cause if name == unknown.name else ""}).get("0", "")
            is_default = self.marks.is_unset(kept) and self.marks.unknowns[kept].name == unknown.name
            if is_default and unknown.if_unset is not None and name in default:
                self.variables[name] = default[name]
            elif not name.startswith(OUTPUT) or (name in yes and name in no):
                one, two = (BREAK.join(side.get(name, {}).values()) for side in (yes, no))
                self.spend(len(one + two) / 500)
                if name in self.arrays or BREAK in one + two:
                    self.assign(name, array([word for word in either(one, two, mark, BREAK).split(BREAK) if word]))
                else:
                    self.assign(name, either(one, two, mark))

    def branch(self, truth: Truth, yes: Action, no: Action = lambda: True) -> Truth:
        if isinstance(truth, str) and not self.marks.unknowns[truth].name:
            name = f"LINE_{self.line}"  # by which --env decides it
            given = self.given.get(name)
            truth = given.lower() in ("true", "1") if given else self.marks.changed(truth, name=name)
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
            status = jump.args[2]
            if jump.args[0] != word:
                going_on = next((each for each in self.jumps[start:] if each[0] == word), None)
                if not going_on:
                    raise
                self.jumps.append((jump.args[0], going_on[1], self.variables))
                self.variables = going_on[2]
        later = self.jumps[start:]
        self.spend(len(later) / 100)
        self.jumps[start:] = [each for each in later if each[0] != word]
        for _, cause, variables in (each for each in later if each[0] == word):
            status = self.marks.changed(cause, if_unset=None)
            self.merge(status, variables, self.variables)
        return status

    def call(self, action: Action, arguments: Sequence[str] | None) -> Truth:
        """A function, or a sourced file."""
        outer = self.hidden
        self.hidden = {} if arguments is None else {name: self.variables[name] for name in ("@", SHIFTS)}
        if arguments is not None and not (self.forwards and array(list(arguments)) == self.variables["@"]):
            self.variables |= {"@": array(list(arguments)), SHIFTS: {"0": ""}}
        try:
            return self.until("return", action)
        finally:
            self.restore(self.hidden)
            self.hidden = outer
