"""Every name of a saved model leads to the right checkpoint, or to the cause."""

import http.server
import json
import shutil

import pytest

import jaxlm
from jaxlm.checkpoint.finding import find_checkpoint
from jaxlm.checkpoint.integrity import read_manifest, write_manifest
from jaxlm.main import run_command
from tests.helpers import ROOT, flags


def save_copy(run, step, best_step, keep_best=True):
    """The released run's checkpoint, as if it had been saved at that step."""
    folder = shutil.copytree(run / "checkpoints/2", run / f"checkpoints/{step}")
    manifest = read_manifest(run / "checkpoints/2")
    manifest["history"]["best_step"] = best_step
    manifest["config"]["checkpoint"]["keep_best"] = keep_best
    write_manifest(folder, manifest | {"step": step})


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/promises/format_1/run", tmp_path / "runs/try")


def test_best_is_the_step_that_the_newest_checkpoint_knows_as_best(run, capsys):
    save_copy(run, 4, best_step=4)
    save_copy(run, 6, best_step=4)
    assert find_checkpoint(f"{run}/checkpoints/best").path == run / "checkpoints/4"
    assert run_command(["verify", f"{run}/checkpoints/best"]) == 0
    assert capsys.readouterr().out == f"{run}/checkpoints/4: whole\n"
    (run / "checkpoints/6/checkpoint.json").write_text("{")
    assert find_checkpoint(f"{run}/checkpoints/best/").path == run / "checkpoints/4"


def test_the_export_of_a_run_that_keeps_a_best_mentions_it(run, tmp_path, capsys):
    save_copy(run, 4, best_step=2)
    assert run_command(["export", f"--model={run}", f"--out={tmp_path}/last"]) == 0
    output = capsys.readouterr()
    assert f"Wrote {run}/checkpoints/4 " in output.out
    assert f"at step 2: for that one, name {run}/checkpoints/best" in output.err


def test_a_checkpoint_that_the_run_lacks_is_refused_with_those_that_it_has(run):
    with pytest.raises(jaxlm.DataError, match=r"no best checkpoint: it has saved no eval_loss.*keep_best"):
        find_checkpoint(f"{run}/checkpoints/best")
    save_copy(run, 4, best_step=3, keep_best=False)
    with pytest.raises(jaxlm.DataError, match="step 3 had the lowest eval_loss, and is not kept"):
        find_checkpoint(f"{run}/checkpoints/best")
    with pytest.raises(jaxlm.DataError, match=r"checkpoints/5 does not exist.*the steps 4, 2\."):
        find_checkpoint(f"{run}/checkpoints/5")


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("typed", "meant"), [("runs/tyr", "runs/try"), ("rusn/try", "runs/try"), ("runs/tyr/ema", "runs/try/ema")]
)
@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--prompt=a", "--model={}"],
        ["export", "--out=out", "--model={}"],
        ["prepare", "runs/try/metrics.jsonl", "--out=out", "--tokenizer={}"],
        ["train", *flags(), "--workdir=new", "--config.train.init_from={}"],
        ["verify", "{}"],
        ["average", "{}", "--out=out"],
        ["report", "{}", "--out=out.html"],
        ["train", *flags(), "--workdir=new", "--config.train.branch_from={}"],
    ],
    ids=lambda command: command[0],
)
def test_a_mistyped_folder_is_not_blamed_on_the_hub(run, command, typed, meant, serve_as_hub, monkeypatch, capsys):
    serve_as_hub(Refusing)
    monkeypatch.chdir(run.parent.parent)
    assert run_command([word.format(typed) for word in command]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "does not exist" in message or "no such file, folder or hub name" in message
    assert f"Did you mean {meant}?" in message
    assert "403" not in message


def test_read_metrics_gives_the_whole_rows_of_a_released_run_that_was_killed(run):
    file = run / "metrics.jsonl"
    expected = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text(file.read_text() + '{"step": 3, "lo')
    assert jaxlm.read_metrics(run) == expected
    assert [row["step"] for row in expected if "loss" in row] == [1, 2]
    file.unlink()  # as before its first step
    assert jaxlm.read_metrics(str(run)) == []
    with pytest.raises(jaxlm.DataError, match=f"does not exist. Did you mean {run}"):
        jaxlm.read_metrics(run.with_name("tyr"))
    with pytest.raises(jaxlm.DataError, match="is not a run folder"):
        jaxlm.read_metrics(run.parent)
