"""Applies a framework's table to a recipe's keys."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxlm.base.account import Account, Note
from jaxlm.base.errors import ConfigError, did_you_mean, either
from jaxlm.config.schema.implications import resume_kind
from jaxlm.importers.reading import Entry, plain_key, scalar
from jaxlm.importers.table import HARMLESS, Framework, Row

KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
BAD_VALUE = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)
BRANCHES = "in_a_branch"  # for --waive: the section of the flags that stand in a script's undecided branches
PATHS = {"data.train", "data.mixture", "data.eval", "data.eval_sets", "data.tokenizer", "train.init_from"}
PATHS |= {"data.cloze.titles"}
MAKE_THE_BATCH = {"train.micro_batch", "batch.accumulation_steps", "batch.replicas"}
MAKE_THE_BATCH |= {"mesh.tensor", "mesh.pipeline", "mesh.context"}
# The key to ask for, in place of one that has no flag or is long to type.
ASKED = {"data.mixture": "data.train", "data.eval_sets": "data.eval"}
ASKED |= dict.fromkeys(("batch.accumulation_steps", "batch.replicas", "batch.devices"), "train.global_batch")


def is_open(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "auto")


def is_blank(value: Any) -> bool:
    return all(map(is_blank, value)) if isinstance(value, list) else str(value).strip() in ("", "???", "None")


def lacks_weight(blend: Any) -> bool:
    """Whether a list of weights and paths has a variable where a weight should be."""
    is_variable = [bool(re.fullmatch(r"\$\{[^}]*\}", str(each))) for each in blend] if isinstance(blend, list) else []
    return any(is_variable[:-1:2]) and not all(is_variable)


def is_named(key: str, words: Collection[str]) -> bool:
    """A section's name stands for its keys, and a key may be named without its section."""
    names = (plain_key(word).removeprefix(f"{BRANCHES}.") for word in words)
    return any(f".{name}." in f".{plain_key(key)}." for name in names)


def is_waived(key: str, reason: str, waived: Collection[str]) -> bool:
    return is_named(key, waived) or (BRANCHES in waived and "decides a branch" in reason)


