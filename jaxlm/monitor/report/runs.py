"""Reads what a report needs of a run folder. The run may be unfinished, or have crashed."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from jaxlm.base.errors import DataError
from jaxlm.base.paths import nearest_path, nearest_run
from jaxlm.base.secrets import without_secrets
from jaxlm.config.parse import flattened
from jaxlm.monitor.report.digest import Digest, read_log
from jaxlm.monitor.report.series import Series


@dataclass
class RunLog:
    name: str
    config: dict[str, Any]  # by dotted keys
    record: dict[str, Any]
    log: Digest
    seconds: dict[str, float]
    folder: Path = Path()

    @property
    def series(self) -> dict[str, Series]:
        return self.log.series

    def last(self, key: str) -> float | None:
        return self.series[key].last() if key in self.series else None

    @property
    def step(self) -> int:
        return int(self.series["loss"].steps[-1]) if "loss" in self.series else 0


def read_object(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        content = orjson.loads(file.read_bytes())
        if isinstance(content, dict):
            return content
    return {}


def read_run(folder: Path, name: str, remember: bool = False) -> RunLog:
    if not folder.exists():
        raise DataError(f"{folder} is not a run folder: it does not exist.{nearest_path(folder)}")
    config = read_object(folder / "config.json")
    if not config or "train" not in config:
        hint = nearest_run(folder) or " Give one such as runs/quickstart."
        raise DataError(f"{folder} is not a run folder: it has no config.json of a run.{hint}")
    try:
        log = read_log(folder, remember)
    except OSError as error:
        raise DataError(f"{folder}/metrics.jsonl cannot be read: {error.strerror}.") from None
    record = read_object(folder / "run.json")
    seconds = read_object(folder / "time.json").get("seconds", {})
    return RunLog(name, flattened(without_secrets(config)), record, log, seconds, folder)
