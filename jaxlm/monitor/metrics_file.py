"""`metrics.jsonl`: one JSON object on each line, each with its step."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jaxlm.base.errors import DataError, RunError
from jaxlm.base.paths import nearest_path, nearest_run

FILE_NAME = "metrics.jsonl"
FIRST_STRIDE = 2**16  # bytes


def parse_row(line: bytes) -> dict[str, Any] | None:
    """None for a line that a crash cut short."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        row = json.loads(line)
        if line.endswith(b"\n") and isinstance(row["step"], int):
            return row
    return None


def read_rows(workdir: Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), (workdir / FILE_NAME).open("rb") as lines:
        yield from filter(None, map(parse_row, lines))


def read_metrics(workdir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a run's `metrics.jsonl`, in order. The run may be going on, or have been killed."""
    folder = Path(workdir).expanduser()
    if not folder.exists():
        raise DataError(f"The run folder {folder} does not exist.{nearest_path(folder)}")
    if not any((folder / name).is_file() for name in (FILE_NAME, "run.json")):
        fault = "it is a file" if folder.is_file() else f"it has no {FILE_NAME}"
        hint = nearest_run(folder) or " Give one such as runs/quickstart."
        raise DataError(f"{folder} is not a run folder: {fault}.{hint}")
    return list(read_rows(folder))


def latest_metrics(workdir: Path, step: int) -> dict[str, Any]:
    """The last value of each metric up to `step`, as the run that took that step returned them."""
    latest: dict[str, Any] = {}
    for row in read_rows(workdir):
        if row["step"] <= step and not any(key.partition("/")[0] in ("event", "stats") for key in row):
            latest.update(row)
    return {key: math.nan if x is None else x for key, x in latest.items()} | {"step": step}


def offset_before(file: BinaryIO, step: int) -> int:
    """The start of a line, before which only undone events can be from after `step`.

    Rows of metrics are in the order of their steps, so it goes back from the end in strides that double.
    """
    offset = file.seek(0, os.SEEK_END)
    stride = FIRST_STRIDE
    while offset > stride:
        offset -= stride
        stride *= 2
        file.seek(offset)
        file.readline()  # the rest of a line
        first = next((row for row in map(parse_row, file) if row and "event" not in row), None)
        if first and first["step"] <= step:
            return file.tell()
    return 0


class MetricsFile:
    def __init__(self, workdir: Path, resumed_from: int | None) -> None:
        self.path = workdir / FILE_NAME
        with self.writing():
            if resumed_from is None and self.path.exists() and self.path.stat().st_size:  # of a run that saved nothing
                self.path.replace(workdir / "metrics.previous.jsonl")
        self.rewind(resumed_from or 0)

    def rewind(self, step: int, keep_events: bool = False) -> None:
        """Drops the rows of steps that will be taken again, so that each step has one. It reads little else."""
        with self.writing(), self.path.open("a+b") as file:
            unchanged = file.seek(offset_before(file, step))
            kept = []
            is_changed = False
            for line in file:
                row = parse_row(line)
                stays = row is not None and (row["step"] <= step or "undone" in row)
                is_changed = is_changed or not stays
                if not is_changed:
                    unchanged += len(line)
                elif stays:
                    kept.append(line)
                elif row and keep_events and "event" in row:  # they tell why the run went back
                    kept.append(json.dumps(row | {"undone": True}).encode() + b"\n")
            file.truncate(unchanged)
            file.writelines(kept)
            file.flush()
            os.fsync(file.fileno())

    def write(self, row: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        plain = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        with self.writing(), self.path.open("a") as file:
            file.write(json.dumps(plain) + "\n")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path}: {error.strerror}. The checkpoints saved so far are whole. Make room or "
                "mend the storage, then run the same command again."
            ) from None
