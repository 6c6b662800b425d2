import json
import math
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.plan.hardware import host_memory
from jaxlm.training import prepare
from tests.helpers import environment, flags, python, rows, stored_arrays, tiny

SAME = ("step", "loss", "lr", "grad_norm", "param_norm", "tokens")


def staged(corpus, **train):
    return tiny(
        data=dict(train=corpus, tokenizer="bytes", split="9,1"),
        optimizer=dict(lr=3e-3, eps=1e-5),
        schedule=dict(kind="cosine", warmup_steps=2),
        stages=[dict(name="first", steps=5), dict(name="second", steps=3, lr=1e-3, schedule=dict(warmup_steps=0))],
        train=dict(steps=None, **train),
        checkpoint=dict(every=4, keep=1, extra_steps=[0]),
        eval=dict(every=4, batches=None),
    )


def curve(workdir):
    return [[row[key] for key in SAME] for row in rows(workdir)]


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    jaxlm.train(staged(corpus), workdir)
    return workdir


def test_the_run_folder_holds_the_config_the_metrics_and_the_checkpoints(unbroken, corpus):
    training, evaluations = rows(unbroken), rows(unbroken, "eval_loss")
    assert [(row["step"], row["tokens"]) for row in training] == [(step, step * 256) for step in range(1, 9)]
    assert [row["lr"] for row in training] == pytest.approx(jaxlm.make_schedule(staged(corpus))(np.arange(8)))
    assert all(row["tokens_per_second"] == pytest.approx(256 / row["step_time"]) for row in training)
    assert [row["step"] for row in evaluations] == [4, 5, 8]
    assert evaluations[1]["eval_loss"] < evaluations[0]["eval_loss"] < training[0]["loss"]
    # About one token in 30 is an end token, which has a loss and no bytes.
    assert 1.02 < evaluations[0]["eval_bits_per_byte"] * math.log(2) / evaluations[0]["eval_loss"] < 1.05
    assert [(row["step"], row["name"]) for row in rows(unbroken, "event")] == [(1, "first"), (6, "second")]
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["0", "8"]
    resolved = json.loads((unbroken / "config.json").read_text())
    assert (resolved["train"]["steps"], resolved["mesh"]["data"], resolved["model"]["head_dim"]) == (8, 8, 8)


def test_the_loop_is_the_public_step_on_the_public_batches(unbroken, corpus):
    config = staged(corpus)
    state, step = jaxlm.init_state(config), jax.jit(jaxlm.make_train_step(config))
    for k, row in enumerate(rows(unbroken)):
        state, metrics = step(state, jaxlm.get_batch(config, k))
        assert metrics["loss"] == row["loss"]


@pytest.mark.oldest_jax
@pytest.mark.slow
def test_resuming_in_warm_up_in_decay_and_at_a_stages_edge_changes_no_bit(unbroken, corpus, tmp_path):
    for stop in (1, 3, 5, None):
        assert jaxlm.train(staged(corpus, stop_at=stop), tmp_path)["step"] == (stop or 8)
    assert curve(tmp_path) == curve(unbroken)
    assert len({tuple(row["eval_loss"] for row in rows(folder, "eval_loss")) for folder in (tmp_path, unbroken)}) == 1
    np.testing.assert_equal(stored_arrays(tmp_path, 8), stored_arrays(unbroken, 8))


@pytest.mark.slow
def test_a_run_goes_on_with_other_devices_and_layouts(unbroken, corpus, tmp_path, monkeypatch):
    for devices, stop, mesh, scan in ((4, 3, dict(zero=2), False), (2, 6, dict(tensor=2), True), (8, None, {}, False)):
        monkeypatch.setattr(prepare, "all_devices", lambda devices=devices: jax.devices()[:devices])
        config = staged(corpus, stop_at=stop)
        config.mesh.update(mesh)
        config.model.scan_layers = scan
        jaxlm.train(config, tmp_path)
    np.testing.assert_allclose(curve(tmp_path), curve(unbroken), rtol=0, atol=1e-5)


