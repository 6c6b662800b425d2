"""Cuts a corpus into training samples, or makes samples up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.base.log import warn_once
from jaxlm.base.threads import map_on_threads
from jaxlm.config.schema import DataConfig
from jaxlm.data.store.blocks import ReadInBlocks
from jaxlm.data.store.corpus import Corpus

Sample = dict[str, np.ndarray]
Spans = Sequence[tuple[int, int]]  # starts and counts of tokens

SAMPLES_CHECKED_FIRST = 256
REMOTE_SAMPLES_CHECKED_FIRST = 8
TOKENS_WITH_AN_END = 2**18


class Samples(Protocol):
    """One epoch."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


@dataclass(frozen=True)
class Form:
    """What the samples of a run have in common, whatever their source."""

    data: DataConfig
    vocab_size: int
    segments: bool  # whether samples have `segment_ids`
    eod: int | None = None
    tokenizer_size: int | None = None

    def sample(
        self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, ends: np.ndarray | None, isolate: bool
    ) -> Sample:
        """Pads to the sequence length. Padding is known by its weight, never by its id."""
        length = self.data.seq_len
        count = len(inputs)
        sample = {"inputs": inputs, "targets": targets, "weights": weights}
        if count < length:
            sample = {name: np.pad(values, (0, length - count)) for name, values in sample.items()}
        if self.segments or self.data.reset_positions:
            begins = np.zeros(length + 1, bool)  # the end token belongs to the document that it ends
            begins[1 : count + 1] = False if ends is None else ends
            if self.segments:
                sample["segment_ids"] = np.cumsum(begins[:-1] & isolate, dtype=np.int32)
            if self.data.reset_positions:
                places = np.arange(length, dtype=np.int32)
                sample["positions"] = places - np.maximum.accumulate(places * begins[:-1])
        return sample

    def checked(self, corpus: Corpus, start: int, count: int) -> np.ndarray:
        tokens = corpus.read(start, count)
        limit = min(self.vocab_size, self.tokenizer_size or self.vocab_size)
        if len(tokens) and (int(tokens.max()) >= limit or (tokens.dtype.kind == "i" and tokens.min() < 0)):
            place = int(np.argmax((tokens.astype(np.int64) >= limit) | (tokens < 0)))
            ((shard, span),) = corpus.spans(start + place, 1)
            where = f"{corpus.name} has the token id {tokens[place]} at position {span.start}"
            if len(corpus.shards) > 1:
                where += f" of {shard.tokens.file.path}"
            if limit == self.tokenizer_size:
                raise DataError(
                    f"{where}, and data.tokenizer ({self.data.tokenizer}) has only {limit} tokens. The data was made "
                    "by another tokenizer: set data.tokenizer to that one, or to None and set model.vocab_size."
                )
            raise DataError(
                f"{where}, outside model.vocab_size ({self.vocab_size}). Set model.vocab_size to the size of the "
                "tokenizer that made the data, or to None to take it from data.tokenizer."
            )
        return tokens


def spread(total: int, count: int) -> Iterator[int]:
    """At most `count` indices below `total`, evenly spaced."""
    count = min(total, count)
    return (i * total // count for i in range(count))


def check_some(corpus: Corpus, form: Form) -> None:
    """Finds most bad ids before the run starts. Each batch is checked again as it is read."""
    length = form.data.seq_len
    windows = -(-len(corpus) // length)
    count = REMOTE_SAMPLES_CHECKED_FIRST if corpus.is_remote else SAMPLES_CHECKED_FIRST
    indices = sorted({*spread(windows, count), windows - 1} - {-1})
    map_on_threads(lambda index: form.checked(corpus, index * length, length), indices, count * corpus.is_remote or 1)


def warn_if_no_end_token(corpus: Corpus, form: Form) -> None:
    first = corpus.read(0, TOKENS_WITH_AN_END)
    if len(first) == TOKENS_WITH_AN_END and form.eod not in first:
        warn_once(
            f"The end token (id {form.eod}) is not among the first {len(first):,} tokens of {corpus.name}, so they "
            "count as one document. If another token stands between its documents, name that with data.eod_token."
        )


def text_sample(corpus: Corpus, spans: Spans, form: Form) -> Sample:
    """The spans' tokens, of which each but the first is a target."""
    data = form.data
    tokens = np.concatenate([form.checked(corpus, *span) for span in spans], dtype=np.int32)
    weights = np.ones(len(tokens) - 1, np.float32)
    ends = None
    if data.isolate_documents or data.reset_positions or data.mask_eod_loss:
        by_index = np.concatenate([corpus.document_ends(*span, form.eod) for span in spans])[:-1]
        by_token = by_index if form.eod is None else tokens[:-1] == form.eod
        ends = by_index | by_token
        weights[by_token & data.mask_eod_loss] = 0
    return form.sample(tokens[:-1], tokens[1:], weights, ends, data.isolate_documents)


class Windows:
    """Windows of `seq_len` + 1 tokens that overlap by one, so that each token but the first is a target once."""

    def __init__(self, corpus: Corpus, form: Form, keep_remainder: bool) -> None:
        self.form = form
        self.length = form.data.seq_len
        in_blocks = form.data.shuffle_block > 1 and corpus.is_remote and not keep_remainder  # evaluation skips about
        self.corpus = ReadInBlocks.of(corpus, form.data.shuffle_block * self.length) if in_blocks else corpus
        whole, remainder = divmod(max(len(corpus) - 1, 0), self.length)
        self.count = whole + bool(remainder and keep_remainder)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        return text_sample(self.corpus, [(index * self.length, self.length + 1)], self.form)


class Synthetic:
    """Uniformly random tokens, for timing a run. A row is one document."""

    def __init__(self, form: Form, seed: tuple[int, ...], count: int) -> None:
        self.form = form
        self.seed = seed
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        length = self.form.data.seq_len
        tokens = np.random.default_rng([*self.seed, index]).integers(
            self.form.vocab_size, size=length + 1, dtype=np.int32
        )
        return self.form.sample(tokens[:-1], tokens[1:], np.ones(length, np.float32), None, False)
