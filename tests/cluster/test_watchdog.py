"""A run that stalls is ended, and one that is slow is not."""

import signal
import subprocess
import sys
import time

import pytest

from benchmarks.processes import Trainers
from tests.families import write_tasks
from tests.helpers import environment, flags, long_but_for, rows

WATCHED = """
import contextlib, ctypes, io, time
from jaxlm.base.heartbeat import heartbeat
from jaxlm.cluster import watchdog
from jaxlm.cluster.peers import Peers
watchdog.ANSWER_SECONDS = 0.3
dog = watchdog.Watchdog(Peers(), 0.5)
def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until: pass
def beat(times):
    for _ in range(times): time.sleep(0.1), heartbeat()
with dog.running(), contextlib.redirect_stderr(io.StringIO()):
    print("watched", flush=True)
    {}
"""
HANGS_ON_ITS_DATA = """
import time
from jaxlm.data.sampling.batches import TrainingBatches as Batches
Batches.batch = lambda self, step, rows, plain=Batches.batch: time.sleep(999 * (step == {})) or plain(self, step, rows)
"""
SLOW_GENERATION = """
import time
from jaxlm.inference.generation import Generator
def columns(*args, plain=Generator.columns):
    for column in plain(*args):
        time.sleep(2.5)
        yield column
Generator.columns = columns
"""


def watched(code):
    command = [sys.executable, "-c", WATCHED.format(code)]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen(command, text=True, env=environment(), **pipes)


@pytest.mark.slow
def test_only_what_makes_no_progress_is_ended():
    stalled = "Error: The run has made no progress for 0.5 s (cluster.stall_timeout)."
    cases = {
        "time.sleep(40)": stalled,
        "with dog.strict(): spin(40)": stalled,  # as a collective does
        "ctypes.PyDLL(None).sleep(40)": "Timeout",  # with Python's lock held
        "spin(2)": None,
        "with dog.strict(): watchdog.jax.jit(lambda: spin(2)).lower()": None,
        "with dog.strict(): beat(20)": None,
    }
    for code, process in {code: watched(code) for code in cases}.items():
        said = process.communicate(timeout=50)[1]
        assert process.returncode == (1 if cases[code] else 0), said
        assert not cases[code] or (cases[code] in said and "in <module>" in said), said


@pytest.mark.long
def test_a_process_that_was_suspended_goes_on():
    process = watched("with dog.strict(): beat(10)")
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    process.send_signal(signal.SIGCONT)
    assert (process.communicate(timeout=50)[1], process.returncode) == ("", 0)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "step"), long_but_for([(1, 0), (1, 9), (2, 0), (2, 9)], 0))
def test_a_process_that_hangs_on_its_data_ends_the_run_and_is_named(count, step, tmp_path):
    command = flags(model=dict(layers=1), train=dict(steps=99), eval=dict(every=0))
    command.append(f"--config.cluster.stall_timeout={10 if step else 3}")
    run = Trainers(tmp_path / "run", command, count, prelude={count - 1: HANGS_ON_ITS_DATA.format(step)})
    assert run.wait() == [1] * count
    message = "(cluster.stall_timeout)." + " Process 1 on" * (count > 1)
    assert all(message in run.said(i) and "waits here" in run.said(i) for i in range(count)), run.said()


@pytest.mark.long
def test_a_task_may_take_longer_than_the_time_out(tmp_path):
    tasks = dict(every=6, tasks="write", include_path=write_tasks(tmp_path))
    command = flags(model=dict(layers=1), data=dict(tokenizer="bytes"), eval=tasks, cluster=dict(stall_timeout=12))
    run = Trainers(tmp_path / "run", command, 2, prelude=dict.fromkeys((0, 1), SLOW_GENERATION))
    assert run.wait(300) == [0, 0], run.said()
    assert rows(tmp_path / "run", "tasks_seconds")[0]["tasks_seconds"] > 18
