"""How real processes end when a write fails, or the mirror hangs."""

import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.processes import Trainers, free_port
from benchmarks.s3 import environment_for
from jaxlm.checkpoint.integrity import steps_in, verify_checkpoint
from tests.helpers import flags

LIMITS_ITS_FILES_AT_STEP_4 = """
import resource
from jaxlm.checkpoint.store import CheckpointStore as Store

def save(store, step, *args, plain=Store.save):
    store.wait()
    if step == 4:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, -1))
    plain(store, step, *args)

Store.save = save
"""
SAVES_UNDER_EACH_LIMIT = """
import pathlib, resource, sys
import jax.numpy as jnp
from jaxlm.base.errors import RunError
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.schema import CheckpointConfig

state = {"params": {f"w{i}": jnp.ones((200, 200)) for i in range(8)}, "step": jnp.int32(1)}
for limit in (0, 100, 200, 500, 10**5, 10**7):  # from Orbax's first note, through the arrays, to the manifest
    store = CheckpointStore(pathlib.Path(sys.argv[1], str(limit)), CheckpointConfig())
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        store.save(1, state, {"long": "x" * 10**7})
        store.wait()
    except RunError as error:
        print(error)
"""
LOOKS_UP_NO_NAME = """
import socket, sys, threading
from jaxlm.checkpoint import mirror, recovery
from jaxlm.main import run_command

socket.getaddrinfo = lambda *args, **options: threading.Event().wait()
mirror.GRACE_SECONDS = recovery.PATIENCE_AT_START = 0.5
sys.exit(run_command(sys.argv[1:]))
"""


def command(steps, **saving):
    model = dict(layers=1, width=128)
    return flags(model=model, train=dict(steps=steps), checkpoint=dict(every=2, **saving), eval=dict(every=0))


@pytest.mark.slow
def test_a_write_that_fails_at_any_stage_of_a_save_gives_its_reason_and_nothing_else(tmp_path):
    done = subprocess.run([sys.executable, "-c", SAVES_UNDER_EACH_LIMIT, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("File too large.\n") == 6


@pytest.mark.parametrize(
    ("count", "failing"),
    [pytest.param(2, 1, marks=pytest.mark.slow), *(pytest.param(n, 0, marks=pytest.mark.long) for n in (1, 2))],
)
def test_a_run_whose_save_fails_ends_with_the_message_alone(tmp_path, count, failing):
    run = Trainers(tmp_path / "run", command(6), count, prelude={failing: LIMITS_ITS_FILES_AT_STEP_4})
    assert run.wait() == [1] * count, run.said()
    for said in map(run.said, range(count)):
        assert said.count("could not be saved") == 1, said
        assert "File too large.\nThat of step 2 is whole" in said
        assert "Traceback" not in said
    verify_checkpoint(tmp_path / "run/checkpoints/2")


HANGS_IN_ITS_UPLOAD = """
import threading
from fsspec.implementations.local import LocalFileSystem
from jaxlm.checkpoint import mirror

LocalFileSystem.put_file = lambda *args, **options: threading.Event().wait()
mirror.GRACE_SECONDS = 0.5
"""


@pytest.mark.parametrize(
    ("count", "steps", "sign"),
    [
        pytest.param(2, 4, "Finished", marks=pytest.mark.slow),
        pytest.param(1, 4, "Finished", marks=pytest.mark.long),
        pytest.param(1, 10**6, "step 6/", marks=pytest.mark.long),
        pytest.param(2, 10**6, "step 6/", marks=pytest.mark.long),
    ],
)
def test_a_signal_ends_a_run_whose_upload_hangs(tmp_path, count, steps, sign):
    prelude = dict.fromkeys(range(count), HANGS_IN_ITS_UPLOAD)
    run = Trainers(tmp_path / "run", command(steps, mirror=str(tmp_path / "copy")), count, prelude=prelude)
    assert run.until(lambda: sign in run.said()), run.said()
    run.signal(count - 1, signal.SIGTERM)
    assert run.wait(25) == [75] * count, run.said()
    assert "The same command uploads the rest" in run.said()
    assert not list(tmp_path.glob("copy/checkpoints/*/checkpoint.json"))
    verify_checkpoint(tmp_path / "run/checkpoints" / str(steps_in(tmp_path / "run/checkpoints")[-1]))


@pytest.mark.long
def test_a_look_up_that_never_returns_does_not_hold_up_pythons_exit(tmp_path):
    pytest.importorskip("s3fs")
    assert Trainers(tmp_path / "run", command(2)).wait() == [0]
    port = free_port()
    environment = os.environ | environment_for(port) | {"AWS_ENDPOINT_URL": f"http://localhost:{port}"}
    arguments = ["train", *command(2, mirror="s3://bucket/run"), f"--workdir={tmp_path / 'run'}"]
    log = tmp_path / "log"
    with log.open("w") as file:
        run = subprocess.Popen(
            [sys.executable, "-c", LOOKS_UP_NO_NAME, *arguments], env=environment, stdout=file, stderr=file
        )
    try:
        while "no answer" not in log.read_text() and run.poll() is None:
            time.sleep(0.1)
        time.sleep(3)
        run.terminate()
        assert run.wait(20) == 75, log.read_text()
    finally:
        run.kill()
