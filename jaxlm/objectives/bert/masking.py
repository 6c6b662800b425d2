"""BERT's examples from plain text: two parts, of which the second may be random, with some tokens to predict."""

import numpy as np

from jaxlm.config.schema import Config
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.samples import Form, Sample
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.objectives.bert.spec import most_masks
from jaxlm.objectives.encoder.framing import framed, mark
from jaxlm.objectives.encoder.passages import Passages

HIDDEN_SHARE, RANDOM_SHARE = 0.8, 0.1  # of the tokens to predict; the rest stay as they are


class MaskedText(Examples):
    def __init__(self, config: Config, corpus: Corpus, form: Form, tokenizer: Tokenizer) -> None:
        super().__init__(config)
        self.is_remote = corpus.is_remote
        self.tokenizer = tokenizer
        self.mask = mark(tokenizer, "mask")
        self.passages = Passages(corpus, form, tokenizer, config.data.seq_len - 3)
        marks = [*tokenizer.special.values(), *(mark(tokenizer, kind) for kind in ("cls", "mask"))]
        self.ordinary = np.setdiff1d(np.arange(min(tokenizer.vocab_size, config.model.vocab_size)), marks)

    def __len__(self) -> int:
        return len(self.passages)

    def identity(self) -> str:
        return self.passages.corpus.identity()

    def elsewhere(self, index: int, rng: np.random.Generator) -> np.ndarray | None:
        """A passage of another document; with only one, any that does not overlap this one."""
        document = self.passages.document_of(index)
        first, end = self.passages.firsts[document : document + 2]
        if end - first == len(self):
            first = max(index - 1, 0)
            end = min(index + 2, len(self))
        if end - first == len(self):
            return None
        other = rng.integers(len(self) - (end - first))
        return self.passages[other if other < first else other + end - first]

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        is_short = is_training and rng.random() < self.config.data.masking.short_rate
        limit = rng.integers(2, self.passages.length + 1) if is_short else self.passages.length
        tokens = self.passages[index][:limit]
        first, second = np.split(tokens, [rng.choice(self.passages.cuts(tokens))])
        other = self.elsewhere(index, rng) if self.config.model.next_sentence and rng.random() < 0.5 else None
        if other is not None:  # cut as a true second part is, so that neither its length nor its end gives it away
            starts = [0, *self.passages.cuts(other := other[:limit])]
            start = max(at for at in starts if at <= len(first)) if len(other) == limit else rng.choice(starts[1:])
            second = other[start:][: limit - len(first)]
        row = framed(self.tokenizer, first, second)

        places = np.setdiff1d(np.arange(1, row["lengths"] - 1), [len(first) + 1])
        count = min(
            max(round(self.config.data.masking.rate * len(places)), 1), most_masks(self.config.data), len(places)
        )
        places = np.sort(rng.choice(places, count, replace=False))
        lot = rng.random(count)
        targets = row["inputs"][places]
        changed = np.where(lot < HIDDEN_SHARE, self.mask, rng.choice(self.ordinary, count))
        row["inputs"][places] = np.where(lot < HIDDEN_SHARE + RANDOM_SHARE, changed, targets)
        masked = {"masked_positions": places, "targets": targets, "weights": np.ones(count)}
        return self.padded(row | masked | {"is_random": other is not None})
