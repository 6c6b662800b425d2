"""Applies a framework's table to a recipe's keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.base.account import Account, Note
from jaxlm.base.errors import ConfigError, did_you_mean, either
from jaxlm.importers.reading import Entry, plain_key
from jaxlm.importers.table import Framework, Row

KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
BAD_VALUE = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)


def is_open(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "auto")


class Recipe:
    """The importer's code reads `recipe[name]`, which falls back on the framework's default, and calls `set`."""

    def __init__(self, framework: Framework, entries: Sequence[Entry], flags: Mapping[str, Any]) -> None:
        self.framework = framework
        self.flags = flags
        self.account = Account(states_model=framework.states_model)
        self.entries = dict[str, Entry]()
        self.notes = dict[str, list[Note]]()
        self.last = entries[0]
        seen: dict[str, Entry] = {}
        for entry in entries:
            name = framework.rename(plain_key(entry.key))
            row = framework.row(name)
            before = seen.setdefault(plain_key(entry.key), entry)
            if before.value != entry.value and row and row.status != "no_effect":
                earlier = before.place.removeprefix(entry.place.rpartition("line")[0])
                raise ConfigError(f"{entry} repeats the key {entry.key} of {earlier}, with another value. Keep one.")
            if not is_open(entry.value):
                before = self.entries.setdefault(name, entry)
                if before.value != entry.value and row and row.status == "mapped":
                    raise ConfigError(f"{entry} contradicts {before}. Make them agree.")
            note = self.first_note(name, entry, row)
            self.account.keys.append(note)
            self.notes.setdefault(name, [])
            if not is_open(entry.value):
                self.notes[name].append(note)

    def first_note(self, name: str, entry: Entry, row: Row | None) -> Note:
        if row is None:
            hint = did_you_mean(name[:100], self.framework.rows)
            reason = f"jaxlm does not know this key of {self.framework.title}.{hint}"
            return Note(entry.key, "unsupported", reason, entry.place, blocks=entry.value is not None)
        if is_open(entry.value):
            why = f"{entry.key} is {'auto' if entry.value else 'null'}"
            if row.status == "mapped":
                self.account.left_open |= dict.fromkeys(row.text.split(), why)
            return Note(entry.key, "no_effect", f"It is {entry.value or 'null'}, and so sets nothing.", entry.place)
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

    def first_given(self, *names: str) -> str | None:
        """The first of these keys whose value is neither unset, false nor 0."""
        return next((name for name in names if self[name]), None)

    def set(self, ours: str, value: Any, *names: str, remark: str = "") -> None:
        """`names` are the keys that the value follows from. If the recipe has none of them, it is assumed."""
        account = self.account
        stated = [name for name in names if name in self]
        if not stated:
            if ours not in account.values:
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
        elif row.status == "mapped" and row.kind is None:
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
