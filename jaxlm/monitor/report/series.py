"""A curve and a list, each of which keeps to a fixed size however much is added."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def finite(self) -> "Series":
        return Series(*(x[np.isfinite(self.values)] for x in self))

    def last(self) -> float | None:
        return next((float(x) for x in self.finite().values[::-1]), None)

    def joined(self, later: "Series") -> "Series":
        return Series(*map(np.concatenate, zip(self, later, strict=True)))

    def thinned(self, points: int) -> "Series":
        """Each stretch keeps its lowest and highest value, and one that is not a number. So spikes and gaps stay.

        A stretch is a power of two of steps, so a curve that is thinned again and again as it grows loses no more.
        """
        if len(self.steps) <= points:
            return self
        width = 2 ** np.ceil(np.log2(max(2 * np.ptp(self.steps) / points, 1)))
        stretches = self.steps // width
        is_gap = np.isnan(self.values)
        numbers = np.flatnonzero(~is_gap)
        rising = numbers[np.lexsort((self.values[numbers], stretches[numbers]))]
        kept = [np.array([0, len(self.steps) - 1]), numbers[-1:]]
        for places in (rising, rising[::-1], np.flatnonzero(is_gap)):
            kept.append(places[np.unique(stretches[places], return_index=True)[1]])
        places = np.unique(np.concatenate(kept))
        return Series(self.steps[places], self.values[places])


@dataclass
class Sample:
    """Every `stride`-th of the `count` items that were added."""

    items: list[Any] = field(default_factory=list)
    count: int = 0
    stride: int = 1

    def add(self, items: Sequence[Any], most: int) -> None:
        self.items += items[-self.count % self.stride :: self.stride]
        self.count += len(items)
        while len(self.items) > most:
            self.items = self.items[::2]
            self.stride *= 2
