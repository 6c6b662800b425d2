"""Turns nested dicts, and text from the command line, into the schema's types."""

import ast
import dataclasses
import difflib
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal

from jaxlm.base.errors import ConfigError, did_you_mean, either
from jaxlm.base.secrets import with_plain_urls
from jaxlm.config.schema import REQUIRED, Config, Custom, keys_of
from jaxlm.config.synonyms import our_keys_for

BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
KIND_NAMES = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text that is not empty"}
BOUNDS = {"low": (operator.ge, "at least"), "above": (operator.gt, "more than"), "below": (operator.lt, "less than")}
UNBOUNDED = dict.fromkeys(BOUNDS)


def quoted(value: Any) -> str:
    return with_plain_urls(repr(value))


def unwrap(field: dataclasses.Field[Any]) -> tuple[Any, bool]:
    """A field's type without its `| None`, and whether it takes None."""
    if typing.get_origin(field.type) in (types.UnionType, typing.Union):
        return typing.get_args(field.type)[0], True
    return field.type, field.default is None


def is_derived(field: dataclasses.Field[Any]) -> bool:
    """Whether None stands for a value that follows from other keys."""
    return field.default is None and typing.get_origin(field.type) not in (types.UnionType, typing.Union)


def item_type(kind: Any) -> Any:
    """The type of a tuple's items, or None for any other type."""
    return typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else None


def walk(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every setting with its dotted key. `N` stands for the index in a tuple of sections."""
    for field in keys_of(section):
        if dataclasses.is_dataclass(field.type):
            yield from walk(field.type, f"{prefix}{field.name}.")
            continue
        yield prefix + field.name, field
        item = item_type(field.type)
        if dataclasses.is_dataclass(item):
            yield from walk(item, f"{prefix}{field.name}.N.")


def synonyms_of(name: str) -> list[str]:
    """Our keys for a name from another framework."""
    keys = {key for key, _ in walk()}
    return [key for key in our_keys_for(name) if key in keys]


def unknown_key(key: str) -> ConfigError:
    keys = [name for name, _ in walk()]
    section, _, leaf = key.rpartition(".")
    pattern = ".".join("N" if part.isdigit() else part for part in key.split("."))
    # A right name in the wrong section is likelier than a misspelling, unless a near name is in this very section.
    nearby = did_you_mean(pattern, keys)
    elsewhere = [name for name in keys if name.rpartition(".")[2] == leaf and ".N." not in name]
    elsewhere.sort(key=lambda name: difflib.SequenceMatcher(None, key, name).ratio(), reverse=True)
    if elsewhere and f" {section}.{leaf}" not in nearby:
        nearby = f" Did you mean {either(elsewhere)}?"
    siblings = {name.rpartition(".")[2] for name in keys if name.rpartition(".")[0] == pattern.rpartition(".")[0]}
    is_misspelt = difflib.get_close_matches(leaf, siblings, cutoff=0.8)
    synonyms = [] if elsewhere or is_misspelt else synonyms_of(leaf)
    if synonyms:
        # A stage or a group has some keys of its own, under the same names.
        leaves = (name.rpartition(".")[2] for name in synonyms)
        own = [f"{section}.{name}" for name in leaves if section and name in siblings]
        nearby = f" Did you mean {either(own or synonyms)}?"
    return ConfigError(f"{key} is not a config key.{nearby or ' docs/config.md lists the keys.'}")


def parse_section(section: Any, values: Any, prefix: str = "") -> Any:
    """An instance of the dataclass `section`, from a mapping whose leaves may be values or text."""
    if hasattr(values, "to_dict"):
        values = values.to_dict()
    fields = {field.name: field for field in keys_of(section)}
    if isinstance(values, section):
        values = {name: getattr(values, name) for name in fields}
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{prefix[:-1] or 'The config'} is a section, not {quoted(values)}. "
            f"Set its keys: {', '.join(prefix + name for name in fields)}."
        )
    for name in values:
        if name not in fields:
            raise unknown_key(f"{prefix}{name}")
    for name, field in fields.items():
        if field.default is REQUIRED and name not in values:
            raise ConfigError(f"{prefix}{name} is missing. Set it: {field.metadata['help']}")
    return section(**{name: parse_field(fields[name], value, prefix + name) for name, value in values.items()})


def parse_field(field: dataclasses.Field[Any], value: Any, key: str) -> Any:
    kind, optional = unwrap(field)
    if optional and (value is None or (isinstance(value, str) and value in ("None", "none", "null"))):
        return None
    if item := item_type(kind):
        return parse_tuple(item, value, key, field.metadata)
    return parse_value(kind, value, key, field.metadata)


def parse_tuple(item: Any, value: Any, key: str, bounds: Mapping[str, Any] = UNBOUNDED) -> tuple[Any, ...]:
    is_plain_list = item is str and isinstance(value, str) and not value.startswith(("(", "["))
    items = [word.strip() for word in value.split(",") if word] if is_plain_list else as_sequence(value, key)
    return tuple(parse_value(item, each, f"{key}.{i}", bounds) for i, each in enumerate(items))


def as_sequence(value: Any, key: str) -> list[Any]:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value or "()")
        except (ValueError, SyntaxError, TypeError):
            raise ConfigError(
                f"{key} must be a Python tuple such as (1, 2) or ({{'name': 'a'}},), not {quoted(value)}."
            ) from None
    return list(value) if isinstance(value, list | tuple | range) else [value]


def parse_value(kind: Any, value: Any, key: str, bounds: Mapping[str, Any] = UNBOUNDED) -> Any:
    if kind is Custom:
        if not isinstance(value, Mapping):
            raise ConfigError(
                f"{key} is a section, not {quoted(value)}. Set keys in it, as in config.{key}.weight = 0.1."
            )
        return Custom(value)
    if dataclasses.is_dataclass(kind):
        return parse_section(kind, value, key + ".")
    if typing.get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if str(value) not in choices:
            raise ConfigError(
                f"{key} must be {either(choices)}, not {quoted(value)}.{did_you_mean(str(value), choices)}"
            )
        return choices[str(value)]
    parsed = as_scalar(kind, value)
    if parsed is None:
        raise ConfigError(f"{key} must be {KIND_NAMES[kind]}, not {quoted(value)}.")
    for name, (holds, words) in BOUNDS.items():
        if bounds[name] is not None and not holds(parsed, bounds[name]):
            raise ConfigError(f"{key} must be {words} {bounds[name]}, not {parsed}.")
    return parsed


def as_scalar(kind: type, value: Any) -> Any:
    """`value` as a `kind`, or None if it is not one. Whole numbers may be written `5e9` or `38_014`."""
    if kind is bool:
        return BOOLEANS.get(str(value).lower())
    if kind is str:
        return (os.fspath(value) or None) if isinstance(value, str | os.PathLike) else None
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = Decimal(str(value))
        if not math.isfinite(number):
            return None
    except (ArithmeticError, ValueError):
        return None
    if kind is float:
        return float(number)
    return int(number) if number == int(number) else None


def replace_at(section: Any, key: str, value: Any) -> Any:
    """`dataclasses.replace` for a dotted key."""
    name, _, rest = key.partition(".")
    return dataclasses.replace(section, **{name: replace_at(getattr(section, name), rest, value) if rest else value})


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        value = dict(enumerate(value)) if isinstance(value, list) and all(isinstance(x, dict) for x in value) else value
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat
