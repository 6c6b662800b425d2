"""The order of the samples. A batch is a function of the seed and the step, and of nothing about the hardware."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.data.samples import Sample, Samples, Windows, spread
from jaxlm.data.sources import held_out_samples, source_names, tokenizer_of, training_samples

HostBatch = dict[str, np.ndarray]

PREFETCHED = 4


def stack(samples: Sequence[Sample]) -> HostBatch:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def endless(samples: Samples, shuffle: bool, seed: int) -> Any:
    """Epoch after epoch, each in an order of its own that is computed index by index and never stored."""
    import grain  # takes seconds, so only once the input is known to be good

    dataset = grain.MapDataset.source(samples)
    if shuffle and isinstance(samples, Windows):
        # Grain adds the epoch to the seed. Hashing it keeps seed 1 from repeating the second epoch of seed 0.
        dataset = dataset.shuffle(int(np.random.SeedSequence(seed).generate_state(1)[0]))
    return dataset.repeat()


class TrainingBatches:
    def __init__(self, config: Config, workdir: Path | None = None) -> None:
        self.size, self.phases = config.train.global_batch, phases(config)
        self.samples = {spec: training_samples(config, spec, workdir) for spec in source_names(config)}
        self.streams = {
            spec: endless(samples, config.data.shuffle, config.train.seed) for spec, samples in self.samples.items()
        }

    def identities(self) -> list[str]:
        """What a resume compares, to know that the tokens are the same wherever the files now are."""
        return [s.corpus.identity if isinstance(s, Windows) else "synthetic" for s in self.samples.values()]

    def batch(self, step: int) -> HostBatch:
        """The batch that is used after `step` steps."""
        *before, phase = (phase for phase in self.phases if phase.start <= step)
        steps_on_source = step - phase.start + sum(other.steps for other in before if other.source == phase.source)
        stream = self.streams[phase.source]
        return stack([stream[steps_on_source * self.size + row] for row in range(self.size)])

    def prefetched(self, start: int, stop: int, place: Callable[[HostBatch], Any]) -> Iterable[Any]:
        """The batches of those steps, read and placed on the devices by a thread that runs ahead."""
        import grain

        batches = grain.MapDataset.range(start, stop).map(lambda step: place(self.batch(step)))
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCHED))


class HeldOutBatches:
    """The same batches at every evaluation. Each token counts once: rows past the end have weight 0."""

    def __init__(self, config: Config, samples: Samples) -> None:
        self.samples, self.size = samples, config.train.global_batch
        self.indices = list(spread(len(samples), (config.eval.batches or len(samples)) * self.size))
        self.tokenizer = tokenizer_of(config) if isinstance(samples, Windows) else None

    def __iter__(self) -> Iterator[HostBatch]:
        for start in range(0, len(self.indices), self.size):
            rows = [self.samples[index] for index in self.indices[start : start + self.size]]
            blank = {name: np.zeros_like(values) for name, values in rows[0].items()}
            yield stack(rows + [blank] * (self.size - len(rows)))

    def count_bytes(self, batch: HostBatch) -> int:
        """The bytes of text that the targets stand for; 0 without a tokenizer."""
        if self.tokenizer is None:
            return 0
        rows = zip(batch["targets"], batch["weights"], strict=True)
        return sum(self.tokenizer.count_bytes(targets[weights > 0]) for targets, weights in rows)


def held_out_batches(config: Config, workdir: Path | None) -> HeldOutBatches | None:
    samples = held_out_samples(config, workdir) if config.eval.every else None
    return HeldOutBatches(config, samples) if samples else None
