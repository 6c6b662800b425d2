"""The pairs of a run, each cut and padded to `data.seq_len`."""

import hashlib

import numpy as np

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.log import warn_once
from jaxlm.config.schema import Config, Source
from jaxlm.data.formats.names import holds_tokens
from jaxlm.data.sampling.examples import Examples, part_of
from jaxlm.data.sampling.samples import Sample
from jaxlm.data.sampling.sources import ExampleSources
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.objectives.dpo.encoding import PairEncoder


class Pairs(Examples):
    def __init__(self, config: Config, corpus: Corpus, split: str | None, held_out: bool) -> None:
        super().__init__(config)
        self.corpus = corpus
        starts, lengths = (x.reshape(-1, 2) for x in corpus.sequences())
        self.starts = starts
        self.counts = lengths.clip(max=config.data.seq_len + 1)  # the last token is only a target
        part = np.array(part_of(range(len(starts)), split, held_out), int)  # so the split is the same at any length
        cut = part[(lengths > self.counts).any(1)[part]]
        useless = [number for number in cut.tolist() if not self.can_tell_apart(number)]
        self.numbers = np.setdiff1d(part, useless)
        if len(cut):
            self.remark = (
                f"data.seq_len ({config.data.seq_len:,}) cuts off an answer in {len(cut):,} of the {len(part):,} pairs "
                f"{'held out from' if held_out and split else 'of'} {corpus.name}. {len(useless):,} of those have no "
                f"difference left, and are left out. Raise it to {lengths[part].max() - 1:,} for all to fit."
            )

    def read(self, number: int, array: str = "tokens") -> list[np.ndarray]:
        spans = zip(self.starts[number].tolist(), self.counts[number].tolist(), strict=True)
        return [self.corpus.read(*span, array) for span in spans]

    def can_tell_apart(self, number: int) -> bool:
        chosen, rejected = self.read(number)
        return not np.array_equal(chosen, rejected) and all(mask[1:].any() for mask in self.read(number, "mask"))

    def __len__(self) -> int:
        return len(self.numbers)

    def identity(self) -> str:
        """The split and the length are keys of the config, but they also change what each number stands for."""
        return hashlib.sha256(self.corpus.identity().encode() + self.numbers.astype("<i8").tobytes()).hexdigest()[:32]

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        number = self.numbers[index]
        sample = {name: np.zeros(field.shape, field.dtype) for name, field in self.fields.items()}
        for side, (ids, mask) in enumerate(zip(self.read(number), self.read(number, "mask"), strict=True)):
            for name, values in dict(inputs=ids[:-1], targets=ids[1:], in_answer=mask[1:]).items():
                sample[name][side, : len(values)] = values
        return sample | {"weights": np.ones((), np.float32)}


class PairSources(ExampleSources):
    def check_name(self, source: Source) -> None:
        if holds_tokens(self.find(source)[0]):
            raise DataError(
                f"{source.path} holds tokens. DPO reads raw files, with the fields 'chosen' and 'rejected'."
            )
        self.files(source)

    def encoder(self, tokenizer: Tokenizer, source: Source) -> Encoder:
        data = self.config.data
        return PairEncoder(tokenizer, None, data.chat_template, data.skip_bad_lines, data.split_special_tokens)

    def examples(self, source: Source, held_out: bool) -> Examples:
        if source.path == "builtin":
            raise ConfigError("DPO needs pairs. Set data.train to a file with the fields 'chosen' and 'rejected'.")
        self.check_name(source)
        corpus = self.corpus(source)
        self.check_ids(corpus)
        pairs = Pairs(self.config, corpus, self.split_of(source), held_out)
        if pairs.remark and pairs:
            warn_once(pairs.remark)
        return pairs

    def check_ids(self, corpus: Corpus) -> None:
        size = self.config.model.vocab_size
        if corpus.shards[0].manifest["vocab_size"] > size:  # as some tokenizers have spare tokens that no text uses
            for start in range(0, len(corpus), 2**24):
                if (largest := corpus.read(start, 2**24).max()) >= size:
                    raise DataError(
                        f"{corpus.name} has the token id {largest}, and model.vocab_size is {size:,}. Raise it."
                    )
