"""Cuts a corpus's documents into passages that begin with a sentence. Sentences are found from the tokens alone."""

import functools
import re

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.data.sampling.samples import Form
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.derived import corpus_arrays
from jaxlm.data.tokenize.tokenizer import HubTokenizer, Tokenizer

SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\"')]*$")
SHORTEST_SENTENCE = 6  # tokens, so that "Mr." is seldom one
SHORTEST_PASSAGE = 2


@functools.lru_cache(maxsize=4)
def ends_a_sentence(tokenizer: Tokenizer) -> np.ndarray:
    vocab = tokenizer.vocab if isinstance(tokenizer, HubTokenizer) else {chr(i): i for i in range(128)}
    return np.isin(np.arange(tokenizer.vocab_size), [i for text, i in vocab.items() if SENTENCE_END.search(text)])


def document_edges(corpus: Corpus) -> np.ndarray:
    """Where each document of the whole shards starts, and where the last ends."""
    starts = (
        first + np.append(shard.offsets[:] // shard.tokens.itemsize, len(shard.tokens))[shard.boundaries[:-1]]
        for first, shard in zip(corpus.shard_starts, corpus.shards, strict=False)
    )
    return np.concatenate([*starts, corpus.shard_starts[-1:]])


def passage_index(corpus: Corpus, length: int, frame: int) -> dict[str, np.ndarray]:
    """Where each document starts in this part of the corpus, and the number of its first passage."""
    edges = (document_edges(corpus) - corpus.start).clip(0, len(corpus))
    sizes = np.diff(edges)
    counts = np.where(sizes - frame < SHORTEST_PASSAGE, 0, np.maximum((sizes + length // 2) // length, 1))
    return {"edges": edges, "firsts": np.concatenate([[0], np.cumsum(counts)])}


class Passages:
    """One for each `length` tokens of a document. None crosses a document's end."""

    def __init__(self, corpus: Corpus, form: Form, tokenizer: Tokenizer, length: int) -> None:
        if corpus.is_chat:
            raise DataError(f"{corpus.name} holds conversations, and an encoder learns from plain text. Give that.")
        self.corpus = corpus
        self.form = form
        self.tokenizer = tokenizer
        self.length = length
        frame = len(tokenizer.frame[0]) + 1
        arrays = corpus_arrays(corpus, ["passages", length, frame], lambda: passage_index(corpus, length, frame))
        self.edges = arrays["edges"]
        self.firsts = arrays["firsts"]
        self.count = self.firsts.item(-1)
        self.frame = np.array([*tokenizer.frame[0], *tokenizer.frame[1], tokenizer.eod])

    def __len__(self) -> int:
        return self.count

    def document_of(self, index: int) -> int:
        return int(self.firsts.searchsorted(index, "right")) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        document = self.document_of(index)
        offset = (int(index) - self.firsts.item(document)) * self.length
        start = self.edges.item(document) + offset
        tokens = self.form.checked(self.corpus, start, min(2 * self.length, self.edges.item(document + 1) - start))
        tokens = tokens[~np.isin(tokens, self.frame)].astype(np.int32)
        ends = np.flatnonzero(ends_a_sentence(self.tokenizer)[tokens[: len(tokens) // 2]])
        return tokens[ends[0] + 1 if offset and len(ends) else 0 :][: self.length]

    def cuts(self, tokens: np.ndarray) -> list[int]:
        """A passage of one sentence is cut in the middle."""
        return self.sentence_starts(tokens) or [len(tokens) // 2]

    def sentence_starts(self, tokens: np.ndarray) -> list[int]:
        """But for the first."""
        cuts = [0]
        for cut in np.flatnonzero(ends_a_sentence(self.tokenizer)[tokens]) + 1:
            if cuts[-1] + SHORTEST_SENTENCE <= cut <= len(tokens) - SHORTEST_SENTENCE:
                cuts.append(int(cut))
        return cuts[1:]
