import json
import signal

import numpy as np
import pytest

import jaxlm
from jaxlm.checkpoint.integrity import read_manifest
from jaxlm.data.tokenize.tokenizer import ByteTokenizer
from jaxlm.inference.in_run import Evaluation
from jaxlm.main import run_command
from tests.families import write_task, write_tasks
from tests.helpers import long_but_for, rows, stored_arrays, tiny

pytest.importorskip("lm_eval", reason="tasks need the eval extra")


@pytest.mark.slow
def test_tasks_in_a_run_change_nothing_are_tokenized_once_and_equal_the_commands(tmp_path, capsys, monkeypatch):
    folder, names, seen = write_tasks(tmp_path), "choose,cloze,roll,write", []
    encode = ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    common = dict(data=dict(tokenizer="bytes"), mesh=dict(tensor=2), model=dict(residual_dropout=0.1))
    jaxlm.train(tiny(eval=dict(every=3, tasks=names, include_path=folder), **common), tmp_path / "scored")
    assert len(seen) == len(set(seen)) > 40
    jaxlm.train(tiny(eval=dict(every=0), **common), tmp_path / "plain")
    np.testing.assert_equal(stored_arrays(tmp_path / "scored", 6), stored_arrays(tmp_path / "plain", 6))

    early, late = rows(tmp_path / "scored", "tasks_seconds")
    assert early["tasks/roll/bits_per_byte"] != late["tasks/roll/bits_per_byte"]
    capsys.readouterr()
    assert (
        run_command(["eval", f"--model={tmp_path}/plain", f"--tasks={names}", f"--include_path={folder}", "--json"])
        == 0
    )
    scores = {
        f"tasks/{t}/{key}": x for t, each in json.loads(capsys.readouterr().out).items() for key, x in each.items()
    }
    assert scores == pytest.approx({key: x for key, x in late.items() if key.startswith("tasks/")}, rel=1e-4)
    assert len(scores) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "last"),
    long_but_for([(dict(stop=dict(when="tasks/choose/acc >= 0")), 3), (dict(train=dict(steps=3)), 3), ({}, 6)], 0),
)
@pytest.mark.long
def test_a_step_is_saved_before_its_tasks_and_a_resume_scores_them(changes, last, tmp_path, monkeypatch):
    tasks = dict(every=3, tasks="choose", include_path=write_tasks(tmp_path))
    config = tiny(data=dict(tokenizer="bytes"), eval=tasks, checkpoint=dict(every=3, keep_best=True), **changes)
    config.data.eval = config.data.train
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluation, "__call__", lambda *_: 1 / 0)
        jaxlm.train(config, tmp_path / "run")
    assert read_manifest(tmp_path / "run/checkpoints/3")["history"]["best_step"] is None
    for name in ("run", "run", "whole"):
        jaxlm.train(config, tmp_path / name)
    run, whole = (read_manifest(tmp_path / name / f"checkpoints/{last}") for name in ("run", "whole"))
    assert run["history"] | {"run": ""} == whole["history"] | {"run": ""}
    assert run["history"]["best_step"] and "unevaluated" not in run
    assert [row["step"] for row in rows(tmp_path / "run", "tasks/choose/acc")] == list(range(3, last + 1, 3))
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(1, last + 1))


class Signals:
    def after_step(self, step, state, metrics):
        if step == 3:
            signal.raise_signal(signal.SIGUSR1)


@pytest.mark.long
@pytest.mark.parametrize("train", [dict(steps=3), dict(stop_at=3)])
def test_a_signal_leaves_the_tasks_to_the_resume(train, tmp_path, capsys):
    tasks = dict(every=3, tasks="choose", include_path=write_tasks(tmp_path))
    config = tiny(data=dict(tokenizer="bytes"), model=dict(layers=1), eval=tasks, train=train)
    with pytest.raises(SystemExit, match="75"):
        jaxlm.train(config, tmp_path / "run", jaxlm.Components(hooks=[Signals()]))
    assert not rows(tmp_path / "run", "tasks_seconds")
    assert "tasks/choose/acc" in jaxlm.train(config, tmp_path / "run")
    assert [row["step"] for row in rows(tmp_path / "run")] == [1, 2, 3]
    assert ("Finished" in capsys.readouterr().out) == ("steps" in train)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param(dict(tasks="hellaswog"), r"no task hellaswog, .*Did you mean hellaswag", marks=pytest.mark.long),
        (dict(tasks="write"), "generates up to 9 tokens, and the model's context is 8"),
        (dict(tasks="choose", fewshot=99), "lm-eval cannot run choose"),
    ],
)
def test_a_task_that_cannot_run_fails_before_training(settings, message, tmp_path):
    config = tiny(data=dict(tokenizer="bytes", seq_len=8), eval=dict(include_path=write_tasks(tmp_path), **settings))
    with pytest.raises((jaxlm.ConfigError, jaxlm.DataError), match=message):
        jaxlm.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_task_that_fails_only_on_real_scores_does_not_end_the_run(tmp_path, capsys):
    rolling = dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text")
    write_task(tmp_path, "word", [dict(text="語" * 99)], **rolling, metric_list=[dict(metric="word_perplexity")])
    config = tiny(
        data=dict(tokenizer="bytes"), model=dict(layers=1), eval=dict(tasks="word", include_path=str(tmp_path))
    )
    assert jaxlm.train(config, tmp_path / "run")["step"] == 6
    assert "training goes on. lm-eval cannot run word: OverflowError" in "".join(capsys.readouterr())
    assert (tmp_path / "run/checkpoints/6").exists()
