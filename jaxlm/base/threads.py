"""Work that may never return."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """On a thread that does not hold up the exit. A wait for the result can have a time-out, and heeds signals."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()  # so it cannot be cancelled

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """For work that waits on a network. No more of it begins once some has failed."""
    if threads == 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    queue = collections.deque(enumerate(items))

    def work() -> None:
        while True:
            try:
                number, item = queue.popleft()
            except IndexError:
                return
            results[number] = function(item)

    workers = [in_background(work) for _ in range(min(threads, len(items)))]
    try:
        for worker in as_completed(workers):
            worker.result()
    finally:
        queue.clear()
    return [results[number] for number in range(len(items))]
