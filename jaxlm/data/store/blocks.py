"""Reads a remote corpus a block at a time, so that the sequences of one block share its requests."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from jaxlm.base.threads import in_background
from jaxlm.data.store.corpus import Corpus

KEPT_BLOCKS = 64  # of a source


class Blocks:
    """Each has one token more, which is its last sequence's last target."""

    def __init__(self, read: Callable[[int, int], np.ndarray], size: int) -> None:
        self.read = read
        self.size = size
        self.latest: dict[int, Future[np.ndarray]] = {}
        self.lock = threading.Lock()

    def __getitem__(self, number: int) -> np.ndarray:
        with self.lock:
            block = self.latest.pop(number, None)
            if block is None or (block.done() and block.exception()):
                block = in_background(functools.partial(self.read, number * self.size, self.size + 1))
            self.latest[number] = block
            if len(self.latest) > KEPT_BLOCKS:
                del self.latest[next(iter(self.latest))]
        return block.result()


@dataclass(frozen=True)
class ReadInBlocks(Corpus):
    blocks: Blocks

    @classmethod
    def of(cls, corpus: Corpus, size: int) -> "ReadInBlocks":
        return cls(corpus.name, corpus.shards, corpus.start, corpus.stop, Blocks(corpus.read, size))

    def read(self, start: int, count: int, array: str = "tokens") -> np.ndarray:
        number, offset = divmod(start, self.blocks.size)
        if array != "tokens" or offset + count > self.blocks.size + 1:
            return super().read(start, count, array)
        return self.blocks[number][offset : offset + count]
