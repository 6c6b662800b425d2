"""The samples of a source that has gained shards, and their order.

The shards that came at one restart are a generation, which is cut into samples by itself. From there on, the rest of
the epoch is a fresh shuffle of its unread samples and the new ones. Nothing is stored for a sample.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlm.data.sampling.packing import PackedConversations
from jaxlm.data.sampling.samples import Sample, Windows
from jaxlm.data.sampling.shuffle import endless_indices
from jaxlm.data.store.corpus import Corpus


class Generation(NamedTuple):
    corpus: Corpus
    since: int  # the samples that the source had given when it came
    identity: str  # the source's, from then on


class Grown:
    """One epoch: the samples of the first shards, and then those of each generation that was `added`."""

    def __init__(self, parts: Sequence[Windows | PackedConversations], added: Sequence[Generation]) -> None:
        self.parts = parts
        self.added = added
        self.corpus = parts[0].corpus  # tells where the source lies, such as in a store that is read ahead
        self.firsts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        part = bisect.bisect_right(self.firsts, index) - 1
        return self.parts[part][index - self.firsts[part]]

    def identity(self) -> str:
        return self.added[-1].identity


class Order(NamedTuple):
    """What holds from the source's sample number `since`, until the next generation comes."""

    since: int
    epoch: int  # the one that was under way then
    unread: int  # of that epoch's samples
    old: int  # the samples of the earlier generations
    size: int  # those, and this generation's
    rest: Any  # shuffles the unread samples with the new ones
    later: Any  # shuffles all, epoch after epoch

    @property
    def end(self) -> int:
        """Of the epoch that was under way."""
        return self.since + self.unread + self.size - self.old


class GrownStream:
    """The source's samples by their number. Up to its first growth they are those of a source that never grows."""

    def __init__(self, samples: Grown, seed: int | None, block: int) -> None:
        self.samples = samples
        self.orders = [Order(0, 0, 0, 0, samples.firsts[1], None, None)]
        self.first = endless_indices(samples.firsts[1], seed, block)
        for number, generation in enumerate(samples.added, 1):
            last = self.orders[-1]
            # An epoch that has just ended is still under way, so that the new samples come before any repeat.
            further = max(-((last.end - generation.since) // last.size), 0)
            unread = last.end + further * last.size - generation.since
            size = samples.firsts[number + 1]
            rest = endless_indices(unread + size - last.size, None if seed is None else [seed, number, 1], block)
            later = endless_indices(size, None if seed is None else [seed, number, 2], block)
            self.orders.append(Order(generation.since, last.epoch + further, unread, last.size, size, rest, later))

    def generation_at(self, number: int) -> int:
        return bisect.bisect_right(self.orders, number, key=lambda order: order.since) - 1

    def index(self, number: int) -> int:
        for order in reversed(self.orders[1 : self.generation_at(number) + 1]):
            if number >= order.end:
                return order.later[number - order.end]
            place = order.rest[number - order.since]
            if place >= order.unread:
                return order.old + place - order.unread
            number = order.since + place  # the sample that the order before would have given there
        return self.first[number]

    def epoch(self, number: int) -> int:
        order = self.orders[self.generation_at(number)]
        return order.epoch + max((number - order.end) // order.size + 1, 0)

    def __getitem__(self, number: int) -> Sample:
        return self.samples[self.index(number)]
