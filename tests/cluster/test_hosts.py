"""Several real processes on loopback."""

import random
import re
import shutil
import signal
import socket

import numpy as np
import pytest

from benchmarks import coordination, trials
from benchmarks.processes import Trainers, free_port
from jaxlm.base.errors import ConfigError
from jaxlm.cluster.place import Place, find_place
from tests.helpers import ROOT, assert_close, flags, long_but_for, rows, stored_arrays, write_jsonl

ENDLESS = flags(model=dict(layers=1), train=dict(steps=10**6), checkpoint=dict(every=5), eval=dict(every=0))
COUNTS_ROWS = """
from jaxlm.data.sampling import batches
from jaxlm.data.sampling import held_out
batches.stack = lambda samples, rows, like, plain=batches.stack: print("rows", len(samples)) or plain(samples, rows)
"""
FAILS_ON_ITS_DATA = """
from jaxlm.base.errors import DataError
from jaxlm.data.sampling.batches import TrainingBatches
def batch(self, step, rows, plain=TrainingBatches.batch):
    if step == 3:
        raise DataError("A bad row.")
    return plain(self, step, rows)
TrainingBatches.batch = batch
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
def test_a_signal_to_one_process_stops_all_at_one_step_and_a_users_compile_cache_stays_empty(tmp_path):
    cache = f"import jax; jax.config.update('jax_compilation_cache_dir', {str(tmp_path / 'cache')!r})"
    cache += "; jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)"
    command = [*ENDLESS, "--config.checkpoint.every=0"]
    is_training(run := Trainers(tmp_path / "run", command, 2, prelude={0: cache, 1: cache}))
    run.signal(1, signal.SIGUSR1)
    assert run.wait() == [75, 75], run.said()
    assert not any(tmp_path.glob("cache/*"))
    step = rows(tmp_path / "run")[-1]["step"]
    assert stored_arrays(tmp_path / "run", step)["step"] == step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "mid_save"),
    long_but_for([(0, signal.SIGKILL, True), (1, signal.SIGSTOP, True), (1, signal.SIGKILL, True)], 0),
)
def test_a_dead_or_frozen_peer_ends_the_other_which_names_it(victim, number, mid_save, tmp_path):
    faults = coordination.lost_peer(tmp_path, 2, victim, number, mid_save)["faults"]
    assert [fault for fault in faults if fault != "too slow"] == []


@pytest.mark.long
def test_no_step_waits_for_another_process(tmp_path):
    assert coordination.overhead(tmp_path, 2, steps=20)["barriers"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "status", "message"),
    [
        ("--config.optimizer.lr=0.5", 2, "optimizer.lr is 0.01 and 0.5"),
        ("--num_processes=3", 2, "has --num_processes=3, and process 0 has 2"),
        ("--workdir={}/elsewhere", 2, "is not the folder that process 0 writes in"),
        ("--coordinator=127.0.0.1:{port}", 1, "did not meet within cluster.start_timeout. Process 0 has --coordinator"),
    ],
)
def test_processes_that_do_not_belong_together_end_with_a_message(own, status, message, tmp_path):
    hurry = "from jaxlm.checkpoint import run_folder; run_folder.SHARING_SECONDS = 1"
    command, own = [*ENDLESS, "--config.cluster.start_timeout=4"], own.format(tmp_path, port=free_port())
    run = Trainers(tmp_path / "run", command, 2, own={1: [own]}, prelude={1: hurry})
    assert run.wait(60) == [status, status], run.said()
    assert all(message in run.said(i) and "Traceback" not in run.said(i) for i in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "status", "message"),
    [
        ({0: ["--num_processes=3"], 1: ["--num_processes=3"]}, 1, "did not join within cluster.start_timeout: 2."),
        ({0: ["--num_processes=3"]}, 2, "Process 1 has --num_processes=2, and process 0 has 3"),
        ({0: ["--process_id=1"]}, 2, "Two processes have --process_id=1"),
    ],
)
def test_processes_that_cannot_meet_say_why_and_leave_nothing(own, status, message, tmp_path):
    run = Trainers(tmp_path / "run", [*ENDLESS, "--config.cluster.start_timeout=3"], 2, own=own)
    assert run.wait(60) == [status, status], run.said()
    assert all(message in run.said(i) and run.said(i).count("Error") == 1 for i in (0, 1)), run.said()
    assert not any(file.is_file() for file in (tmp_path / "run").rglob("*"))


@pytest.mark.slow
def test_a_port_in_use_and_other_code_are_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        own = ["--num_processes=2", f"--coordinator=127.0.0.1:{taken.getsockname()[1]}"]
        run = Trainers(tmp_path / "run", ENDLESS, own={0: own})
        assert (run.wait(), "it is in use" in run.said()) == ([2], True), run.said()
    edited = shutil.copytree(ROOT / "jaxlm", tmp_path / "jaxlm", ignore=shutil.ignore_patterns("*.pyc"))
    (edited / "ops/norm.py").write_text("# edited")
    prelude = f"from jaxlm.cluster import hosts; hosts.__file__ = {str(edited / 'cluster/hosts.py')!r}"
    run = Trainers(tmp_path / "run", ENDLESS, 2, prelude={1: prelude})
    assert (run.wait(), "disagree: the code of jaxlm" in run.said()) == ([2, 2], True), run.said()


@pytest.mark.long
def test_a_fault_in_another_process_is_one_message_in_all_and_a_spare_gets_its_status(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_ATTEMPT", "1")
    run = Trainers(tmp_path / "run", [*ENDLESS, "--min_processes=2"], 3, prelude={1: FAILS_ON_ITS_DATA})
    assert run.wait(90) == [2, 2, 2]
    assert all("bad row" in run.said(i) and "Traceback" not in run.said(i) for i in (0, 1)), run.said()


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
@pytest.mark.parametrize("processes", long_but_for([1, 2], 0))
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
