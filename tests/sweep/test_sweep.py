"""`jaxlm sweep`, from the command line."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import sys
import types

import jax
import pytest

import jaxlm
from benchmarks.slurm import running_slurm
from jaxlm.main import run_command
from jaxlm.monitor.report.ladder import Laws
from jaxlm.step import compile as compiling
from jaxlm.training import loop
from jaxlm.training.hooks.recording import Heartbeat
from tests.helpers import ROOT, flags, rows

BASE = flags(
    model=dict(layers=1, width=16, qk_norm=False, residual_dropout=0.1),
    schedule=dict(kind="cosine", warmup_steps=1, min_lr=1e-4),
    train=dict(global_batch=4, steps=4),
    eval=dict(batches=1),
    trackers=dict(tensorboard=False),
)
RATES = "--over=optimizer={'lr': 1e30},{'lr': 1e-3},{'lr': 0.02, 'weight_decay': 0.5}"
COMPONENTS = """
import optax
import jaxlm

def get_config():
    config = jaxlm.default_config()
    config.custom.factor = 1.0
    return config

def get_components(config):
    def optimizer(learning_rate, decay_mask):
        return optax.chain(optax.sgd(learning_rate), optax.scale(config.custom.factor))

    return jaxlm.Components(optimizer=optimizer)
"""


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm.training.prepare.all_devices", lambda: jax.devices()[:1])
        yield


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def sweep(workdir, *more, base=BASE):
    """The exit status, and what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = run_command(["sweep", *base, f"--workdir={workdir}", "--json", *more])
        except SystemExit as stop:
            status = stop.code
    return status, json.loads(printed.getvalue() or "null", parse_constant=refuse_constant)


def losses(workdir):
    return [row["loss"] for row in rows(workdir)] + [row["eval_loss"] for row in rows(workdir, "eval_loss")]


def statuses(summary):
    return [run["status"] for run in summary["runs"]]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, one_device):
    """Its first member diverges, so the others train with a program that was traced for that one."""
    workdir = tmp_path_factory.mktemp("sweep")
    traced = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("make_shared_train_step", "evaluate_batch"):
            plain = getattr(compiling, name)
            patch.setattr(compiling, name, lambda *args, name=name, plain=plain: traced.append(name) or plain(*args))
        status, summary = sweep(workdir, RATES, "--over=train.seed=0,7")
    assert status == 0
    return types.SimpleNamespace(workdir=workdir, summary=summary, traced=traced)


def test_the_ranking_has_the_lowest_held_out_loss_first_and_those_that_diverged_last(swept):
    runs = swept.summary["runs"]
    assert statuses(swept.summary) == ["finished"] * 4 + ["diverged"] * 2
    logged = [rows(run["workdir"], "eval_loss")[-1]["eval_loss"] for run in runs[:4]]
    assert [run["loss"] for run in runs] == [*sorted(logged), None, None]
    assert runs[-1]["overrides"] == {"optimizer.lr": 1e30, "train.seed": 7}
    assert "not finite" in runs[-1]["cause"]


def test_all_the_members_share_one_train_step_and_one_evaluation_step(swept):
    assert swept.traced == ["make_shared_train_step", "evaluate_batch"]


def test_there_is_one_report_and_it_has_the_ranking(swept):
    assert [str(file) for file in swept.workdir.rglob("*.html")] == [swept.summary["report"]]
    assert "<td>lr=1e+30_seed=7</td><td>diverged: " in (swept.workdir / "report.html").read_text()


def test_a_member_has_the_bits_of_a_run_by_itself_and_is_a_run_like_any_other(swept, tmp_path, capsys):
    own = ["--config.optimizer.lr=0.02", "--config.optimizer.weight_decay=0.5", "--config.train.seed=7"]
    member = swept.workdir / "lr=0.02_weight_decay=0.5_seed=7"
    assert run_command(["train", *BASE, *own, f"--workdir={tmp_path}"]) == 0
    assert losses(member) == losses(tmp_path)
    assert run_command(["train", *BASE, *own, f"--workdir={member}"]) == 0
    assert "Nothing to do" in capsys.readouterr().out


