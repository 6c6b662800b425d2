"""What a resume and a report read of a long log. `benchmarks/unattended.py` measures whole runs."""

import json
import random

import numpy as np
import psutil
import pytest

from jaxlm.monitor.metrics_file import MetricsFile, read_rows
from jaxlm.monitor.report.digest import DIGEST_NAME, read_log


def write_rows(folder, rows, tail=""):
    with (folder / "metrics.jsonl").open("a") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows) + tail)


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    result = work()
    return psutil.Process().io_counters().read_chars - before, result


def test_rewinding_leaves_what_a_filter_of_every_row_would(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.monitor.metrics_file.FIRST_STRIDE", 50)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    rng = random.Random(0)
    file = MetricsFile(tmp_path, None)
    expected = []
    step = 0
    for _ in range(150):
        more = []
        for _ in range(rng.randrange(12)):
            step += 1
            kinds = [{"event": "stage"}, {"loss": 1.0}, {"event": "skip"}, {"eval_loss": 2.0}]
            more += [{"step": step, **kind} for kind in kinds if rng.random() < 0.5]
        write_rows(tmp_path, more, tail=rng.choice(["", '{"step": 1, "lo', '{"step": 1}', "\0\0\n"]))
        step = max(step - rng.choice([0, 1, 3, 15]), 0)
        is_rollback = rng.random() < 0.5
        file.rewind(step, keep_events=is_rollback)
        marked = [
            row | {"undone": True} if is_rollback and "event" in row and row["step"] > step else row
            for row in expected + more
        ]
        expected = [row for row in marked if row["step"] <= step or "undone" in row]
        assert list(map(json.loads, file.path.read_text().splitlines())) == expected


def test_a_resume_reads_only_the_end_of_the_log(tmp_path):
    write_rows(tmp_path, ({"step": step, "loss": 1.0, "text": "x" * 1000} for step in range(1, 10_001)))
    count, _ = bytes_read_by(lambda: MetricsFile(tmp_path, 9990))
    assert count < 500_000
    assert [row["step"] for row in read_rows(tmp_path)] == list(range(1, 9991))


def logged(steps, level=3.0):
    for step in steps:
        loss = {1234: 40.0, 7777: None}.get(step, level - step / 1e5)
        yield {"step": step, "loss": loss, "tokens_per_second": step, "text": "x" * 100}
        yield from [{"step": step, "event": "skip"}] * (step % 10 == 0)
        yield from [{"step": step, "event": "straggler", "host": "a"}] * (step % 5000 == 0)


@pytest.fixture
def remembered(tmp_path, monkeypatch):
    """A folder whose first 20,000 steps a report has read, in many blocks."""
    monkeypatch.setattr("jaxlm.monitor.report.digest.BLOCK_BYTES", 2**18)
    write_rows(tmp_path, logged(range(1, 20_001)))
    read_log(tmp_path, remember=True)
    return tmp_path


def test_a_second_report_reads_only_new_rows_and_keeps_spikes_gaps_and_counts(remembered):
    write_rows(remembered, logged(range(20_001, 21_001)))
    count, digest = bytes_read_by(lambda: read_log(remembered, remember=False))
    assert count < (remembered / "metrics.jsonl").stat().st_size / 4
    loss = digest.series["loss"]
    assert len(loss.steps) < 7000 and {1, 1234, 7777, 21_000} <= set(loss.steps) and loss.last() == 3.0 - 0.21
    assert np.median(digest.speeds.items) == pytest.approx(10_500, abs=4)
    skips = digest.events_of("skip")
    assert skips.count == 2100 and [event["step"] for event in skips.items] == list(range(10, 21_001, 160))
    assert [(each["step"], each["times"]) for each in digest.suspects.values()] == [(20_000, 4)]


def test_a_report_forgets_rows_that_were_rewound(remembered):
    MetricsFile(remembered, 19_000)
    write_rows(remembered, logged(range(19_001, 21_001), level=9.0))
    loss = read_log(remembered, remember=False).series["loss"]
    assert loss.values[loss.steps > 19_000].min() > 8


@pytest.mark.parametrize("content", [b"", b"PK\3\4 cut short"])
def test_a_damaged_digest_is_passed_over(content, tmp_path):
    write_rows(tmp_path, logged([1, 2]))
    (tmp_path / DIGEST_NAME).write_bytes(content)
    assert read_log(tmp_path, remember=True).series["loss"].steps.tolist() == [1, 2]
