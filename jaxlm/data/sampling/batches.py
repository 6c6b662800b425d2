"""The order of the samples. A sample is a function of the seed and its number, and of nothing about the hardware."""

import bisect
import collections
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.base.errors import ConfigError
from jaxlm.base.threads import map_on_threads
from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.config.sources import key_of, training_sources
from jaxlm.data.sampling import mixing
from jaxlm.data.sampling.ahead import THREADS_FOR_A_BATCH, ReadAhead, is_remote
from jaxlm.data.sampling.examples import Examples, RandomExamples
from jaxlm.data.sampling.growth import Grown, GrownStream
from jaxlm.data.sampling.replay import Replay
from jaxlm.data.sampling.samples import Sample, Samples, Synthetic, Windows
from jaxlm.data.sampling.shuffle import Ordered, endless_indices
from jaxlm.data.sampling.sources import Sources
from jaxlm.data.sampling.usage import usage_of

HostBatch = dict[str, np.ndarray]
# After a rollback or a changed mixture: a step, and how many samples of each source count as used by then.
Detours = Sequence[tuple[int, Mapping[str, int]]]

PREFETCHED = 4
MOST_WORKERS = 32


def stack(samples: Sequence[Sample], rows: int, like: Sample | None = None) -> HostBatch:
    """Rows past the samples are all zeros, and so have weight 0."""
    batch = {name: np.zeros((rows, *values.shape), values.dtype) for name, values in (like or samples[0]).items()}
    for row, sample in enumerate(samples):
        for name, values in sample.items():
            batch[name][row] = values
    return batch


def identity_of(samples: Samples) -> str:
    if isinstance(samples, Examples | Grown):
        return samples.identity()
    corpus = getattr(samples, "corpus", None)
    return corpus.identity() if corpus else "synthetic"


def read_each(read: Callable[[Any], Sample], items: Sequence[Any], sources: Collection[Samples]) -> list[Sample]:
    """Slow samples go to Grain's workers. Those are threads, since decoding an image releases Python's lock."""
    if any(map(is_remote, sources)):
        return map_on_threads(read, items, THREADS_FOR_A_BATCH)
    if not (items and any(getattr(samples, "is_slow", False) for samples in sources)):
        return [read(item) for item in items]
    import grain

    options = grain.ReadOptions(num_threads=min(os.cpu_count() or 1, MOST_WORKERS))
    return list(grain.MapDataset.source(items).map(read).to_iter_dataset(options))


class Period(NamedTuple):
    """Samples that are drawn from one mixture."""

    first: int
    names: tuple[str, ...]
    weights: tuple[int, ...]
    used: collections.Counter[str]  # of each source, before this period


class Schedule:
    """Which source each sample comes from, and which of that source's samples it is. It needs no data."""

    def __init__(self, config: Config, detours: Detours = ()) -> None:
        self.sizes = batch_sizes(config.train)
        self.periods = list[Period]()
        name_of = {key_of(source): source.name for source in training_sources(config)}
        given = dict(detours)
        for step in sorted({*given, *(phase.start for phase in phases(config))}):
            first = self.sizes.samples_before(step)
            phase = next(p for p in reversed(phases(config)) if p.start <= step)
            names = tuple(name_of[key_of(source)] for source in phase.sources)
            weights = mixing.whole_weights([source.weight for source in phase.sources])
            used = given[step] if step in given else self.used(first) if step else {}
            self.periods.append(Period(first, names, weights, collections.Counter(used)))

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
        self.config = sources.config
        self.schedule = Schedule(sources.config)
        sources.check_names()
        self.samples = sources.all_training()

    @functools.cached_property
    def streams(self) -> dict[str, Any]:
        return {name: self.endless(samples) for name, samples in self.samples.items()}

    def endless(self, samples: Samples) -> Any:
        data = self.config.data
        train = self.config.train
        if isinstance(samples, Grown):
            return GrownStream(samples, train.seed if data.shuffle else None, data.shuffle_block)
        if data.order != "jaxlm":
            if not isinstance(samples, Windows):
                raise ConfigError(
                    f"data.order ({data.order}) is for plain text, not chat or synthetic data. Set it to jaxlm."
                )
            wanted = train.samples or self.schedule.sizes.samples_before(train.steps)
            samples = Replay(samples.corpus, samples.form, train.seed, wanted)
        is_shuffled = data.shuffle and not isinstance(samples, Replay | Synthetic | RandomExamples)
        indices = endless_indices(len(samples), train.seed if is_shuffled else None, data.shuffle_block)
        return indices if isinstance(samples, Examples) else Ordered(samples, indices)

    def epoch(self, name: str, number: int) -> int:
        """Of that source's sample."""
        stream = self.streams[name]
        return stream.epoch(number) if isinstance(stream, GrownStream) else number // len(self.samples[name])

    def sample(self, place: tuple[str, int]) -> Sample:
        """The stream of an encoder's source holds indices, and each example is drawn afresh."""
        name, number = place
        samples = self.samples[place[0]]
        if not isinstance(samples, Examples):
            return self.streams[name][number]
        rng = np.random.default_rng([self.config.train.seed, 1, number])
        return samples.draw(self.streams[name][number], rng, is_training=True)

    def batch(self, step: int, rows: Sequence[int] | None = None) -> HostBatch:
        """The batch that is used after `step` steps, or those of its rows, in rising order."""
        rows = range(self.config.train.global_batch) if rows is None else rows
        places = self.schedule.rows(step)
        samples = read_each(self.sample, [places[row] for row in rows if row < len(places)], self.samples.values())
        batch = stack(samples, len(rows), like=None if samples else self.samples[places[0][0]][0])
        if self.config.train.loss_average == "sample":
            batch["weights"] /= np.maximum(batch["weights"].sum(axis=1, keepdims=True), 1)
        return batch

    def prefetched(
        self, start: int, stop: int, place: Callable[[HostBatch], Any], rows: Sequence[int] | None = None
    ) -> Iterable[Any]:
        """The batches of those steps, read and placed on the devices by a thread that runs ahead."""
        import grain

        def read(step: int) -> HostBatch:
            return self.batch(step, rows)

        count = self.config.train.global_batch if rows is None else len(rows)
        source = ReadAhead(read, stop, count) if any(map(is_remote, self.samples.values())) else read
        batches = grain.MapDataset.range(start, stop).map(lambda step: place(source(step)))
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCHED))

    @functools.cached_property
    def identities(self) -> dict[str, str]:
        """Each changes with its source's tokens, and not with its name or with where the files are."""
        found = [identity_of(samples) for samples in self.samples.values()]
        return {name: f"{found[i]}.{found[:i].count(found[i])}" for i, name in enumerate(self.samples)}

    def follow(self, detours: Detours) -> None:
        """Here, as in a checkpoint, sources go by their identity. One that has left the run keeps its count."""
        names = {identity: name for name, identity in self.identities.items()}
        self.schedule = Schedule(
            self.config, [(s, {names.get(k, k): n for k, n in used.items()}) for s, used in detours]
        )

    def used(self, steps: int) -> dict[str, int]:
        """The samples that each source has given after `steps`, by its identity."""
        counts = self.schedule.used(self.schedule.sizes.samples_before(steps))
        return {self.identities.get(name, name): count for name, count in counts.items()}

    def usage(self) -> list[dict[str, Any]]:
        """For each source, what the whole run takes of it, and what was lost on the way."""
        used = self.used(self.config.train.steps)
        return [
            usage_of(source, self.samples[source.name], used.get(self.identities[source.name], 0))
            for source in training_sources(self.config)
        ]