def test_a_half_written_checkpoint_and_its_rows_are_made_again(unbroken, corpus, tmp_path, capsys):
    jaxlm.train(staged(corpus, stop_at=4), tmp_path)
    shutil.copytree(tmp_path / "checkpoints/4", tmp_path / "checkpoints/8.partial")
    (tmp_path / "metrics.jsonl").write_bytes((unbroken / "metrics.jsonl").read_bytes()[:-9])
    jaxlm.train(staged(corpus), tmp_path)
    assert "8.partial: the run ended while it was being written" in capsys.readouterr().err
    assert curve(tmp_path) == curve(unbroken)
    np.testing.assert_equal(stored_arrays(tmp_path, 8), stored_arrays(unbroken, 8))


def test_a_finished_run_another_model_and_other_data_leave_the_folder_as_it_is(unbroken, corpus, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in unbroken.rglob("*") if path.is_file()}

    before, wider, moved = files(), staged(corpus), shutil.copy(corpus, tmp_path)
    assert jaxlm.train(staged(moved), unbroken)["step"] == 8
    wider.model.width = 64
    with pytest.raises(jaxlm.ConfigError, match=r"model.width was 32 and is now 64.*--workdir"):
        jaxlm.train(wider, unbroken)
    with open(moved, "a") as file:  # noqa: PTH123
        file.write('{"text": "More."}\n')
    with pytest.raises(jaxlm.DataError, match="other tokens"):
        jaxlm.train(staged(moved), unbroken)
    assert files() == before


@pytest.mark.slow
def test_a_signal_saves_and_exits_with_75_and_the_same_command_resumes(tmp_path):
    command = [
        "-m",
        "jaxlm.main",
        *flags(train=dict(steps=100_000), data=dict(train="builtin")),
        f"--workdir={tmp_path}",
    ]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment()) as process:
        said = [next(process.stdout)]
        while not said[-1].startswith("step 3/"):
            said.append(next(process.stdout))
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=120)
    assert process.returncode == 75
    assert "Data: builtin" in "".join(said)
    assert all(word in said[-1] for word in ("loss", "lr ", "grad norm", "tokens/s", "left"))
    assert (tmp_path / "builtin.jsonl").is_file()
    stopped = rows(tmp_path)[-1]["step"]
    assert f"checkpoint of step {stopped:,}" in python(*command, f"--config.train.stop_at={stopped + 2}").stdout
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, stopped + 3))


@pytest.mark.slow
def test_a_second_start_compiles_no_step_and_a_trace_holds_the_chosen_steps(tmp_path):
    script = (
        "import jax, sys; from jaxlm.main import run_command;"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event)); run_command(sys.argv[1:])"
    )
    command = ["-c", script, "train", *flags(trace=dict(start=4, steps=2), eval=dict(every=3, batches=1))]
    assert "cache_misses" in python(*command, f"--workdir={tmp_path}", "--config.train.stop_at=3").stdout
    second = python(*command, f"--workdir={tmp_path}").stdout
    assert (second.count("cache_misses"), second.count("cache_hits") >= 2) == (0, True)
    trace = jax.profiler.ProfileData.from_file(str(next(tmp_path.glob("trace/**/*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    assert [int(dict(event.stats)["step_num"]) for event in events if event.name == "train"] == [4, 5]


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("has_room", [True, False])
def test_a_cpu_with_no_room_for_a_second_state_waits_for_each_save(tmp_path, monkeypatch, has_room):
    def as_compiled(step):
        return {"state_and_batch": (0.1 if has_room else 0.5) * host_memory() / 2, "working_memory": 0}

    def check(store):
        under_way.append(store.saving is not None)

    under_way = []
    monkeypatch.setattr("jaxlm.training.prepare.compiled_memory", as_compiled)
    monkeypatch.setattr("jaxlm.checkpoint.store.CheckpointStore.check", check)  # the loop's last act in a step
    jaxlm.train(tiny(train=dict(steps=2), checkpoint=dict(every=1), eval=dict(every=0)), tmp_path)
    assert under_way == [has_room] * 2
