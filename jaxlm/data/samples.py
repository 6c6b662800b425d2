"""Cuts a corpus into training samples, or makes samples up."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from jaxlm.config.errors import DataError
from jaxlm.config.schema import DataConfig
from jaxlm.data.corpus import Corpus

Sample = dict[str, np.ndarray]

SAMPLES_CHECKED_FIRST = 256


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


def as_sample(tokens: np.ndarray, length: int, segments: np.ndarray | None) -> Sample:
    """Up to `length` + 1 tokens as inputs and targets. Padding is known by its weight, never by its id."""
    padded = np.zeros(length + 1, np.int32)
    padded[: len(tokens)] = tokens
    weights = (np.arange(length) < len(tokens) - 1).astype(np.float32)
    sample = {"inputs": padded[:-1], "targets": padded[1:], "weights": weights}
    return sample if segments is None else {**sample, "segment_ids": segments.astype(np.int32)}


def spread(total: int, count: int) -> Iterator[int]:
    """At most `count` indices below `total`, evenly spaced."""
    count = min(total, count)
    return (i * total // count for i in range(count))


class Windows:
    """Windows of `seq_len` + 1 tokens that overlap by one, so that each token but the first is a target once."""

    def __init__(self, corpus: Corpus, config: DataConfig, vocab_size: int, keep_remainder: bool) -> None:
        self.corpus, self.config, self.vocab_size = corpus, config, vocab_size
        whole, remainder = divmod(max(len(corpus) - 1, 0), config.seq_len)
        self.count = whole + bool(remainder and keep_remainder)
        for index in (*spread(self.count, SAMPLES_CHECKED_FIRST), self.count - 1):
            self.tokens(max(index, 0))

    def __len__(self) -> int:
        return self.count

    def tokens(self, index: int) -> np.ndarray:
        start = index * self.config.seq_len
        tokens = self.corpus.read(start, self.config.seq_len + 1)
        if len(tokens) and (tokens.max() >= self.vocab_size or tokens.min() < 0):
            place = int(np.argmax((tokens >= self.vocab_size) | (tokens < 0)))
            raise DataError(
                f"{self.corpus.name} has the token id {tokens[place]} at position {self.corpus.start + start + place}, "
                f"outside model.vocab_size ({self.vocab_size}). Set model.vocab_size to the size of the tokenizer "
                "that made the data, or to None to take it from data.tokenizer."
            )
        return tokens

    def __getitem__(self, index: int) -> Sample:
        length, segments = self.config.seq_len, None
        if self.config.isolate_documents:
            documents = self.corpus.document_numbers(index * length, length)
            segments = documents - documents[0]
        return as_sample(self.tokens(index), length, segments)


class Synthetic:
    """Uniformly random tokens, for timing a run. A row is one document."""

    def __init__(self, config: DataConfig, vocab_size: int, seed: tuple[int, ...], count: int) -> None:
        self.config, self.vocab_size, self.seed, self.count = config, vocab_size, seed, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        length = self.config.seq_len
        tokens = np.random.default_rng([*self.seed, index]).integers(self.vocab_size, size=length + 1)
        return as_sample(tokens, length, np.zeros(length) if self.config.isolate_documents else None)
