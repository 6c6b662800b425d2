"""Keeps track of the keys that a user sets, on the way between a `ConfigDict` and a `Config`."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxlm.config.model import resolve_model
from jaxlm.config.parse import is_derived, parse_section, walk
from jaxlm.config.schema import Config, ModelConfig, Stated, as_dict

FIELDS = {key: field for key, field in walk() if ".N." not in key}
RESOLVED_DEFAULTS = Config(model=resolve_model(ModelConfig()))


class TrackedDict(ConfigDict):
    """A section that remembers which of its keys were assigned, and in which layers of `Stated`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._start(rank=0, assigned=frozenset())
        super().__init__(*args, **options)

    def _start(self, rank: int, assigned: frozenset[tuple[str, int]]) -> None:
        """Later assignments go to the layer `rank`."""
        object.__setattr__(self, "_rank", rank)  # or they would become keys
        object.__setattr__(self, "_assigned", assigned)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._start(self._rank, self._assigned | {(key, self._rank)})

    # A copy is made by assigning every key, and the user has set none of those.
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(state["_rank"], state["_assigned"])

    def copy_and_resolve_references(self, visit_map: Any = None) -> ConfigDict:
        copy = super().copy_and_resolve_references(visit_map)
        copy._start(self._rank, self._assigned)
        return copy

    def __eq__(self, other: object) -> bool:
        return ConfigDict.__eq__(other, self) if type(other) is ConfigDict else super().__eq__(other)


def as_tracked(config: Config) -> ConfigDict:
    """What is assigned to it forms the config's last layer."""
    layers = config.stated.layers

    def tracked(values: Mapping[str, Any], prefix: str) -> TrackedDict:
        inner = {name: x if prefix + name in FIELDS else tracked(x, f"{prefix}{name}.") for name, x in values.items()}
        # The schema checks types. ml_collections would lock each key to the type of its first value.
        section = TrackedDict(inner, type_safe=False)
        assigned = ((name, rank) for rank, layer in enumerate(layers) for name in values if prefix + name in layer)
        section._start(len(layers) - 1, frozenset(assigned))
        return section

    return tracked(as_dict(config), "")


def keys_in(key: str, value: Any) -> Iterator[str]:
    """Those that `key = value` sets. A section may be given as a dict."""
    if key in FIELDS:
        yield key
    elif isinstance(value, Mapping | ConfigDict):
        for name, each in value.items():
            yield from keys_in(f"{key}.{name}", each)


def assigned_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each with its layer. A plain dict cannot tell a choice from a default, so it gives none."""
    if not isinstance(section, Mapping | ConfigDict):
        return
    assigned = section._assigned if isinstance(section, TrackedDict) else ()
    for name, rank in assigned:
        if name in section:
            yield from ((key, rank) for key in keys_in(prefix + name, section[name]))
    for name, value in section.items():
        if prefix + name not in FIELDS:
            yield from assigned_keys(value, f"{prefix}{name}.")


def differs_from_default(config: Config, key: str) -> bool:
    value_of = operator.attrgetter(key)
    if key == "model.max_positions":  # in a config that has been resolved, it is the length of a sequence
        return value_of(config) not in (None, config.data.seq_len)
    return value_of(config) not in (value_of(Config), value_of(RESOLVED_DEFAULTS))


def parse_stated(values: Any) -> Config:
    """`parse_section`, for the whole config and with `stated`. A value that is not the default was set by someone."""
    config = parse_section(Config, values)
    if isinstance(values, Config):
        return dataclasses.replace(config, stated=values.stated)
    assigned = {*assigned_keys(values)}
    known = {key for key, _ in assigned}
    assigned |= {(key, 0) for key in FIELDS if key not in known and differs_from_default(config, key)}
    last = max((rank for _, rank in assigned), default=0)
    last = max(last, values._rank) if isinstance(values, TrackedDict) else last
    layers = tuple(frozenset(key for key, each in assigned if each == rank) for rank in range(last + 1))
    return with_stated(config, Stated(layers))


def with_stated(config: Config, stated: Stated) -> Config:
    """A derived key that is set to None is left open again."""
    left_open = {key for key in FIELDS if is_derived(FIELDS[key]) and operator.attrgetter(key)(config) is None}
    return dataclasses.replace(config, stated=Stated(tuple(layer - left_open for layer in stated.layers)))
