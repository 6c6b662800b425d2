"""The commands that read a model, pointed at a real run that saves at every step and keeps one checkpoint."""

import signal

import pytest

from benchmarks.processes import Trainers
from jaxlm.main import run_command
from tests.helpers import flags

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def live(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("live") / "run"
    data = dict(train=corpus, tokenizer="bytes")
    command = flags(data=data, train=dict(steps=10**6), checkpoint=dict(every=1, keep=1), eval=dict(every=0))
    run = Trainers(workdir, command)
    try:
        assert run.until(lambda: "step 3/" in run.said()), run.said()
        yield workdir
        run.signal(0, signal.SIGTERM)
        assert run.wait() == [75], run.said()
    finally:
        run.wait(0)


def test_every_command_reads_a_live_run(live, corpus, tmp_path, capsys):
    model = f"--model={live}"
    commands = [
        ["verify", str(live)],
        ["export", model, f"--out={tmp_path / 'out'}"],
        ["eval", model, f"--data={corpus}"],
        ["generate", model, "--prompt=the", "--max_tokens=2"],
    ]
    assert [run_command(command) for command in commands * 5] == [0] * 20
    assert "damaged" not in "".join(capsys.readouterr())


def test_two_processes_start_from_a_live_run(live, corpus, tmp_path):
    command = flags(data=dict(train=corpus, tokenizer="bytes"), train=dict(steps=1, init_from=str(live)))
    run = Trainers(tmp_path / "run", command, 2)
    assert run.wait() == [0, 0], run.said()
    assert "damaged" not in run.said()
