"""Boils `metrics.jsonl` down to what a report shows, which does not grow with the run.

A run keeps its digest beside the log, so that its next report reads only the rows that have come since.
"""

import collections
import contextlib
import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from jaxlm.base.paths import write_whole
from jaxlm.base.secrets import without_secrets
from jaxlm.monitor.metrics_file import FILE_NAME
from jaxlm.monitor.report.series import Sample, Series

DIGEST_NAME = ".report_digest.npz"
FORMAT = 1
TRAINING_SERIES = (
    *("loss", "lr", "grad_norm", "tokens_per_second", "tokens"),
    *("mfu", "moe_max_load", "masked_accuracy", "top1_accuracy"),  # not of every run
)
BLOCK_BYTES = 2**22
COMPARED_BYTES = 2**12  # they hold step times, so rows that were written again do not match
POINTS = 6000  # of a curve
POINTS_OF_A_PART = 1000  # of one source's or task's
SPEEDS = 10_000  # for their median
EVENTS = 200  # of each kind, and of the last


@dataclasses.dataclass
class Digest:
    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    speeds: Sample = dataclasses.field(default_factory=Sample)
    events: dict[str, Sample] = dataclasses.field(default_factory=dict)  # by their kind
    last_events: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    suspects: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # the last event of each bad host
    offset: int = 0  # the bytes of the log that it stands for

    def events_of(self, kind: str) -> Sample:
        return self.events.get(kind, Sample())

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        training = []
        others = collections.defaultdict(list)
        keys = ("step", *TRAINING_SERIES)
        for row in rows:
            if "event" in row:
                self.add_event(without_secrets(row))
            elif "loss" in row:
                training.append(tuple(map(row.get, keys)))
            else:
                for key in filter(is_score, row):
                    others[key].append((row["step"], row[key]))
        if training:
            steps, *columns = map(as_numbers, zip(*training, strict=True))
            for key, values in zip(TRAINING_SERIES, columns, strict=True):
                if key == "loss" or key in self.series or not np.isnan(values).all():
                    self.add_series(key, Series(steps, values))
        for key, pairs in others.items():
            self.add_series(key, Series(*map(as_numbers, zip(*pairs, strict=True))))

    def add_series(self, key: str, series: Series) -> None:
        if key == "tokens_per_second":
            self.speeds.add(series.finite().values.tolist(), SPEEDS)
        whole = self.series[key].joined(series) if key in self.series else series
        self.series[key] = whole.thinned(POINTS_OF_A_PART if "/" in key else POINTS)

    def add_event(self, event: dict[str, Any]) -> None:
        kind = str(event["event"])
        self.events.setdefault(kind, Sample()).add([event], EVENTS)
        self.last_events.append(event)
        del self.last_events[:-EVENTS]
        if kind in ("straggler", "wrong_bits"):
            who = str([event.get(key) for key in ("event", "host", "process", "device", "cause")])
            self.suspects[who] = event | {"times": self.suspects.get(who, {}).get("times", 0) + 1}


def is_score(key: str) -> bool:
    return key.startswith(("eval_", "tasks/")) and "seconds" not in key and key.partition("/")[0] != "eval_tokens"


def as_numbers(values: Any) -> np.ndarray:
    try:
        numbers = np.array(values, float)
    except (TypeError, ValueError):
        numbers = np.array([x if isinstance(x, int | float) else None for x in values], float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def parse_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            row = orjson.loads(line)
        except ValueError:  # cut short, or from a tool that writes NaN
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
        if type(row) is dict and type(row.get("step")) is int:
            yield row


def checksum_before(log: BinaryIO, offset: int) -> int:
    start = log.seek(max(offset - COMPARED_BYTES, 0))
    return zlib.crc32(log.read(offset - start))


def store_digest(digest: Digest, file: Path, log: BinaryIO) -> None:
    fields = dataclasses.asdict(digest) | {"series": list(digest.series)}
    header = {"format": FORMAT, "checksum": checksum_before(log, digest.offset), "fields": fields}
    content = io.BytesIO()
    np.savez(content, *map(np.stack, digest.series.values()), header=np.bytes_(json.dumps(header)))
    with contextlib.suppress(OSError):  # it only saves time
        write_whole(file, content.getvalue())


def stored_digest(file: Path, log: BinaryIO) -> Digest:
    """An empty one if there is none, or the log has since been rewound to before its end."""
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        with zipfile.ZipFile(file) as archive:
            arrays = {name: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
        header = json.loads(arrays["header.npy"].item())
        fields = header["fields"]
        if header["format"] == FORMAT and header["checksum"] == checksum_before(log, fields["offset"]):
            fields["series"] = {key: Series(*arrays[f"arr_{i}.npy"]) for i, key in enumerate(fields["series"])}
            fields["speeds"] = Sample(**fields["speeds"])
            fields["events"] = {kind: Sample(**each) for kind, each in fields["events"].items()}
            return Digest(**fields)
    return Digest()


def read_log(folder: Path, remember: bool) -> Digest:
    """Only the run itself may `remember`: another reader could meet half a row."""
    try:
        log = (folder / FILE_NAME).open("rb")
    except FileNotFoundError:
        return Digest()
    with log:
        digest = stored_digest(folder / DIGEST_NAME, log)
        log.seek(digest.offset)
        for lines in iter(lambda: log.readlines(BLOCK_BYTES), []):
            digest.add(parse_rows(lines))
        digest.offset = log.tell()
        if remember and digest.offset > BLOCK_BYTES:
            store_digest(digest, folder / DIGEST_NAME, log)
    return digest
