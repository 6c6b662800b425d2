"""A stretch of tokenized documents, read as one stream."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from jaxlm.config.resolve import split_shares
from jaxlm.data.indexed import Shard


@dataclass(frozen=True)
class Corpus:
    name: str  # what the user called it
    identity: str  # changes when its tokens do
    shard: Shard
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, start: int, count: int) -> np.ndarray:
        return self.shard.tokens[self.start + start : min(self.start + start + count, self.stop)]

    def document_numbers(self, start: int, count: int) -> np.ndarray:
        places = (self.start + start + np.arange(count)) * self.shard.tokens.itemsize
        return np.searchsorted(self.shard.offsets, places, side="right")

    def split(self, split: str) -> list["Corpus"]:
        """Runs of documents in file order; of tokens, if there are too few documents to give each part one."""
        shares, shard = split_shares(split), self.shard
        ends = [0, *itertools.accumulate(shares)]
        documents = [round(end * len(shard.offsets)) for end in ends]
        if all(b > a for (a, b), share in zip(itertools.pairwise(documents), shares, strict=True) if share):
            starts = [int(shard.offsets[d]) // shard.tokens.itemsize for d in documents if d < len(shard.offsets)]
            cuts = starts + [len(self)] * (len(ends) - len(starts))
        else:
            cuts = [round(end * len(self)) for end in ends]
        return [replace(self, start=start, stop=stop) for start, stop in itertools.pairwise(cuts)]
