"""Says why a run's processes have not met. JAX's service tells nothing until all of them are there.

A process that has to wait keeps an empty file in `.arrivals/` of the run folder. The name holds its flags and a count
that it raises, so one listing shows who is waiting now, with no clock and whatever earlier starts have left. The files
only explain: a run starts without them.
"""

import contextlib
import itertools
import platform
import time
import uuid
from collections.abc import Generator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxlm.base.errors import ConfigError, RunError, some
from jaxlm.cluster.place import Place

FOLDER = ".arrivals"
TICK_SECONDS = 0.5
PROCESSES_FOR_A_TICK = 64  # more of them list the folder less often
PARTING_TICKS = 3  # after finding a fault, for the others to find it too


class Arrival(NamedTuple):
    number: str
    count_given: str
    address: str
    host: str
    token: str

    def file_name(self, tick: int) -> str:
        return "+".join(quote(part, safe="") for part in (*self, str(tick)))


def other_count(index: object, count: object, first_count: object) -> str:
    return f"Process {index} has --num_processes={count}, and process 0 has {first_count}. Give all the same."


def await_others(starting: futures.Future[Any], place: Place, workdir: Path, seconds: float) -> None:
    """Returns when `starting` is done. Raises if the processes' flags conflict, or at the time-out."""
    deadline = time.monotonic() + seconds
    pause = TICK_SECONDS * max(place.count / PROCESSES_FOR_A_TICK, 1)
    came: set[Arrival] = set()
    conflict = None
    with contextlib.closing(listings(place, workdir / FOLDER)) as waiting:
        while not futures.wait([starting], pause).done:
            present = next(waiting)
            if not conflict and (conflict := find_conflict(present & came)):
                deadline = time.monotonic() + PARTING_TICKS * pause
            came |= present
            if time.monotonic() > deadline:
                raise ConfigError(conflict) if conflict else RunError(why_not_met(place, came))


def listings(place: Place, folder: Path) -> Generator[set[Arrival], None, None]:
    """At each turn, this process and those that have raised their count since the turn before."""
    own = Arrival(str(place.index), str(place.count), place.address, platform.node(), uuid.uuid4().hex[:8])
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    before: set[str] | None = None
    try:
        for tick in itertools.count():
            names = before or set()
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / own.file_name(tick)).touch()
                (folder / own.file_name(tick - 1)).unlink(missing_ok=True)
                names = {file.name for file in folder.iterdir()}
            fresh = [name.split("+")[:-1] for name in names - before] if before is not None else []
            before = names
            yield {own} | {Arrival(*map(unquote, parts)) for parts in fresh if len(parts) == len(own)}
    finally:
        with contextlib.suppress(OSError):
            (folder / own.file_name(tick)).unlink()
            for each in made or [folder]:
                each.rmdir()


def find_conflict(present: set[Arrival]) -> str | None:
    by_number: dict[str, Arrival] = {}
    for arrival in sorted(present):
        other = by_number.setdefault(arrival.number, arrival)
        if other != arrival:
            return (
                f"Two processes have --process_id={arrival.number}, on {other.host} and {arrival.host}. Give each its "
                "own, and each run its own --workdir."
            )
        first = by_number.get("0", arrival)
        if arrival.count_given != first.count_given:
            return other_count(arrival.number, arrival.count_given, first.count_given)
    return None


def why_not_met(place: Place, came: set[Arrival]) -> str:
    numbers = {arrival.number for arrival in came}
    missing = [str(index) for index in range(place.count) if str(index) not in numbers]
    if missing:
        return (
            f"Of {place.count} processes, these did not join within cluster.start_timeout: {some(missing, 20)}. Check "
            f"--num_processes, and that they run with this --workdir and --coordinator={place.address}."
        )
    first = min(came)
    astray = [f"process {each.number} has {each.address}" for each in sorted(came) if each.address != first.address]
    opening = "All the processes started, but did not meet within cluster.start_timeout."
    if astray:
        return f"{opening} Process 0 has --coordinator={first.address}, and {some(astray)}. Give all the same."
    return (
        f"{opening} Check that --coordinator={place.address} is an address of {first.host}, where process 0 runs, that "
        "the others can reach it, and that none of them has died since."
    )
