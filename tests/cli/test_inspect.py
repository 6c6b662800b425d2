import contextlib
import json

import pytest

import jaxlm
from jaxlm.main import run_command
from tests.helpers import rows, text_config, write_jsonl


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on text and chat, named by relative paths from a folder that the tests are not in."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "prose.txt").write_text("Once \x1b[31m upon a time. " * 30)
    write_jsonl(folder / "chat.jsonl", [{"instruction": f"Say {i}", "output": f"{i}!"} for i in range(20)])
    mixture = [dict(name="prose", path="prose.txt"), dict(name="chat", path="chat.jsonl")]
    config = text_config("builtin", dict(global_batch=8, steps=2), mixture=mixture, seq_len=80, split="8,2")
    with contextlib.chdir(folder):
        jaxlm.train(config, "run")
        return folder / "run", jaxlm.get_batch(config, 1)


@pytest.mark.slow
def test_inspect_shows_the_steps_batch_with_sources_and_masks(run, capsys):
    assert run_command(["inspect", f"--workdir={run[0]}", "--step=2", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["rows"]
    assert [row["source"] for row in shown] == ["prose", "chat"] * 4
    assert all([row[name] for row in shown] == values.tolist() for name, values in run[1].items())
    assert run_command(["inspect", f"--workdir={run[0]}", "--step=2"]) == 0
    text = capsys.readouterr().out
    assert "--- row 1: chat (chat.jsonl), sample 4" in text
    assert "!<|endoftext|>⟦<|user|>\nSay " in text
    assert "\\x1b[31m upon" in text
    assert "\x1b" not in text


def test_each_source_has_its_own_held_out_loss(run):
    (row,) = rows(run[0], "eval_loss")
    assert (
        min(row["eval_loss/prose"], row["eval_loss/chat"])
        < row["eval_loss"]
        < max(row["eval_loss/prose"], row["eval_loss/chat"])
    )


def test_a_step_outside_the_run_or_a_folder_that_is_none_is_refused(run, tmp_path, capsys):
    assert [run_command(["inspect", f"--workdir={folder}", "--step=3"]) for folder in (run[0], tmp_path)] == [2, 2]
    said = capsys.readouterr().err
    assert "from 1 to the run's 2 steps" in said
    assert "is not a run folder" in said
