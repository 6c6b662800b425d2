"""The runs that a report's branches came from, so that each curve goes back to step 0."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.monitor.report.runs import RunLog, read_object, read_run
from jaxlm.monitor.report.series import Series

JOINED = ("loss", "lr", "grad_norm")  # a branch's line begins at its parent's last point


def identity(record: dict[str, Any]) -> str | None:
    return record.get("history", {}).get("run")


def fork_of(run: RunLog) -> dict[str, Any] | None:
    """The parent's `run` and `folder`, and the `step`."""
    return run.record.get("history", {}).get("parent")


def up_to(series: Series, step: int) -> Series:
    return Series(*(x[series.steps <= step] for x in series))


def read_parent(branch: RunLog, fork: dict[str, Any]) -> RunLog | None:
    """Where it was, or else beside the branch, as after a move of both. A folder may since hold another run."""
    recorded = Path(fork["folder"])
    for folder in (recorded, branch.folder.resolve().parent / recorded.name):
        if identity(read_object(folder / "run.json")) == fork["run"]:
            try:
                return read_run(folder, folder.name)
            except DataError:
                continue
    return None


def find_ancestors(runs: Sequence[RunLog]) -> list[RunLog]:
    """Those that are not among the `runs`, each up to its last fork that leads to one."""
    known = {identity(run.record): run for run in runs}
    last_forks: dict[str, int] = {}
    waiting = list(runs)
    while waiting:
        branch = waiting.pop(0)
        fork = fork_of(branch)
        if fork is None:
            continue
        parent = None if fork["run"] in known else read_parent(branch, fork)
        if parent:
            known[fork["run"]] = parent
            waiting.append(parent)
        if parent or fork["run"] in last_forks:
            last_forks[fork["run"]] = max(fork["step"], last_forks.get(fork["run"], 0))
    return [cut_at(known[run], step) for run, step in last_forks.items()]


def cut_at(run: RunLog, step: int) -> RunLog:
    cut = {key: up_to(series, step) for key, series in run.series.items()}
    events = {
        kind: dataclasses.replace(sample, items=[event for event in sample.items if event["step"] <= step])
        for kind, sample in run.log.events.items()
    }
    log = dataclasses.replace(run.log, series={key: x for key, x in cut.items() if len(x.steps)}, events=events)
    return dataclasses.replace(run, log=log)


def parent_among(family: Sequence[RunLog], fork: dict[str, Any]) -> RunLog | None:
    return next((run for run in family if identity(run.record) == fork["run"]), None)


def joined_to_parent(run: RunLog, family: Sequence[RunLog]) -> RunLog:
    fork = fork_of(run)
    parent = parent_among(family, fork) if fork else None
    if not (fork and parent):
        return run
    series = dict(run.series)
    for key in set(JOINED) & series.keys() & parent.series.keys():
        before = up_to(parent.series[key], fork["step"])
        series[key] = Series(before.steps[-1:], before.values[-1:]).joined(series[key])
    return dataclasses.replace(run, log=dataclasses.replace(run.log, series=series))


def describe_fork(run: RunLog, family: Sequence[RunLog]) -> str:
    fork = fork_of(run)
    if fork is None:
        return "the first of its line"
    parent = parent_among(family, fork)
    name = parent.name if parent else f"{fork['folder']}, whose log is no longer there,"
    return f"a branch of {name} from step {fork['step']:,}"
