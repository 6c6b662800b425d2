"""The batches of an evaluation: the same ones each time, in which each token counts once."""

from collections.abc import Iterator

from jaxlm.config.schema import Config
from jaxlm.data.sampling.batches import HostBatch, read_each, stack
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.samples import Samples, Synthetic, spread
from jaxlm.data.sampling.sources import Sources
from jaxlm.data.tokenize.tokenizer import Tokenizer


def sequences_to_score(config: Config) -> int | None:
    """Of each held-out set. None: all of them."""
    if config.eval.tokens:
        return -(-config.eval.tokens // config.data.seq_len)
    return config.eval.batches and config.eval.batches * config.train.global_batch


class HeldOutBatches:
    def __init__(self, config: Config, samples: Samples, tokenizer: Tokenizer | None) -> None:
        self.samples = samples
        self.size = config.train.global_batch
        self.indices = list(spread(len(samples), sequences_to_score(config) or len(samples)))
        # Bits per byte need text, and a loss that is known to be its cross-entropy.
        counts_bytes = not (isinstance(samples, Synthetic | Examples) or config.components.objective or config.teacher)
        self.tokenizer = tokenizer if counts_bytes else None

    def __iter__(self) -> Iterator[HostBatch]:
        for start in range(0, len(self.indices), self.size):
            indices = self.indices[start : start + self.size]
            yield stack(read_each(self.samples.__getitem__, indices, [self.samples]), self.size)

    def count_bytes(self, batch: HostBatch) -> int:
        """The bytes of text that the targets stand for; 0 without a tokenizer."""
        if self.tokenizer is None:
            return 0
        rows = zip(batch["inputs"], batch["targets"], batch["weights"] > 0, strict=True)
        return sum(self.tokenizer.count_bytes(targets[counts], inputs[counts]) for inputs, targets, counts in rows)


def held_out_batches(sources: Sources) -> dict[str, HeldOutBatches]:
    sets = sources.held_out() if sources.config.eval.every else {}
    return {name: HeldOutBatches(sources.config, samples, sources.any_tokenizer()) for name, samples in sets.items()}
