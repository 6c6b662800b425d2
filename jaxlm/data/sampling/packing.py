"""Packs whole conversations into rows, each hidden from the others."""

import bisect
import collections

import numpy as np

from jaxlm.base.threads import map_on_threads
from jaxlm.data.remote.store import CONNECTIONS
from jaxlm.data.sampling.samples import Form, Sample
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.derived import corpus_arrays


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item: in order, each goes into the fullest row that has room for it."""
    rooms: list[int] = []  # the distinct amounts of room left, ascending
    rows_with: dict[int, list[int]] = collections.defaultdict(list)
    result = np.empty(len(sizes), np.int64)
    opened = 0
    for item, size in enumerate(sizes.tolist()):
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            room = capacity
            row = opened
            opened = opened + 1
        else:
            room = rooms[at]
            row = rows_with[rooms[at]].pop()
            if not rows_with[room]:
                del rooms[at]
        result[item] = row
        if not rows_with[room - size]:
            bisect.insort(rooms, room - size)
        rows_with[room - size].append(row)
    return result


def pack(corpus: Corpus, length: int) -> dict[str, np.ndarray]:
    """The conversations' starts and counts of tokens, row after row, and where in those each row begins."""
    starts, lengths = corpus.sequences()
    long = np.flatnonzero(lengths > length + 1)

    def has_no_target(start: int) -> bool:
        return not corpus.read(start + 1, length, "mask").any()

    is_useless = map_on_threads(has_no_target, starts[long].tolist(), CONNECTIONS if corpus.is_remote else 1)
    useless = long[np.array(is_useless, bool)]
    counts = np.delete(lengths, useless).clip(max=length + 1)
    rows = best_fit(counts - 1, length)
    by_row = np.argsort(rows, kind="stable")
    return {
        "starts": np.delete(starts, useless)[by_row],
        "counts": counts[by_row],
        "row_starts": np.concatenate([[0], np.cumsum(np.bincount(rows))]),
        "tally": np.array([len(starts), len(long), len(useless)]),
    }


class PackedConversations:
    """One of n tokens takes n - 1 places, since its last is only a target. One that does not fit loses its end."""

    def __init__(self, corpus: Corpus, form: Form) -> None:
        self.corpus = corpus
        self.form = form
        length = form.data.seq_len
        arrays = corpus_arrays(corpus, ["packing", length], lambda: pack(corpus, length))
        self.starts = arrays["starts"]
        self.counts = arrays["counts"]
        self.row_starts = arrays["row_starts"]
        self.total, self.cut, self.dropped = arrays["tally"][:].tolist()

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    def __getitem__(self, index: int) -> Sample:
        members = slice(self.row_starts.item(index), self.row_starts.item(index + 1))
        spans = list(zip(self.starts[members].tolist(), self.counts[members].tolist(), strict=True))
        tokens = [self.form.checked(self.corpus, *span) for span in spans]
        return self.form.sample(
            inputs=np.concatenate([each[:-1] for each in tokens], dtype=np.int32),
            targets=np.concatenate([each[1:] for each in tokens], dtype=np.int32),
            weights=np.concatenate([self.corpus.read(*span, "mask")[1:] for span in spans], dtype=np.float32),
            ends=np.concatenate([np.arange(2, count + 1) == count for _, count in spans]),
            isolate=True,
        )
