"""What became of each member, and their ranking. A member that has ended, well or not, has it in `result.json`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from jaxlm.base.errors import DataError, printable
from jaxlm.base.secrets import without_secrets
from jaxlm.config.resolve import phases
from jaxlm.monitor.metrics_file import read_rows
from jaxlm.sweep.members import Member
from jaxlm.sweep.record import read_versioned, write_versioned

FILE_NAME = "result.json"
Status = Literal["finished", "unfinished", "failed", "diverged"]
ORDER = get_args(Status)
FEWEST_SKIPPED = 3  # updates in a row, for a run that ends before it would have rolled back
LOSSES = ("eval_mixture_loss", "eval_loss", "loss")  # the first that the members have ranks them
# Under distill.teacher, the part of each loss that is the data's own.
OF_THE_DATA = {"eval_loss": "eval_cross_entropy", "loss": "cross_entropy"}


@dataclasses.dataclass(frozen=True)
class Result:
    status: Status
    step: int = 0
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    cause: str | None = None

    @property
    def is_final(self) -> bool:
        """The next command tries any other again."""
        return self.status in ("finished", "diverged")


def result_from_log(workdir: Path, has_ended: bool) -> Result:
    latest: dict[str, tuple[int, float | None]] = {}  # each loss, with its step
    rollbacks = 0
    skipped = 0  # the last updates, in a row
    row: dict[str, Any] = {}
    for row in read_rows(workdir):
        latest |= {name: (row["step"], row[name]) for name in (*LOSSES, *OF_THE_DATA.values()) if name in row}
        skipped = row.get("overflows_in_a_row", skipped)
        rollbacks += row.get("event") == "rollback"
    if row.get("event") == "gave_up":
        cause = f"at step {row['step']:,} {row['reason']}, after {rollbacks} rollbacks"
        return Result("diverged" if "finite" in row["reason"] else "failed", row["step"], cause=cause)
    stop = row["reason"] if row.get("event") == "stop" else None
    step = max((at for at, _ in latest.values()), default=0)
    losses = {name: x for name, (at, x) in latest.items() if x is not None and (has_ended or at == step)}
    if not has_ended:
        return Result("unfinished", step, losses, stop)
    judged = next((name for name in LOSSES if name in latest), None)
    if judged and judged not in losses:
        return Result("diverged", step, cause=f"its last {judged} is not finite")
    if skipped >= FEWEST_SKIPPED:
        return Result("diverged", step, cause=f"its last {skipped} updates were not finite")
    return Result("finished", step, losses, stop or (f"it took {rollbacks} rollbacks" if rollbacks else None))


def write_result(workdir: Path, result: Result) -> None:
    workdir.mkdir(exist_ok=True)  # a run that is refused leaves no folder
    write_versioned(workdir / FILE_NAME, dataclasses.asdict(result))


def forget_result(workdir: Path) -> None:
    (workdir / FILE_NAME).unlink(missing_ok=True)


def stored_result(workdir: Path) -> Result | None:
    way_out = "Delete it, and the sweep works it out again."
    content = read_versioned(workdir / FILE_NAME, way_out)
    try:
        return None if content is None else Result(**content)
    except TypeError:
        raise DataError(f"{workdir / FILE_NAME} is damaged. {way_out}") from None


def needs_training(member: Member) -> bool:
    result = stored_result(member.workdir)
    return not (result and result.is_final)


def result_of(member: Member) -> Result:
    return stored_result(member.workdir) or result_from_log(member.workdir, has_ended=False)


class Ranking:
    """The best first. Members that have no loss come after those that have one, and those that diverged last."""

    def __init__(self, members: Sequence[Member], results: Sequence[Result]) -> None:
        self.metric = choose_metric(members, results)
        if len({member.config.distill for member in members}) > 1:  # each mixes in the teacher in its own way
            whole = "loss" if self.metric == "loss" else "eval_loss"
            self.metric = OF_THE_DATA[whole]
            results = [with_default(result, self.metric, whole) for result in results]

        def place(pair: tuple[Member, Result]) -> tuple[int, int, float]:
            result = pair[1]
            behind = -result.step if result.status == "unfinished" else 0
            return ORDER.index(result.status), behind, result.losses.get(self.metric, math.inf)

        self.ranked = sorted(zip(members, results, strict=True), key=place)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            dict(
                workdir=str(member.workdir),
                overrides=without_secrets(member.overrides),
                loss=result.losses.get(self.metric),
                status=result.status,
                step=result.step,
                cause=result.cause,
            )
            for member, result in self.ranked
        ]

    def table(self) -> list[list[str]]:
        """The headings, and a row for each member."""
        keys = list(dict.fromkeys(key for member, _ in self.ranked for key in member.overrides))
        rows = [["rank", self.metric, *keys, "step", "folder", "status"]]
        for rank, run in enumerate(self.as_json(), 1):
            loss = "-" if run["loss"] is None else f"{run['loss']:.4f}" if run["loss"] < 1e4 else f"{run['loss']:.3g}"
            values = [str(run["overrides"].get(key, "-")) for key in keys]
            status = ": ".join(filter(None, [run["status"], run["cause"]]))
            rows.append([str(rank), loss, *values, f"{run['step']:,}", Path(run["workdir"]).name, status])
        return rows

    def text(self) -> str:
        rows = [[" ".join(printable(cell).split()) for cell in row] for row in self.table()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_default(result: Result, name: str, like: str) -> Result:
    """With no teacher, the whole loss is the data's."""
    default = {name: result.losses[like]} if like in result.losses else {}
    return dataclasses.replace(result, losses=default | result.losses)


def choose_metric(members: Sequence[Member], results: Sequence[Result]) -> str:
    """Losses that are weighted by different mixtures cannot be compared."""
    mixtures = {tuple(source.weight for source in phases(member.config)[-1].sources) for member in members}
    names = LOSSES if len(mixtures) == 1 else LOSSES[1:]
    judged = [result for result in results if result.status == "finished"] or results
    return next((name for name in names if any(name in result.losses for result in judged)), "loss")
