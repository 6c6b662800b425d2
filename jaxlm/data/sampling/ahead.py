"""Reads remote samples long before their step. A read takes a round trip or two, so many are under way at once."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from jaxlm.base.threads import in_background
from jaxlm.data.remote.store import CONNECTIONS

Batch = TypeVar("Batch")

THREADS_FOR_A_BATCH = 32


def is_remote(samples: object) -> bool:
    """Samples that have no `corpus` say so themselves."""
    return getattr(getattr(samples, "corpus", samples), "is_remote", False)


class ReadAhead(Generic[Batch]):
    """Gives each step's batch once, in order, and has the next ones read meanwhile."""

    def __init__(self, read: Callable[[int], Batch], stop: int, rows: int) -> None:
        self.read = read
        self.stop = stop
        self.steps = CONNECTIONS // min(max(rows, 1), THREADS_FOR_A_BATCH)
        self.begun: dict[int, Future[Batch]] = {}

    def begin(self, step: int) -> Future[Batch]:
        return in_background(lambda: self.read(step))

    def __call__(self, step: int) -> Batch:
        for later in range(step, min(step + self.steps, self.stop)):
            if later not in self.begun:
                self.begun[later] = self.begin(later)
        return self.begun.pop(step).result()