def test_the_same_command_trains_nothing_again_and_prints_a_table(swept, monkeypatch, capsys):
    monkeypatch.setattr("jaxlm.sweep.running.train", None)
    monkeypatch.setattr("jaxlm.sweep.sweep.write_sweep_report", lambda *_: (None, Laws()))
    assert run_command(["sweep", *BASE, f"--workdir={swept.workdir}", RATES, "--over=train.seed=0,7"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert table[0][:2] == ["rank", "eval_loss"]
    assert table[1][:2] == ["1", f"{swept.summary['runs'][0]['loss']:.4f}"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ([], "nothing to sweep"),
        (["--over=optimizer.lr"], "--over=optimizer.lr=1e-3,3e-3"),
        (["--over=optimizer.lr=1,,2"], "--over=optimizer.lr=1e-3,3e-3"),
        (["--over=optimizer.rl=1,2"], "Did you mean optimizer.lr"),
        (["--over=optimizer.lr=1e-2,fast"], "optimizer.lr=fast: optimizer.lr must be a finite number"),
        (["--over=optimizer.lr=1e-2,1e-5"], "optimizer.lr=1e-5: schedule.min_lr (0.0001) is above"),
        (["--over=optimizer.lr=1e-2,0.01"], "have the same config"),
        (["--over=train.seed=1", "--over=train.seed=2"], "Two --over flags set train.seed"),
        (["--over=model={width: 8}"], "as a Python dict"),
        (["--over=train.seed=1,2", "--member=2"], "members are 0 to 1"),
        (["--over=train.micro_batch=2,3"], "train.micro_batch=3: train.global_batch (4)"),
        (["--over=data.train=synthetic,missing.jsonl"], "data.train=missing.jsonl: "),
    ],
)
def test_a_bad_member_is_refused_before_any_trains_or_anything_is_written(more, said, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxlm.sweep.running.train", None)
    assert sweep(tmp_path / "sweep", *more) == (2, None)
    assert said in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_sizes_that_would_give_way_to_a_source_are_refused_and_its_rotation_can_be_swept(swept, tmp_path, capsys):
    source = f"--config.train.init_from={swept.summary['runs'][0]['workdir']}"
    sizes = "--over=model={'width': 32, 'layers': 2},{'width': 64, 'layers': 3}"
    assert sweep(tmp_path / "sweep", source, sizes) == (2, None)
    assert "model.width, model.layers would have no effect" in capsys.readouterr().err.replace(" and", ",")
    assert not (tmp_path / "sweep").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm.sweep.running.Runner.train_all", lambda *_: None)
        status, summary = sweep(tmp_path / "sweep", source, "--over=model.rope_theta=1e4,1e5")
    assert (status, statuses(summary)) == (0, ["unfinished"] * 2)


def test_a_sweeps_folder_is_no_run_and_the_message_names_a_member(swept, tmp_path, capsys):
    before = sorted(swept.workdir.iterdir())
    assert run_command(["train", *BASE, f"--workdir={swept.workdir}"]) == 2
    assert "holds a sweep" in capsys.readouterr().err
    assert sorted(swept.workdir.iterdir()) == before
    member = swept.workdir / "lr=0.001_seed=0"
    for command in (["report", str(swept.workdir)], ["export", f"--model={swept.workdir}"]):
        assert run_command([*command, f"--out={tmp_path}/out.html"]) == 2
        assert f"Name a member, such as {member}." in capsys.readouterr().err
    with pytest.raises(jaxlm.DataError, match="Name a member"):
        jaxlm.read_metrics(swept.workdir)
    with pytest.raises(jaxlm.DataError, match=re.escape(f"it is a file. Did you mean {member}?")):
        jaxlm.read_metrics(member / "metrics.jsonl")


def test_a_runs_folder_and_a_launch_of_many_processes_are_refused(swept, monkeypatch, capsys):
    assert sweep(swept.summary["runs"][0]["workdir"], "--over=train.seed=1,2") == (2, None)
    assert "holds a run" in capsys.readouterr().err
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert sweep(swept.workdir, "--over=train.seed=1,2") == (2, None)
    assert "launch/sweep.sh" in capsys.readouterr().err


@pytest.mark.long
def test_a_signal_saves_the_member_and_the_same_command_goes_on_to_the_same_bits(swept, tmp_path, monkeypatch):
    def before_step(hook, step, state):
        if step == 2 and hook.config.train.seed == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    grid = ["--over=optimizer.lr=1e-3", "--over=train.seed=0,7,8"]
    with monkeypatch.context() as patch:
        patch.setattr(Heartbeat, "before_step", before_step)
        status, summary = sweep(tmp_path, *grid)
    assert (status, statuses(summary)) == (75, ["finished", "unfinished", "unfinished"])
    assert not (tmp_path / "lr=0.001_seed=8").exists()
    status, summary = sweep(tmp_path, *grid)
    assert (status, statuses(summary)) == (0, ["finished"] * 3)
    assert [row["event"] for row in rows(tmp_path / "lr=0.001_seed=7", "event")] == ["stop", "resume"]
    assert losses(tmp_path / "lr=0.001_seed=7") == losses(swept.workdir / "lr=0.001_seed=7")


@pytest.mark.long
def test_members_that_pause_go_on_later_and_those_that_never_save_are_not_trained_twice(tmp_path):
    status, summary = sweep(tmp_path / "paused", "--over=train.seed=0,1", "--config.train.stop_at=2")
    assert (status, statuses(summary), summary["metric"]) == (0, ["unfinished"] * 2, "loss")
    assert statuses(sweep(tmp_path / "paused", "--over=train.seed=0,1")[1]) == ["finished"] * 2
    for seeds in ("0", "0,1"):
        assert sweep(tmp_path / "unsaved", f"--over=train.seed={seeds}", "--config.checkpoint.every=0")[0] == 0
    assert not list(tmp_path.rglob("metrics.previous.jsonl"))


@pytest.mark.long
def test_a_member_that_fails_lets_the_others_train_and_is_tried_again(tmp_path, monkeypatch):
    def compile_step(plan, run_state, plain=loop.compile_step):
        if plan.config.train.seed == 0:
            raise loop.RunError("The disk is full.")
        return plain(plan, run_state)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "compile_step", compile_step)
        status, summary = sweep(tmp_path, "--over=train.seed=0,1")
    assert (status, statuses(summary), summary["runs"][1]["cause"]) == (1, ["finished", "failed"], "The disk is full.")
    status, summary = sweep(tmp_path, "--over=train.seed=0,1")
    assert (status, statuses(summary)) == (0, ["finished"] * 2)


@pytest.mark.long
def test_a_users_optimizer_gets_each_members_own_rate_and_custom_keys_and_an_edit_is_refused(tmp_path, capsys):
    file = tmp_path / "scaled.py"
    file.write_text(COMPONENTS)
    base = [f"--config={file}", *BASE[1:], "--config.schedule.min_lr=0"]
    grid = ["--over=optimizer.lr=0.25,0.5", "--over=custom.factor=1,2"]
    assert sweep(tmp_path / "sweep", *grid, base=base)[0] == 0
    found = {folder.name: losses(folder) for folder in (tmp_path / "sweep").glob("lr=*")}
    assert found["lr=0.25_factor=2.0"] == pytest.approx(found["lr=0.5_factor=1.0"], rel=1e-6)
    assert len({round(each[-1], 4) for each in found.values()}) == 3
    file.write_text(COMPONENTS.replace("optax.sgd", "optax.adam"))
    assert sweep(tmp_path / "sweep", *grid, base=base) == (2, None)
    assert "the code of components.optimizer" in capsys.readouterr().err


@pytest.mark.long
def test_a_sweep_over_sizes_fits_and_draws_a_law(corpus, tmp_path):
    data = [f"--config.data.train={corpus}", "--config.data.split=9,1"]
    status, summary = sweep(tmp_path, "--over=model.width=8,16,32", *data)
    assert status == 0
    assert summary["scaling"]["compute"]["exponent"] > 0
    assert "Loss against compute" in (tmp_path / "report.html").read_text()


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and slurm-wlm")
def test_a_slurm_array_trains_each_member_once_and_its_last_task_writes_the_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    with running_slurm(folder) as slurm:
        options = ["--array=0-1", "--mem=100", f"--export=ALL,JAXLM_PYTHON={sys.executable}"]
        slurm.run("sbatch", *options, ROOT / "launch/sweep.sh", *BASE, "--workdir=sweep", "--over=train.seed=0,1")
        slurm.until(lambda: not slurm.run("squeue", "-h"), 300)
    assert [len(rows(folder / f"sweep/seed={seed}")) for seed in (0, 1)] == [4, 4]
    assert (folder / "sweep/report.html").read_text().count("<td>finished</td>") == 2
