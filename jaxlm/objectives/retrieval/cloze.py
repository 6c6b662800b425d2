"""The inverse cloze task: a sentence is the query, and the block that it came from, under its title, is the answer."""

from collections.abc import Sequence

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.config.schema import Config
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.samples import Form, Sample
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.derived import Array, corpus_arrays
from jaxlm.data.store.integrity import digest
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.objectives.encoder.framing import framed
from jaxlm.objectives.encoder.passages import Passages, document_edges


def passage_row(tokenizer: Tokenizer, title: np.ndarray, text: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """A title takes at most a quarter of it."""
    title = title[: length // 4]
    row = framed(tokenizer, title, text[: length - len(title) - 3])
    return {name: row[name] for name in ("inputs", "lengths")}


def query_row(tokenizer: Tokenizer, query: np.ndarray, length: int) -> dict[str, np.ndarray]:
    row = framed(tokenizer, query[: length - 2])
    return {"queries": row["inputs"], "query_lengths": row["lengths"]}


def title_edges(titles: Corpus | Sequence[str]) -> Array:
    if not isinstance(titles, Corpus):
        return np.arange(len(titles) + 1)
    return corpus_arrays(titles, ["titles"], lambda: {"edges": document_edges(titles)})["edges"]


class ClozeBlocks(Examples):
    """`titles` has one for each document: as a corpus, as texts, or empty if there are none."""

    def __init__(
        self, config: Config, corpus: Corpus, form: Form, tokenizer: Tokenizer, titles: Corpus | Sequence[str]
    ) -> None:
        super().__init__(config)
        self.tokenizer = tokenizer
        self.titles = titles
        self.is_remote = corpus.is_remote or (isinstance(titles, Corpus) and titles.is_remote)
        self.passages = Passages(corpus, form, tokenizer, config.data.seq_len - 3)
        self.title_edges = title_edges(titles)
        if len(titles) and len(self.title_edges) != len(self.passages.edges):
            raise DataError(
                f"{corpus.name} has {len(self.passages.edges) - 1:,} documents and {len(self.title_edges) - 1:,} "
                "titles. Give each document a text and a title, neither of them empty."
            )
        self.remark = "" if len(titles) else "the documents have no titles"

    def __len__(self) -> int:
        return len(self.passages)

    def identity(self) -> str:
        titles = self.titles.identity() if isinstance(self.titles, Corpus) else list(self.titles)
        return digest([self.passages.corpus.identity(), titles])

    def title(self, document: int) -> np.ndarray:
        if not isinstance(self.titles, Corpus):
            return self.tokenizer.encode([self.titles[document] if self.titles else ""])[0]
        start, end = map(int, self.title_edges[document : document + 2])
        tokens = self.passages.form.checked(self.titles, start, end - start)
        return tokens[~np.isin(tokens, self.passages.frame)]

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        data = self.config.data
        tokens = self.passages[index]
        sentences = np.split(tokens, self.passages.cuts(tokens))
        query = sentences[chosen := rng.integers(len(sentences))]
        if not (is_training and rng.random() < data.cloze.query_in_block):
            del sentences[chosen]
        title = self.title(document := self.passages.document_of(index))
        is_whole = self.passages.firsts.item(document + 1) - self.passages.firsts.item(document) == 1
        counts = data.cloze.single_sentences or not is_whole or bool(self.passages.sentence_starts(tokens))
        passage = passage_row(self.tokenizer, title, np.concatenate(sentences), data.seq_len)
        return self.padded(passage | query_row(self.tokenizer, query, data.cloze.query_length) | {"weights": counts})
