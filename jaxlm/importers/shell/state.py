"""What a script changes: variables, output and files. Both sides of an undecided branch are followed, and merged."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxlm.importers.reading import text_of
from jaxlm.importers.shell.marks import BREAK, RESERVED, UNKNOWN, Jump, Truth, Unknown, either, first_unknown, plain
from jaxlm.importers.shell.words import SHIFTS, Array, Words, array

OUTPUT = ">"  # among the variables, as is each written file after it, so that branches merge them too

Action = Callable[[], Truth]


class Departure(NamedTuple):
    """A jump out of one side of an undecided branch."""

    word: str
    cause: str
    variables: dict[str, Array]


class State(Words):
    def __init__(self, file: Path, given: Mapping[str, str]) -> None:
        super().__init__(file, given)
        self.folder = file.parent.resolve()
        self.exported = {*given, "PWD", "BASH_SOURCE"}
        self.hidden = dict[str, Array | None]()  # by the running function's local variables
        self.stdin: str = self.unknown("the input")
        self.forwards = False  # whether the running command ends in "$@"
        self.cause = ""  # of the undecided branch that is being followed
        self.departures = list[Departure]()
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
        """None removes a variable."""
        self.variables = {name: value for name, value in {**self.variables, **values}.items() if value is not None}

    def subshell(self, action: Action) -> Truth:
        before = dict(self.variables)
        self.spend(len(before) / 100)
        status = self.call(partial(self.until, "exit", action), None, has_locals=True)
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

    def write(self, name: str, text: str, appends: bool = False) -> None:
        before = self.variables.get(self.written(name), {}).get("0", "") if appends else ""
        self.assign(self.written(name), array([before + text]))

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
        """Joins the variables of a branch's two sides. What they disagree on becomes unknown."""
        condition = self.marks.unknowns[cause]
        why = condition.why.removesuffix(", and decides a branch") + ", and decides a branch"
        mark = self.marks.mark(Unknown(condition.shown, why, condition.name))
        self.variables = no | yes
        self.spend(2 + len(self.variables) / 20)
        if_unset = yes if condition.if_unset else no
        if_set = no if condition.if_unset else yes
        for name in [name for name in self.variables if yes.get(name) != no.get(name)]:
            # `[ -z "$X" ] && X=1` gives a default: the other side only has the unset variable that was tested.
            other = if_set.get(name, array([cause if name == condition.name else ""])).get("0", "")
            is_tested = self.marks.is_unset(other) and self.marks.unknowns[other].name == condition.name
            if is_tested and condition.if_unset is not None and name in if_unset:
                self.variables[name] = if_unset[name]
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
        statuses = []
        ends = []
        for side in (yes, no):
            self.cause = truth
            self.variables = dict(before)
            try:
                statuses.append(side())
                ends.append(self.variables)
            except Jump as jump:
                self.departures.append(Departure(jump.args[0], truth, self.variables))
        self.cause = outer
        if not ends:
            raise Jump(self.departures[-1].word, self.place, False)
        self.merge(truth, ends[0], ends[-1])
        return statuses[0] if statuses[0] == statuses[-1] else self.marks.changed(truth, if_unset=None)

    def until(self, word: str, action: Action) -> Truth:
        """The jump of that name ends `action`. So do those in undecided branches, whose variables join in here."""
        start = len(self.departures)
        try:
            status = action()
        except Jump as jump:
            jumped, _, status = jump.args
            if jumped != word:
                arriving = next((each for each in self.departures[start:] if each.word == word), None)
                if not arriving:
                    raise
                self.departures.append(Departure(jumped, arriving.cause, self.variables))
                self.variables = arriving.variables
        inside = self.departures[start:]
        self.spend(len(inside) / 100)
        self.departures[start:] = [each for each in inside if each.word != word]
        for arriving in (each for each in inside if each.word == word):
            status = self.marks.changed(arriving.cause, if_unset=None)
            self.merge(status, arriving.variables, self.variables)
        return status

    def set_arguments(self, arguments: Sequence[str]) -> None:
        self.variables |= {"@": array(arguments), SHIFTS: array([""])}

    def call(self, action: Action, arguments: Sequence[str] | None, has_locals: bool = False) -> Truth:
        """A function, a subshell or a sourced file. With None for `arguments`, it shares the caller's."""
        outer = {} if arguments is None else {name: self.variables[name] for name in ("@", SHIFTS)}
        hidden = self.hidden
        if has_locals:
            self.hidden = {}
        if arguments is not None and not (self.forwards and array(arguments) == outer["@"]):
            self.set_arguments(arguments)
        try:
            return self.until("return", action)
        finally:
            self.restore(self.hidden | outer if has_locals else outer)
            self.hidden = hidden
