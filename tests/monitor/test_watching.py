"""Trackers, statistics and the split of time, on real runs."""

import json
import shutil
import socket
import subprocess
import threading
import time
import urllib.request

import numpy as np
import pytest

import jaxlm
from benchmarks.processes import free_port
from jaxlm.config.schema import Prometheus
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.monitor.clock import Clock
from jaxlm.monitor.recorder import Recorder
from jaxlm.monitor.services import PrometheusEndpoint, has_wandb_key
from jaxlm.monitor.trackers import Trackers
from tests.helpers import rows, stored_arrays, tiny

pytestmark = pytest.mark.usefixtures("two_devices")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetched(port, path):
    with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=5) as answer:
        return answer.read().decode()


@pytest.mark.slow
def test_tensorboard_reads_one_curve_and_the_time_adds_up_across_a_restart(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def seconds():
        return json.loads((tmp_path / "time.json").read_text())["seconds"]

    began = time.monotonic()
    jaxlm.train(tiny(checkpoint=dict(every=2), train=dict(stop_at=5)), tmp_path)
    wall, first = time.monotonic() - began, seconds()
    shutil.rmtree(tmp_path / "checkpoints/5")  # as if it had been killed
    batch = TrainingBatches.batch
    monkeypatch.setattr(
        TrainingBatches, "batch", lambda self, step, rows: time.sleep(step == 5) or batch(self, step, rows)
    )
    began = time.monotonic()
    jaxlm.train(tiny(checkpoint=dict(every=2)), tmp_path)
    assert sum(seconds().values()) == pytest.approx(wall + time.monotonic() - began, abs=0.3)
    assert first["lost"] == 0 < seconds()["lost"] and seconds()["data_wait"] > first["data_wait"]
    assert min(seconds()[part] for part in ("start_up", "compile", "steps", "evaluation", "saving")) > 0

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss")] == [(row["step"], row["loss"]) for row in rows(tmp_path)]
    assert [x.step for x in events.Scalars("eval_loss")] == [6]


def test_a_part_that_holds_the_devices_back_is_warned_of(monkeypatch):
    monkeypatch.setattr("jaxlm.monitor.clock.log.warning", (said := []).append)
    clock = Clock(0.0)
    clock.seconds.update(steps=600, data_wait=20, evaluation=380)
    clock.log_summary()
    assert [message[:40] for message in said] == ["38% of the training time was evaluation."]


@pytest.mark.slow
def test_statistics_are_those_of_the_dumped_tensors_and_come_only_when_due(tmp_path):
    stats = dict.fromkeys(("weights", "gradients", "updates", "optimizer", "zeros", "routing", "memory"), True)
    model = dict(layers=1, moe=dict(experts=2, top_k=1, capacity_factor=1.0))
    config = tiny(
        model=model,
        stats=dict(stats, every=3, dump="^head|^embed"),
        eval=dict(every=0),
        checkpoint=dict(every=1, keep=2),
    )
    jaxlm.train(config, tmp_path)
    third, last = rows(tmp_path, "stats/weights/head")
    dumped, before, after = np.load(tmp_path / "tensors/6.npz"), stored_arrays(tmp_path, 5), stored_arrays(tmp_path, 6)
    assert (third["step"], last["step"]) == (3, 6)
    np.testing.assert_equal(dumped["weights/head.weight"], after["params.head.weight"])
    arrays = {
        "weights": after["params.head.weight"],
        "gradients": dumped["gradients/head.weight"],
        "updates": after["params.head.weight"] - before["params.head.weight"],
        "optimizer_nu": after["opt_state.direction.nu.head.weight"],
    }
    assert {kind: last[f"stats/{kind}/head"] for kind in arrays} == pytest.approx(
        {k: np.linalg.norm(x) for k, x in arrays.items()}, rel=1e-5
    )
    parts = [x for key, x in last.items() if key.startswith("stats/gradients/")]
    assert len(parts) == 5 and np.linalg.norm(parts) == pytest.approx(rows(tmp_path)[-1]["grad_norm"], rel=1e-5)
    assert last["stats/zeros/embedding"] == (dumped["gradients/embedding.weight"] == 0).sum() > 0
    assert last["stats/routing/layers.0/0"] + last["stats/routing/layers.0/1"] == pytest.approx(2)
    assert last["stats/memory/bytes_in_use"] > 2**20


def test_a_stuck_or_failing_tracker_warns_and_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("jaxlm.monitor.trackers.log.warning", (said := []).append)
    monkeypatch.setattr("jaxlm.monitor.trackers.QUEUED", 50)

    class Failing:
        def log(self, step, numbers):
            raise OSError("http://me:hunter2@host is down")

        def close(self):
            pass

    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = Prometheus(port=taken.getsockname()[1])
        trackers = Trackers(
            {"A": (stuck := threading.Event()).wait, "B": Failing, "C": lambda: PrometheusEndpoint(busy, "")}
        )
        for step in range(99):
            trackers.log({"step": step, "loss": None})
        trackers.close(seconds=2)
    text = "\n".join(said)
    assert all(
        part in text for part in ("A cannot keep up", "A has not finished", "B failed", "trackers.prometheus.port")
    )
    assert text.count("B failed") == 1 and "hunter2" not in text
    stuck.set()


def test_a_missing_wandb_key_is_noticed(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert not has_wandb_key()
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password x\n")
    assert has_wandb_key()


@pytest.mark.slow
def test_a_real_prometheus_scrapes_a_live_run_and_wandb_records_it(tmp_path, monkeypatch):
    if not shutil.which("prometheus"):
        pytest.skip("needs the prometheus server")
    ours, theirs, workdir, answers = free_port(), free_port(), tmp_path / 'a "run"}', []
    job = {"job_name": "run", "scrape_interval": "200ms", "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}
    (tmp_path / "p.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [
        f"--config.file={tmp_path}/p.yml",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address=127.0.0.1:{theirs}",
    ]
    evaluation = Recorder.evaluation

    def scraped(*args):
        evaluation(*args)
        for _ in range(300):
            time.sleep(0.2)
            if json.loads(fetched(theirs, "/api/v1/query?query=jaxlm_eval_loss"))["data"]["result"]:
                return answers.extend(json.loads(fetched(theirs, "/api/v1/query?query=jaxlm_loss"))["data"]["result"])

    monkeypatch.setattr(Recorder, "evaluation", scraped)
    monkeypatch.setenv("WANDB_API_KEY", "f" * 40)
    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            last = jaxlm.train(tiny(trackers=dict(prometheus=dict(port=ours), wandb=dict(project="tests"))), workdir)
        finally:
            server.terminate()
    assert [(x["metric"]["run"], float(x["value"][1])) for x in answers] == [(workdir.name, last["loss"])]
    (record,) = workdir.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(last["loss"]).encode() in record.read_bytes() and b"f" * 40 not in record.read_bytes()
