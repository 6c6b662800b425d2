"""The two kinds of conversion: of settings, and of a tensor's values."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm.base.account import Unsupported
from jaxlm.config.schema import ModelConfig

Values = dict[str, Any]
Keys = Mapping[str, tuple[Any, ...]]  # their key: transformers' default for it, then the keys of ours that it sets


class Settings(dict[str, Any]):
    """A `config.json`, with transformers' defaults filled in."""

    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        super().__init__(values)
        self.source = source

    def refusal(self, key: str, reason: str) -> Unsupported:
        return Unsupported(self.source, key, self[key], reason)

    def positive(self, key: str) -> float:
        if not (is_number(self[key]) and self[key] > 0):
            raise self.refusal(key, "It must be a number above 0.")
        return self[key]

    def count(self, key: str, least: int = 1) -> int:
        if type(self[key]) is not int or self[key] < least:
            raise self.refusal(key, f"It must be a whole number from {least} up.")
        return self[key]


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


class Conversion(NamedTuple):
    """`read` gives keys of ours. It sees the model as the family's plain keys and earlier conversions have left it.

    `write` gives their nearest keys, even for a model that they cannot express. An export finds that out by reading
    them back.
    """

    keys: Keys
    read: Callable[[Settings, ModelConfig], Values]
    write: Callable[[ModelConfig], Values]


class Recoding(NamedTuple):
    """Both functions take and give a parameter in our layout."""

    parameters: str  # a pattern for the ends of our names
    read: Callable[[np.ndarray, ModelConfig], np.ndarray]
    write: Callable[[np.ndarray, ModelConfig], np.ndarray]
    switch: str = ""  # a key of theirs that turns it off
