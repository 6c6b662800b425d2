"""Loads a config and its components, and applies overrides."""

import ast
import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxlm.base.errors import ConfigError
from jaxlm.config.components import Components
from jaxlm.config.files import ConfigFile
from jaxlm.config.parse import as_sequence, item_type, parse_section, parse_tuple, parse_value, unknown_key
from jaxlm.config.resolve import LENGTH_KEYS, resolve
from jaxlm.config.run_config import with_followers
from jaxlm.config.schema import Config, Custom, as_dict, keys_of
from jaxlm.config.schema.custom import missing_key
from jaxlm.config.tracking import as_tracked, keys_in, parse_stated, with_stated


def default_config() -> ConfigDict:
    """Every key at its default: what a config file starts from."""
    return as_config_dict(Config())


def as_config_dict(config: Config) -> ConfigDict:
    return as_tracked(config)


def load_config(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The checked config of `FILE[:VARIANT]`, a shipped config's name or a run's `config.json`, with overrides."""
    return read_config(ConfigFile(path), overrides or {})


def read_config(file: ConfigFile, overrides: Mapping[str, Any]) -> ConfigDict:
    values = file.get_config()
    try:
        parsed = parse_stated(values)
    except ConfigError as error:
        raise ConfigError(f"{file.path}: {error}") from None
    parsed = override(parsed, with_followers(overrides) if file.is_stored else overrides)
    resolve(parsed)
    return as_config_dict(dataclasses.replace(parsed, stated=parsed.stated.then(())))


def load_components(path: str | os.PathLike[str], config: ConfigDict | Mapping[str, Any]) -> Components:
    """What the file's `get_components(config)` returns. They are empty if it defines no such function."""
    return read_components(ConfigFile(path), config)


def read_components(file: ConfigFile, config: ConfigDict | Mapping[str, Any]) -> Components:
    return file.get_components(as_config_dict(parse_section(Config, config)))


def parse_config(config: ConfigDict | Mapping[str, Any], components: Components | None = None) -> Config:
    """A user's config in the form that the package works with: typed, frozen, derived values filled in."""
    parsed = parse_stated(config)
    if components is None:
        return resolve(parsed)
    if not isinstance(components, Components):
        raise ConfigError(f"The components must be a jaxlm.Components, not {type(components).__name__}.")
    return resolve(dataclasses.replace(parsed, components=components))


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Sets dotted keys. An item of a tuple is `stages.0.lr` or `stages[0].lr`."""
    values = as_dict(config)
    if any(overrides.get(f"train.{name}") not in (None, "None") for name in LENGTH_KEYS):
        values["train"].update(dict.fromkeys(LENGTH_KEYS))  # a new length replaces the file's, whatever its unit
    for key, rival in itertools.permutations(("warmup_steps", "warmup_share")):  # so does a new warm-up
        if overrides.get(f"schedule.{key}") not in (None, "None"):
            values["schedule"][rival] = getattr(Config.schedule, rival)
    for key, value in overrides.items():
        path = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
        values = assign(Config, values, path, value, ".".join(path))
    if "data.mixture" in overrides and "data.train" not in overrides and parse_section(Config, values).data.mixture:
        values["data"]["train"] = Config.data.train  # and a new mixture the file's one source
    parsed = dataclasses.replace(parse_section(Config, values), components=config.components, teacher=config.teacher)
    keys = (each for key, value in overrides.items() for each in keys_in(key, value))
    return with_stated(parsed, config.stated.then(keys))


def assign(kind: Any, values: Any, path: list[str], value: Any, key: str) -> Any:
    if kind is Custom:
        if not path and isinstance(value, Mapping | ConfigDict):
            return {**values, **value}  # code may add keys in this way. A flag cannot, so that a misspelling shows
        return assign_custom(values, path, value, "custom")
    if not path:
        if not (dataclasses.is_dataclass(kind) and isinstance(value, Mapping)):
            return value
        for name, each in value.items():  # a section given in part keeps its other keys
            values = assign(kind, values, [name], each, f"{key}.{name}")
        return values
    name, *rest = path
    if item := item_type(kind):
        items = as_sequence(values, key)
        index = item_index(items, name, key)
        items[index] = assign(item, items[index], rest, value, key)
        return items
    fields = {field.name: field.type for field in keys_of(kind)} if dataclasses.is_dataclass(kind) else {}
    if name not in fields:
        raise unknown_key(key)
    values = dict(values) if hasattr(values, "items") else {}
    return {**values, name: assign(fields[name], values.get(name), rest, value, key)}


def assign_custom(old: Any, path: list[str], value: Any, key: str) -> Any:
    """`old`, the value of `key`, with what lies at `path` inside it replaced."""
    if not path:
        return parse_like(old, value, key)
    name, *rest = path
    if isinstance(old, tuple):
        index = item_index(old, name, f"{key}.{name}")
        return (*old[:index], assign_custom(old[index], rest, value, f"{key}.{name}"), *old[index + 1 :])
    known = old if isinstance(old, Mapping) else {}
    if name not in known:
        raise missing_key(key, name, known)
    return {**old, name: assign_custom(old[name], rest, value, f"{key}.{name}")}


def parse_like(old: Any, value: Any, key: str) -> Any:
    """A custom key has no declared type, so a new value takes that of the old one."""
    if old is None:
        return literal_or_text(value)
    if isinstance(old, Mapping):
        changes = literal_or_text(value)
        if not isinstance(changes, Mapping | ConfigDict):
            raise ConfigError(f"{key} is a section, not {value!r}. Set its keys one by one: {key}.KEY.")
        for name, each in changes.items():
            old = assign_custom(old, [name], each, key)
        return old
    if isinstance(old, tuple):
        kinds = {type(item) for item in old}
        if kinds in ({int}, {float}, {bool}, {str}):
            return parse_tuple(type(old[0]), value, key)
        return tuple(as_sequence(value, key))
    if isinstance(old, str) and isinstance(value, str):
        return value  # which may be empty
    try:
        return parse_value(type(old), value, key)
    except ConfigError as error:
        raise ConfigError(f"{error} Its type is that of the config file's value, {old!r}.") from None


def literal_or_text(value: Any) -> Any:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError):
        return value


def item_index(items: Sequence[Any], name: str, key: str) -> int:
    if not name.isdecimal() or int(name) >= len(items):
        raise ConfigError(f"{key}: there is no item {name}. The tuple has {len(items)}, counted from 0.")
    return int(name)
