"""The order of samples of Megatron Core's `GPTDataset` and of GPT-NeoX's `GPT2Dataset`, for comparing loss curves.

Both shuffle the documents of all the epochs together, cut that stream into windows, and shuffle the windows. So the
index covers the whole run, and the order depends on the run's length.
"""

import numpy as np

from jaxlm.data.sampling.samples import Form, Sample, text_sample
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.derived import corpus_arrays

# Megatron shuffles the last epoch by itself if the run takes less than this share of it.
SEPARATE_BELOW = 0.8


def shuffled_in_turn(rng: np.random.RandomState, *parts: np.ndarray) -> np.ndarray:
    for part in parts:
        rng.shuffle(part)
    return np.concatenate(parts)


def run_index(corpus: Corpus, order: str, length: int, seed: int, samples: int) -> dict[str, np.ndarray]:
    """Where each document stops in the corpus, their shuffled numbers and ends in the stream, and the windows."""
    starts, lengths = corpus.sequences()
    epochs = -(-(samples * length + 1) // len(corpus))

    def windows(epochs: int) -> int:
        return (epochs * len(corpus) - 1) // length

    from_last = samples - windows(epochs - 1)
    separate = order == "megatron" and epochs > 1 and from_last < int(SEPARATE_BELOW * windows(1))
    rng = np.random.RandomState(seed)
    numbers = np.arange(len(starts), dtype=np.int32)
    together = epochs - separate
    documents = shuffled_in_turn(rng, np.tile(numbers, together), np.tile(numbers, epochs - together))
    return {
        "stops": starts + lengths,
        "documents": documents,
        "ends": np.cumsum(lengths[documents]),
        "windows": shuffled_in_turn(rng, np.arange(windows(together)), np.arange(windows(together), windows(epochs))),
    }


class Replay:
    def __init__(self, corpus: Corpus, form: Form, seed: int, samples: int) -> None:
        self.corpus = corpus
        self.form = form
        self.length = form.data.seq_len
        settings = (form.data.order, self.length, seed, samples)
        arrays = corpus_arrays(corpus, list(settings), lambda: run_index(corpus, *settings), samples * self.length)
        self.stops = arrays["stops"]
        self.documents = arrays["documents"]
        self.ends = arrays["ends"]
        self.windows = arrays["windows"]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Sample:
        at = self.windows.item(index) * self.length
        spans = []
        stop = at + self.length + 1
        place = int(self.ends.searchsorted(at, "right"))
        while at < stop:
            end = self.ends.item(place)
            if end > at:
                spans.append((self.stops.item(self.documents.item(place)) - (end - at), min(end, stop) - at))
            at = end
            place = place + 1
        return text_sample(self.corpus, spans, self.form)
