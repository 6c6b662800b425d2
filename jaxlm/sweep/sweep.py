"""A sweep from its grid to its table and its report."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, Interrupted, RunError
from jaxlm.checkpoint.run_folder import unwritable
from jaxlm.monitor.console import show_messages
from jaxlm.monitor.report.ladder import Laws
from jaxlm.monitor.signals import StopRequests
from jaxlm.sweep.members import Grid, Member, has_begun, warn_if_not_comparable
from jaxlm.sweep.record import read_record, taking_turns, write_record
from jaxlm.sweep.results import Ranking, needs_training, result_of
from jaxlm.sweep.running import Runner, check_members

REPORT_NAME = "report.html"

log = logging.getLogger("jaxlm")


@dataclasses.dataclass(frozen=True)
class Summary:
    ranking: Ranking
    report: Path | None
    laws: Laws
    error: BaseException | None  # what the command ends with, once it has printed this

    def as_json(self) -> dict[str, Any]:
        return {
            "metric": self.ranking.metric,
            "runs": self.ranking.as_json(),
            "scaling": self.laws.as_json(),
            "report": self.report and str(self.report),
        }

    def text(self) -> str:
        lines = ["", self.ranking.text(), "", *self.laws.formulas()]
        is_held_out = self.ranking.metric.startswith("eval_")
        if not is_held_out and any(result.status == "finished" for _, result in self.ranking.ranked):
            lines.append(
                "The ranking is by one training batch's loss. For a held-out one, see eval.every and data.split."
            )
        if self.report:
            lines.append(f"The report is {self.report}.")
        if isinstance(self.error, Interrupted):
            lines.append("The sweep has stopped. The same command goes on from here.")
        return "\n".join(lines).rstrip()


def run_sweep(grid: Grid, workdir: Path, only: int | None, requests: StopRequests) -> Summary:
    """With `only`, it trains that member alone. It ranks them all, as far as they have come."""
    show_messages()
    members = open_sweep(grid, workdir)
    chosen = members if only is None else [members[only]]
    pending = [member for member in chosen if needs_training(member)]
    log.info(f"The sweep in {workdir} has {len(members)} members, and this command trains {len(pending)}.")
    runner = Runner(requests)
    runner.train_all(pending)
    with taking_turns(workdir):  # so the last task of an array to end has the last word
        ranking = Ranking(members, [result_of(member) for member in members])
        is_last = all(result.status != "unfinished" for _, result in ranking.ranked)
        has_report = not runner.is_interrupted and (only is None or is_last)
        report, laws = write_sweep_report(workdir, ranking) if has_report else (None, Laws())
    return Summary(ranking, report, laws, closing_error(runner, ranking, only is None))


def open_sweep(grid: Grid, workdir: Path) -> list[Member]:
    """Nothing is written until every member has passed its checks."""
    members, _ = grid.members(workdir, read_record(workdir))
    warn_if_not_comparable(members)
    check_members([member for member in members if not has_begun(member.workdir)])
    try:
        with taking_turns(workdir):
            members, record = grid.members(workdir, read_record(workdir))  # another task may have written it since
            write_record(workdir, record)
    except OSError as error:
        raise unwritable(workdir, error) from None
    return members


def write_sweep_report(workdir: Path, ranking: Ranking) -> tuple[Path | None, Laws]:
    from jaxlm.monitor.report.page import Comparison, write_report  # Bokeh takes a second

    folders = [member.workdir for member, _ in ranking.ranked if has_begun(member.workdir)]
    finished = [member.workdir for member, result in ranking.ranked if result.status == "finished"]
    if not folders:
        return None, Laws()
    try:
        comparison = Comparison(ranking.table(), ranking.metric, finished)
        return workdir / REPORT_NAME, write_report(folders, workdir / REPORT_NAME, comparison=comparison)
    except Exception as error:  # the ranking must still be printed
        log.warning(f"The report was not written: {error}")
        return None, Laws()


def closing_error(runner: Runner, ranking: Ranking, is_whole_grid: bool) -> BaseException | None:
    if runner.is_interrupted:
        return Interrupted()
    if runner.failures:
        kind = RunError if 1 in runner.failures else ConfigError
        return kind(f"{len(runner.failures)} of the members failed, as the ranking says. The same command tries again.")
    if is_whole_grid and all(result.status == "diverged" for _, result in ranking.ranked):
        return RunError("Every member diverged. Add lower rates to --over.")
    return None
