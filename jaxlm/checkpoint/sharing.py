"""Shares the work on a checkpoint's files among a run's processes."""

import collections
import concurrent.futures
import heapq
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from jaxlm.base.threads import in_background
from jaxlm.cluster.peers import Peers

Result = TypeVar("Result")
OnProgress = Callable[[], None]

FILE_COST = 2**16  # opening a file takes about as long as moving so many bytes
THREADS = 4  # in each process


def balanced_shares(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Gives each file, the largest first, to the process that has the fewest bytes so far."""
    shares: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, index = loads[0]
        shares[index].append(name)
        heapq.heapreplace(loads, (load + sizes[name] + FILE_COST, index))
    return shares


def work_together(
    share: Iterable[str], work: Callable[[str], Result], peers: Peers, channel: str = "main"
) -> dict[str, Result]:
    """Each process calls `work` on the files of its own share, and gets the results of all."""
    waiting = collections.deque(share)
    results: dict[str, Result] = {}

    def take_files() -> None:
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            results[name] = work(name)

    try:
        for worker in concurrent.futures.as_completed([in_background(take_files) for _ in range(THREADS)]):
            worker.result()
    finally:
        waiting.clear()
    return dict(sorted(item for part in peers.all_gather(results, channel) for item in part.items()))
