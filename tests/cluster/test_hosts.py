"""Several real processes on loopback."""

import random
import re
import signal

import numpy as np
import pytest

from benchmarks import trials
from benchmarks.processes import Trainers, free_port
from jaxlm.base.errors import ConfigError
from jaxlm.cluster.place import Place, find_place
from tests.helpers import assert_close, flags, long_but_for, rows, stored_arrays, write_jsonl

ENDLESS = flags(model=dict(layers=1), train=dict(steps=10**6), checkpoint=dict(every=5), eval=dict(every=0))
COUNTS_ROWS = """
from jaxlm.data.sampling import batches
from jaxlm.data.sampling import held_out
batches.stack = lambda samples, rows, like, plain=batches.stack: print("rows", len(samples)) or plain(samples, rows)
"""
HANGS_ON_ITS_DATA = """
import time
from jaxlm.data.sampling.batches import TrainingBatches as Batches
Batches.batch = lambda self, step, rows, plain=Batches.batch: time.sleep(999 * (step == 9)) or plain(self, step, rows)
"""


def is_training(run):
    assert run.until(lambda: "step 12/" in run.said()), run.said()


@pytest.mark.slow
def test_two_and_four_processes_match_one_and_resume_from_one_another(corpus, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", ["x" * 16 * 6 + "tail"])  # 7 rows: a batch of 4, then 3
    data = dict(train=corpus, tokenizer="bytes", eval=held_out)
    command = flags(data=data, train=dict(global_batch=4), optimizer=dict(eps=1e-5), eval=dict(every=2, batches=None))
    assert Trainers(tmp_path / "one", command).wait() == [0]
    for count, devices, more in (
        (2, 2, ["--config.mesh.tensor=2", "--config.train.stop_at=2"]),
        (4, 1, ["--config.train.stop_at=4"]),
        (1, 1, []),
    ):
        prelude = {1: COUNTS_ROWS}
        run = Trainers(
            tmp_path / "many", [*command, *more, "--config.cluster.min_bandwidth=1e6"], count, devices, prelude=prelude
        )
        assert run.wait() == [0] * count, run.said()
        if count > 1:
            assert "below cluster.min_bandwidth" in run.said()
            assert set(re.findall(r"rows (\d)", run.said(1))) == {str(4 // count)}
            assert "tokens/s" not in run.said(1)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert_close(*([row[key] for row in rows(tmp_path / name, key)] for name in ("many", "one")), 1e-5)
    many, one = (stored_arrays(tmp_path / name, 6) for name in ("many", "one"))
    assert max(np.abs(many[name] - x).max() for name, x in one.items() if name.startswith("params.")) < 1e-5


@pytest.mark.slow
def test_a_signal_to_one_process_stops_all_at_one_step(tmp_path):
    is_training(run := Trainers(tmp_path / "run", ENDLESS, 2))
    run.signal(1, signal.SIGUSR1)
    assert run.wait() == [75, 75], run.said()
    step = rows(tmp_path / "run")[-1]["step"]
    assert stored_arrays(tmp_path / "run", step)["step"] == step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "mid_save", "cause"),
    [
        (1, signal.SIGKILL, False, "has died"),
        (0, signal.SIGKILL, True, "has died"),
        pytest.param(0, signal.SIGSTOP, False, "frozen", marks=pytest.mark.long),
        (1, signal.SIGSTOP, True, "frozen or cut off (cluster.peer_timeout is 6 s)"),
    ],
)
def test_a_dead_or_frozen_peer_ends_the_other_which_names_it(victim, number, mid_save, cause, tmp_path):
    command = [*ENDLESS, "--config.cluster.peer_timeout=6"]
    is_training(run := Trainers(tmp_path / "run", command, 2))
    run.until(lambda: any(tmp_path.glob("run/checkpoints/*.partial")) == mid_save)
    run.signal(victim, number)
    run.processes[1 - victim].join(20)
    assert run.wait(0)[1 - victim] == 1, run.said(1 - victim)
    assert f"Error: Process {victim} on " in run.said(1 - victim)
    assert cause in run.said(1 - victim)
    assert stored_arrays(tmp_path / "run", 5 * (max(int(p.name) for p in tmp_path.glob("run/checkpoints/*[0-9]")) // 5))


@pytest.mark.long
def test_a_peer_that_hangs_on_its_data_is_named(tmp_path):
    run = Trainers(tmp_path / "run", [*ENDLESS, "--config.cluster.stall_timeout=15"], 2, prelude={1: HANGS_ON_ITS_DATA})
    assert run.wait(120) == [1, 1]
    assert all("(cluster.stall_timeout). Process 1 on" in run.said(i) for i in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "status", "message"),
    [
        ("--config.optimizer.lr=0.5", 2, "optimizer.lr is 0.01 and 0.5"),
        ("--num_processes=3", 2, "has --num_processes=3, and process 0 has 2"),
        ("--workdir={}/elsewhere", 2, "is not the folder that process 0 writes in"),
        ("--coordinator=127.0.0.1:{port}", 1, "within cluster.start_timeout"),
    ],
)
def test_processes_that_do_not_belong_together_end_with_a_message(own, status, message, tmp_path):
    hurry = "from jaxlm.checkpoint import run_folder; run_folder.SHARING_SECONDS = 1"
    command, own = [*ENDLESS, "--config.cluster.start_timeout=4"], own.format(tmp_path, port=free_port())
    run = Trainers(tmp_path / "run", command, 2, own={1: [own]}, prelude={1: hurry})
    assert run.wait(60) == [status, status], run.said()
    assert all(message in run.said(i) and "Traceback" not in run.said(i) for i in (0, 1))


@pytest.mark.slow
def test_other_data_on_one_host_and_tensor_parallelism_across_hosts_are_refused(corpus, tmp_path):
    (tmp_path / "b").mkdir()
    for folder, text in ((tmp_path, "a"), (tmp_path / "b", "b")):
        write_jsonl(folder / "text.jsonl", [text * 999])
    moves = {i: f"import os; os.chdir({str(folder)!r})" for i, folder in enumerate((tmp_path, tmp_path / "b"))}
    for more, message in (
        ("data.train=text.jsonl", "disagree: the data of train"),
        ("mesh.tensor=2", "wait on the network"),
    ):
        run = Trainers(tmp_path / "run", [*ENDLESS, f"--config.{more}"], 2, prelude=moves)
        assert (run.wait(), message in run.said(1)) == ([2, 2], True), run.said(1)


@pytest.mark.slow
@pytest.mark.parametrize("processes", long_but_for([1, 2], 1))
def test_kills_at_random_moments_change_no_bit(processes, tmp_path):
    assert trials.kills(tmp_path, random.Random(processes), 3, processes)["faults"] == []


@pytest.mark.parametrize(
    ("variables", "coordinator", "place"),
    [
        (dict(SLURM_NTASKS=4, SLURM_PROCID=0), None, None),  # a batch script itself
        (dict(SLURM_STEP_NUM_TASKS=1, SLURM_PROCID=0), None, None),
        (
            dict(SLURM_STEP_NUM_TASKS=4, SLURM_PROCID=3, SLURM_JOB_ID=12345, SLURM_STEP_NODELIST="r[1-2]g[07,9],b"),
            None,
            ("r1g07", 22345, 4, 3),
        ),
        (dict(OMPI_COMM_WORLD_SIZE=2, OMPI_COMM_WORLD_RANK=1), "[::1]:99", ("::1", 99, 2, 1)),
        (dict(PMI_SIZE=2, PMI_RANK=0, MASTER_ADDR="head"), None, ("head", 29500, 2, 0)),
    ],
)
def test_a_launchers_variables_give_the_place(variables, coordinator, place, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert find_place(coordinator, None, None) == (place and Place(*place))


@pytest.mark.parametrize("given", [("a:1", 2, 2), ("a:1", None, None), (None, 2, 0), ("a", 2, 0), ("a:0", 2, 0)])
def test_incomplete_flags_are_refused(given):
    with pytest.raises(ConfigError, match="--coordinator"):
        find_place(*given)
