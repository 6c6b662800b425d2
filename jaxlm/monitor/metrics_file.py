"""`metrics.jsonl`: one JSON object on each line, each with its step."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.config.paths import write_whole

FILE_NAME = "metrics.jsonl"


def is_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):  # a line that a crash cut short
        return False


class MetricsFile:
    def __init__(self, workdir: Path, resumed_from: int) -> None:
        """Drops the rows of steps that will be taken again, so that each step has one."""
        self.path = workdir / FILE_NAME
        if not resumed_from and self.path.exists() and self.path.stat().st_size:  # of a run that saved nothing
            self.path.replace(workdir / "metrics.previous.jsonl")
        old = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        write_whole(self.path, b"".join(line for line in old if is_up_to(line, resumed_from)))

    def write(self, row: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        plain = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        with self.path.open("a") as file:
            file.write(json.dumps(plain) + "\n")
