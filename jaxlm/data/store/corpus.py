"""Shards read as one stream of tokens, and the parts that a split cuts from it."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxlm.config.resolve import split_shares
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.store.indexed import Shard


@dataclass(frozen=True)
class Corpus:
    name: str  # what the user called it
    shards: tuple[Shard, ...]
    start: int  # this part of the shards' tokens
    stop: int

    @classmethod
    def whole(cls, name: str, shards: Sequence[Shard]) -> "Corpus":
        return cls(name, tuple(shards), 0, sum(len(shard.tokens) for shard in shards))

    def __len__(self) -> int:
        return self.stop - self.start

    @cached_property
    def shard_starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(shard.tokens) for shard in self.shards)]

    @property
    def is_chat(self) -> bool:
        return self.shards[0].mask is not None

    @property
    def is_remote(self) -> bool:
        return isinstance(self.shards[0].prefix, RemotePath)

    def identity(self) -> str:
        parts = [self.start, self.stop, *(shard.identity() for shard in self.shards)]
        return hashlib.sha256(str(parts).encode()).hexdigest()[:32]

    def spans(self, start: int, count: int) -> Iterator[tuple[Shard, slice]]:
        at = self.start + start
        stop = min(self.start + start + count, self.stop)
        while at < stop:
            number = bisect.bisect_right(self.shard_starts, at) - 1
            first, end = self.shard_starts[number : number + 2]
            yield self.shards[number], slice(at - first, min(stop, end) - first)
            at = end

    def read(self, start: int, count: int, array: str = "tokens") -> np.ndarray:
        parts = [getattr(shard, array)[span] for shard, span in self.spans(start, count)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.int32)])

    def document_ends(self, start: int, count: int, but_for: int | None = None) -> np.ndarray:
        """Whether each token is the last of a document, by the index. It may leave out ends that are that token."""
        parts = []
        for shard, span in self.spans(start, count):
            ends = np.zeros(span.stop - span.start, bool)
            parts.append(ends)
            if but_for is not None and shard.closing_token == but_for:  # which spares a search of the index
                continue
            size = shard.tokens.itemsize
            sequence = shard.offsets.searchsorted(span.start * size, "right")
            document = int(shard.boundaries.searchsorted(sequence))
            while document < len(shard.boundaries):
                end = shard.document_start(document)
                if end > span.stop:
                    break
                ends[end - 1 - span.start] = True
                document += 1
        return np.concatenate(parts)

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the length of each sequence, or of as much of it as lies in this part."""
        lengths = np.concatenate([shard.lengths[:] for shard in self.shards], dtype=np.int64)
        ends = np.cumsum(lengths) - self.start
        starts = ends - lengths
        inside = (starts < len(self)) & ((ends > 0) | (starts == 0))
        starts = starts[inside].clip(0)
        ends = ends[inside].clip(max=len(self))
        return starts, ends - starts

    def split(self, split: str, order: str = "jaxlm") -> list["Corpus"]:
        """The training and evaluation parts: runs of documents in file order, or of tokens if one would get none."""
        shares = split_shares(split)
        # Megatron and NeoX count the index's sequences, which are the documents unless sentences were split.
        counts = [shard.documents if order == "jaxlm" else len(shard.lengths) for shard in self.shards]
        firsts = [0, *itertools.accumulate(counts)]
        total = sum(counts)
        edges = [0, round(shares[0] * total), round((shares[0] + shares[1]) * total)]
        if order == "neox":  # it rounds each share alone, and the training part takes up the difference
            held = round(shares[1] * total)
            test = round(shares[2] * total)
            edges = [0, total - test - held, total - test]

        def token_at(edge: int) -> int:
            number = min(bisect.bisect_right(firsts, edge), len(counts)) - 1
            start_of = self.shards[number].document_start if order == "jaxlm" else self.shards[number].sequence_start
            return self.shard_starts[number] + start_of(edge - firsts[number])

        if edges[1] > 0 and (edges[2] > edges[1] or not shares[1] or order != "jaxlm"):
            cuts = [token_at(edge) for edge in edges]
        elif self.is_chat:  # a conversation is never cut
            cuts = [token_at(edge) for edge in (0, max(min(edges[1], total - 1), 1), max(edges[2], min(2, total)))]
        else:
            cuts = [0, round(shares[0] * len(self)), round((shares[0] + shares[1]) * len(self))]
        return [replace(self, start=start, stop=stop) for start, stop in itertools.pairwise(cuts)]
