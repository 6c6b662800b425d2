"""The order of a source's samples: epoch after epoch, each computed index by index and never stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def endless_indices(count: int, seed: int | Sequence[int] | None, block: int = 1) -> Any:
    """Runs of `block` indices stay together, and those that fill no block come last in each epoch."""
    import grain  # takes seconds, so only once the input is known to be good

    indices = grain.MapDataset.range(max(count, 1))  # Grain refuses an empty one
    if seed is None or count < block:
        return indices.repeat()
    if block > 1:
        return InBlocks(count, block, endless_indices(count // block, seed))
    # Grain adds the epoch to the seed. Hashing it keeps seed 1 from repeating the second epoch of seed 0.
    return indices.shuffle(int(np.random.SeedSequence(seed).generate_state(1)[0])).repeat()


class InBlocks:
    def __init__(self, count: int, block: int, block_order: Any) -> None:
        self.count = count
        self.block = block
        self.block_order = block_order

    def __getitem__(self, number: int) -> int:
        epoch, place = divmod(number, self.count)
        turn, offset = divmod(place, self.block)
        blocks = self.count // self.block
        return self.block_order[epoch * blocks + turn] * self.block + offset if turn < blocks else place


class Ordered:
    """Samples by their number in such an order."""

    def __init__(self, samples: Any, indices: Any) -> None:
        self.samples = samples
        self.indices = indices

    def __getitem__(self, number: int) -> Any:
        return self.samples[self.indices[number]]
