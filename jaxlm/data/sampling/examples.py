"""Data that comes as separate examples, and not as one stream of tokens."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxlm.config.objectives import Field, objective_spec
from jaxlm.config.resolve import split_shares
from jaxlm.config.schema import Config
from jaxlm.data.sampling.samples import Sample

Items = TypeVar("Items", bound=Sequence[Any])


class Examples(abc.ABC):
    """One epoch. Training draws each example afresh, and indexing gives the form that evaluation sees."""

    is_slow = False  # worth reading on many threads
    is_remote = False  # and far ahead
    remark = ""  # for the user, about what was found or left out

    def __init__(self, config: Config, fields: Mapping[str, Field] | None = None) -> None:
        self.config = config
        self.fields = fields or objective_spec(config).fields(config)

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def identity(self) -> str:
        """Changes with the content, and not with where the files are."""

    @abc.abstractmethod
    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample: ...

    def origin(self, index: int) -> str | None:
        """What `jaxlm inspect` shows in the place of an example that is no text."""
        return None

    def __getitem__(self, index: int) -> Sample:
        return self.draw(index, np.random.default_rng(index), is_training=False)

    def padded(self, values: Mapping[str, Any]) -> Sample:
        return padded(self.fields, values)


def padded(fields: Mapping[str, Field], values: Mapping[str, Any]) -> Sample:
    sample = {name: np.zeros(fields[name].shape, fields[name].dtype) for name in values}
    for name, value in values.items():
        sample[name][slice(len(value)) if np.ndim(value) else ...] = value
    return sample


class RandomExamples(Examples):
    """For timing a run. Every row is full."""

    def __init__(self, config: Config, count: int, fields: Mapping[str, Field] | None = None) -> None:
        super().__init__(config, fields)
        self.count = count

    def __len__(self) -> int:
        return self.count

    def identity(self) -> str:
        return "synthetic"

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        values = {name: rng.integers(field.limit or 256, size=field.shape) for name, field in self.fields.items()}
        lengths = {name: np.int32((field.limit or 0) - 1) for name, field in self.fields.items() if "lengths" in name}
        return self.padded(values | lengths | {"weights": np.ones(self.fields["weights"].shape)})


def part_of(items: Items, split: str | None, held_out: bool) -> Items:
    """A run of them, in their order."""
    if split is None:
        return items
    train, held, _ = split_shares(split)
    start = round(train * len(items))
    end = round((train + held) * len(items))
    if held and start == end and len(items) > 1:  # a small share still gets one
        start = max(end - 1, 1)
        end = max(end, 2)
    return items[start:end] if held_out else items[:start]  # type: ignore[return-value]