class Recipe:
    """The importer's code reads `recipe[name]`, which falls back on the framework's default, and calls `set`."""

    def __init__(
        self,
        framework: Framework,
        entries: Sequence[Entry],
        flags: Mapping[str, Any],
        waived: Collection[str] = (),
        has_batch: bool = False,
    ) -> None:
        """`has_batch` tells whether a flag or any source states the global batch."""
        self.framework = framework
        self.flags = flags
        self.waived = waived
        self.has_batch = has_batch
        self.account = Account(states_model=framework.states_model)
        self.entries = dict[str, Entry]()
        self.notes = dict[str, list[Note]]()
        self.last = entries[0]
        self.missing = dict[str, list[str]]()  # the keys that each doubt reaches
        seen: dict[str, Entry] = {}
        for written in entries:
            name = framework.rename(plain_key(written.key))
            row = framework.row(name)
            before = seen.setdefault(plain_key(written.key), written)
            if before.value != written.value and row and row.status != "no_effect":
                earlier = before.place.removeprefix(written.place.rpartition("line")[0])
                raise ConfigError(f"{written} repeats the key {written.key} of {earlier} with another value. Keep one.")
            entry = written._replace(value=self.known_value(written, row))
            note = self.first_note(name, entry, row)
            if entry.doubt and (note.blocks or (entry.value is None and is_waived(entry.key, entry.doubt, waived))):
                note = Note(entry.key, "unsupported", f"{note.note} {entry.doubt}", entry.place, True, note.under)
            self.account.keys.append(note)
            self.notes.setdefault(name, [])
            if not is_open(entry.value):
                before = self.entries.setdefault(name, entry)
                if before.value != entry.value and row and row.status == "mapped":
                    raise ConfigError(f"{entry} contradicts {before}. Make them agree.")
                self.notes[name].append(note)
        if self.missing:
            lines = [
                f"{', '.join(keys[:4])}{' and more' * bool(keys[4:])}: {doubt}" for doubt, keys in self.missing.items()
            ]
            raise ConfigError("\n  ".join(["These change the training, and have no value:", *lines[:30]]))

    def known_value(self, entry: Entry, row: Row | None) -> Any:
        """Its own, unless that is blank or in doubt: Hydra's `???`, an open `${...}`, or a template's WORD."""
        value = entry.value
        if not row or row.status != "mapped" or value is None:
            return value
        targets = row.text.split()
        is_path = bool(PATHS & {*targets}) and row.kind is not bool
        is_placeholder = row.kind in (int, float, bool) and isinstance(value, str) and value.isupper()
        is_unknown = value == "???" or "${" in str(value) or (is_placeholder and not is_open(value))
        if not (entry.doubt or is_unknown or is_blank(value) or (is_path and value is True)):
            return value
        if is_path and is_unknown and not (is_blank(value) or lacks_weight(value)):
            if entry.doubt:
                self.warn(f"{entry.key} at {entry.place}: {entry.doubt}")
            return value  # the rest of the path still tells what it was
        if row.text in self.flags and not (row.kind or row.convert):
            return scalar(str(self.flags[row.text]))
        needed = [ours for ours in targets if ours not in self.flags and ASKED.get(ours) not in self.flags]
        flags = " and ".join(dict.fromkeys(f"--config.{ASKED.get(ours, ours)}" for ours in needed))
        advice = entry.doubt or (f"Give {flags}." if flags else "Write its value there.")
        if (is_path and not lacks_weight(value)) or (targets and all(map(self.can_do_without, needed))):
            if needed and (is_unknown or needed[0].startswith("data.")):
                self.warn(f"{entry.key} at {entry.place} has no value yet, so it is left out. {advice}")
            return None
        if not (entry.doubt or is_unknown):
            return value
        if not entry.doubt:
            self.missing.setdefault(advice, []).append(str(entry))
        elif not is_waived(entry.key, entry.doubt, self.waived):
            self.missing.setdefault(advice, []).append(f"{entry.key} at {entry.place} ({flags or 'no --config flag'})")
        return None

    def can_do_without(self, ours: str) -> bool:
        if ours in MAKE_THE_BATCH:
            return self.has_batch
        return ours not in PATHS and (ours == "batch.devices" or resume_kind(ours) in ("silent", "harmless"))

    def first_note(self, name: str, entry: Entry, row: Row | None) -> Note:
        if row is None:
            hint = did_you_mean(name[:100], [each for each in self.framework.rows if "*" not in each])
            reason = f"jaxlm does not know this key of {self.framework.title}.{hint}"
            is_harmless = any(re.search(each, name) for each in (HARMLESS, self.framework.harmless) if each)
            if is_harmless:
                self.warn(f"{entry} is left out, since by its name it does not change the training. {reason}")
            return Note(entry.key, "unsupported", reason, entry.place, entry.value is not None and not is_harmless)
        if is_open(entry.value):
            why = f"{entry.key} is {'auto' if entry.value else 'unset'}"
            if row.status == "mapped":
                self.account.left_open |= dict.fromkeys(row.text.split(), why)
            return Note(entry.key, "no_effect", f"It is {entry.value or 'unset'}, and so sets nothing.", entry.place)
        if row.status == "unsupported" and self.is_among(entry.value, row.allowed):
            return Note(entry.key, "no_effect", "With this value it asks for nothing that jaxlm lacks.", entry.place)
        if row.status == "mapped":  # until `set` says what it feeds
            return Note(entry.key, "no_effect", "Beside this recipe's other keys it changes nothing.", entry.place)
        return Note(entry.key, row.status, row.text, entry.place, row.status == "unsupported" and row.blocks, row.under)

    @staticmethod
    def is_among(value: Any, allowed: Sequence[Any]) -> bool:
        return (value in (False, "", []) and not allowed) or any(
            str(value).lower() == str(x).lower() or value == x for x in allowed
        )

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Any:
        row = self.framework.row(name)
        assert row, name
        if name not in self.entries:
            return self.framework.defaults.get(name, row.default)
        self.last = entry = self.entries[name]
        value = entry.value
        kind = row.kind
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if kind is str and isinstance(value, int | float):
            return str(value)
        if kind is list and not isinstance(value, list):
            return [value]
        if (kind is bool and value in (0, 1)) or (kind is float and type(value) is int):
            return bool(value) if kind is bool else value
        if kind in KIND_NAMES and type(value) is not kind:
            raise ConfigError(f"{entry} must be {KIND_NAMES[kind]}. Write its value there.")
        return value

    def get(self, name: str, default: Any) -> Any:
        """For a key whose default depends on other keys."""
        return self[name] if name in self.entries else default

    def is_auto(self, ours: str) -> bool:
        return self.account.left_open.get(ours, "").endswith("auto")

    def first_given(self, *names: str) -> str | None:
        """The first of these keys whose value is neither unset, false nor 0."""
        return next((name for name in names if self[name]), None)

    def set(self, ours: str, value: Any, *names: str, remark: str = "") -> None:
        """`names` are the keys that the value follows from. With none of them it is assumed, unless it is `auto`."""
        account = self.account
        stated = [name for name in names if name in self]
        if not stated:
            if ours not in account.values and not self.is_auto(ours):
                absent = f"{names[0]} is not set, so this is" if names else "This is"
                account.assume(ours, value, remark or f"{absent} {self.framework.title}'s default.")
            return
        if ours in account.values and ours not in account.assumed and account.values[ours] != value:
            raise ConfigError(f"{self.entries[stated[0]]} contradicts {account.places(ours)}. Make them agree.")
        account.values[ours] = value
        account.assumed.pop(ours, None)
        for name in stated:
            row = self.framework.row(name)
            for note in (note for note in self.notes[name] if note.status != "unsupported"):
                note.status = "mapped"
                note.note = row.remark if row else ""
                note.targets = [*note.targets, ours]

    def ignore(self, reason: str, *names: str) -> None:
        for note in (note for name in names for note in self.notes.get(name, ())):
            note.status = "no_effect"
            note.note = reason
            note.blocks = False

    def refuse(self, name: str, reason: str, under: str = "", blocks: bool = True) -> None:
        """A default that we lack is refused as well, under its key's name."""
        if not self.notes.get(name):
            reason = f"It is absent, so {self.framework.title} takes {self[name]}. {reason}"
            self.notes[name] = [Note(name, "unsupported", reason, self.last.place.rpartition(", line")[0])]
            self.account.keys += self.notes[name]
        for note in self.notes[name]:
            note.status = "unsupported"
            note.note = reason
            note.blocks = blocks
            note.under = under

    def warn(self, message: str) -> None:
        self.account.warnings.append(message)

    def choose(self, name: str, choices: Mapping[Any, Any], under: str = "") -> Any:
        """None if it is unset, or if we lack it."""
        value = self[name]
        found = {str(key).lower(): each for key, each in choices.items()}.get(str(value).lower())
        if found is None and value is not None:
            self.refuse(name, f"jaxlm has {either(choices)}.", under)
        return found

    def apply(self, name: str, row: Row) -> None:
        value = self[name]
        if value is None:
            return
        if row.status == "unsupported":
            if name not in self and not self.is_among(value, row.allowed):
                self.refuse(name, row.text, row.under)
        elif row.status == "mapped" and (row.kind is None or (row.convert and value)):
            if isinstance(row.convert, Mapping):
                value = self.choose(name, row.convert, row.text)
            if value is None:
                return
            for ours in row.text.split():
                self.set(ours, row.convert(value) if callable(row.convert) else value, name)

    def translate(self) -> Account:
        try:
            for name, row in self.framework.rows.items():
                self.apply(name, row)
            self.framework.derive(self)
        except BAD_VALUE as error:
            if isinstance(error, ConfigError):
                raise
            raise ConfigError(f"{self.last} is not a value that {self.framework.title} takes there. Mend it.") from None
        return self.account
