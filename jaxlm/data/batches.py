"""The order of the samples. A sample is a function of the seed and its number, and of nothing about the hardware."""

import bisect
import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.errors import ConfigError
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.config.sources import key_of, training_sources
from jaxlm.data import mixing
from jaxlm.data.replay import Replay
from jaxlm.data.samples import Sample, Samples, Synthetic, Windows
from jaxlm.data.sources import Sources
from jaxlm.data.usage import usage_of

HostBatch = dict[str, np.ndarray]

PREFETCHED = 4


def stack(samples: Sequence[Sample], rows: int) -> HostBatch:
    """Rows past the samples are all zeros, and so have weight 0."""
    batch = {name: np.zeros((rows, *values.shape), values.dtype) for name, values in samples[0].items()}
    for row, sample in enumerate(samples):
        for name, values in sample.items():
            batch[name][row] = values
    return batch


class Period(NamedTuple):
    """Samples that are drawn from one mixture."""

    first: int
    names: tuple[str, ...]
    weights: tuple[int, ...]
    used: collections.Counter[str]  # of each source, before this period


class Schedule:
    """Which source each sample comes from, and which of that source's samples it is. It needs no data."""

    def __init__(self, config: Config) -> None:
        self.sizes, self.periods = batch_sizes(config.train), list[Period]()
        name_of = {key_of(source): source.name for source in training_sources(config)}
        for phase in phases(config):
            first = self.sizes.samples_before(phase.start)
            names = tuple(name_of[key_of(source)] for source in phase.sources)
            weights = mixing.whole_weights([source.weight for source in phase.sources])
            self.periods.append(Period(first, names, weights, self.used(first) if first else collections.Counter()))

    def period(self, number: int) -> Period:
        return self.periods[bisect.bisect_right(self.periods, number, key=lambda period: period.first) - 1]

    def used(self, samples: int) -> collections.Counter[str]:
        """How many of the run's first `samples` each source gives."""
        first, names, weights, before = self.period(samples)
        return before + collections.Counter(dict(zip(names, mixing.counts(weights, samples - first), strict=True)))

    def rows(self, step: int) -> list[tuple[str, int]]:
        """The source of each row of the batch that is used after `step` steps, and the samples it gave before."""
        start = self.sizes.samples_before(step)
        first, names, weights, before = self.period(start)
        dealt = (mixing.deal(weights, start - first + row) for row in range(self.sizes.size(step)))
        return [(names[source], before[names[source]] + number) for source, number in dealt]


class TrainingBatches:
    def __init__(self, sources: Sources) -> None:
        self.config, self.schedule = sources.config, Schedule(sources.config)
        sources.check_names()
        self.samples = {source.name: sources.training(source) for source in training_sources(self.config)}

    @functools.cached_property
    def streams(self) -> dict[str, Any]:
        return {name: self.endless(samples) for name, samples in self.samples.items()}

    def endless(self, samples: Samples) -> Any:
        """Epoch after epoch, each in an order of its own that is computed index by index and never stored."""
        import grain  # takes seconds, so only once the input is known to be good

        data, train = self.config.data, self.config.train
        if data.order != "jaxlm":
            if not isinstance(samples, Windows):
                raise ConfigError(
                    f"data.order ({data.order}) is for plain text, not chat or synthetic data. Set it to jaxlm."
                )
            wanted = train.samples or self.schedule.sizes.samples_before(train.steps)
            samples = Replay(samples.corpus, samples.form, train.seed, wanted)
        dataset = grain.MapDataset.source(samples)
        if data.shuffle and not isinstance(samples, Replay | Synthetic):
            # Grain adds the epoch to the seed. Hashing it keeps seed 1 from repeating the second epoch of seed 0.
            dataset = dataset.shuffle(int(np.random.SeedSequence(train.seed).generate_state(1)[0]))
        return dataset.repeat()

    def batch(self, step: int) -> HostBatch:
        """The batch that is used after `step` steps."""
        samples = [self.streams[name][number] for name, number in self.schedule.rows(step)]
        batch = stack(samples, self.config.train.global_batch)
        if self.config.train.loss_average == "sample":
            batch["weights"] /= np.maximum(batch["weights"].sum(axis=1, keepdims=True), 1)
        return batch

    def prefetched(self, start: int, stop: int, place: Callable[[HostBatch], Any]) -> Iterable[Any]:
        """The batches of those steps, read and placed on the devices by a thread that runs ahead."""
        import grain

        batches = grain.MapDataset.range(start, stop).map(lambda step: place(self.batch(step)))
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCHED))

    @functools.cached_property
    def identities(self) -> dict[str, str]:
        """Each changes with its source's tokens, and not with where the files are."""
        return {
            name: corpus.identity() if (corpus := getattr(s, "corpus", None)) else "synthetic"
            for name, s in self.samples.items()
        }

    def history(self, steps: int) -> list[Any]:
        """Equal for two runs only if their first `steps` took the same samples. What comes later may differ."""
        taken, identity = self.schedule.sizes.samples_before(steps), self.identities
        used = sorted([identity[name], count] for name, count in self.schedule.used(taken).items() if count)
        # A replayed order is shuffled over the whole run, so it changes with the run's length.
        return used if self.config.data.order == "jaxlm" else [*used, self.config.train.steps]

    def usage(self) -> list[dict[str, Any]]:
        """For each source, what the whole run takes of it, and what was lost on the way."""
        used = self.schedule.used(self.schedule.sizes.samples_before(self.config.train.steps))
        return [
            usage_of(source, self.samples[source.name], used[source.name]) for source in training_sources(self.config)
        ]
