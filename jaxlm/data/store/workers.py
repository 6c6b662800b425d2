"""Spreads jobs over processes. Threads would not do: parsing a record holds Python's lock."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from jaxlm.base.errors import DataError, RunError, error_message, is_transient

Tool = TypeVar("Tool")
Job = TypeVar("Job")
Result = TypeVar("Result")

_tool: Any = None  # of this worker


def usable_cores() -> int:
    """Those that a scheduler has given this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def start_worker(threads: int) -> None:
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizer's own
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends the workers
    threading.Thread(target=end_with_parent, daemon=True).start()


def in_worker(work: Callable[[Tool, Job], Result], make_tool: Callable[[], Tool], job: Job) -> Result:
    global _tool
    try:
        _tool = _tool or make_tool()
        return work(_tool, job)
    except DataError as error:
        if is_transient(error):  # its causes, which tell that, do not reach the parent
            raise RunError(error_message(error)) from None
        raise


def each_finished(
    work: Callable[[Tool, Job], Result], make_tool: Callable[[], Tool], jobs: Sequence[Job], workers: int | None
) -> Iterator[tuple[Job, Result]]:
    """In any order. Each worker makes its tool once. The first failure ends them all."""
    workers = min(workers or usable_cores(), len(jobs))
    if workers <= 1:
        tool = make_tool()
        yield from ((job, work(tool, job)) for job in jobs)
        return
    others = set(multiprocessing.active_children())
    threads = max(usable_cores() // workers, 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker, (threads,)) as pool:
        try:
            futures = {pool.submit(in_worker, work, make_tool, job): job for job in jobs}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        except BrokenExecutor:
            advice = "If memory ran out, lower --workers. Run the command again, and it goes on."
            raise RunError(f"A worker was killed. {advice}") from None
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
