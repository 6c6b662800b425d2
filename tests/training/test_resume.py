"""Resuming with a changed config, from a chosen step, and past damage."""

import errno
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from benchmarks import trials
from jaxlm.base.errors import RunError
from jaxlm.config.load import as_config_dict, override, parse_config
from jaxlm.main import run_command
from tests.helpers import rows, sentences, stored_arrays, tiny, write_jsonl

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.fixture(scope="module")
def config(corpus, tmp_path_factory):
    other = write_jsonl(tmp_path_factory.mktemp("other") / "b.jsonl", sentences(99, seed=1))
    data = dict(train="builtin", tokenizer="bytes", mixture=[dict(name="a", path=corpus), dict(name="b", path=other)])
    base = parse_config(
        tiny(
            model=dict(layers=1),
            data=data,
            schedule=dict(kind="linear", min_lr=1e-3),
            train=dict(steps=9),
            checkpoint=dict(every=3),
        )
    )
    return lambda changes=(): as_config_dict(override(base, dict(changes)))


@pytest.fixture
def run(config, tmp_path, cache={}):  # noqa: B006
    """A copy of a run that has stopped at step 6 of 9."""
    if not cache:
        jaxlm.train(config({"train.stop_at": 6}), cache.setdefault("folder", tmp_path.parent / "stopped_at_6"))
    return shutil.copytree(cache["folder"], tmp_path / "run")


def samples_of(run, step, capsys):
    capsys.readouterr()
    assert run_command(["inspect", f"--workdir={run}", f"--step={step}", "--json"]) == 0
    seen = json.loads(capsys.readouterr().out)["rows"]
    return {name: [row["sample"] for row in seen if row["source"] == name] for name in "ab"}


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.beta2": 0.9}, r"optimizer.beta2 was 0.95 and is now 0.9.*--config.resume.accept=optimizer.beta2"),
        ({"optimizer.lr": 0.1}, r"--config.resume.schedule=new"),
        ({"data.mixture.0.weight": 3}, r"--config.resume.accept=data.mixture\."),
        ({"model.layers": 2, "resume.accept": "all"}, "holds another model"),
        ({"train.init_from": "other/model", "resume.accept": "all"}, "began from scratch"),
        ({"resume.step": 4}, "has 3 or 6"),
    ],
)
def test_a_change_to_the_training_needs_the_users_word(changes, message, config, run):
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.train(config(changes), run)
    assert names(run) == ["3", "6"]


def test_new_weights_and_a_new_batch_go_on_from_each_sources_first_unread_sample(config, run, capsys):
    changes = {
        "data.mixture.0.weight": 3,
        "train.global_batch": 8,
        "guards.window": 7,
        "resume.accept": "data,train,guards",
    }
    jaxlm.train(config(changes | {"train.stop_at": 7}), run)
    jaxlm.train(config(changes | {"resume.accept": ""}), run)  # the word is needed once
    assert samples_of(run, 6, capsys) == {"a": list(range(40, 48)), "b": list(range(40, 48))}
    assert samples_of(run, 7, capsys) == {"a": list(range(48, 54)), "b": [48, 49]}
    assert samples_of(run, 8, capsys) == {"a": list(range(54, 60)), "b": [50, 51]}
    assert rows(run)[-1]["tokens"] == 16 * (6 * 16 + 3 * 8)


@pytest.mark.slow
def test_the_stored_schedule_stays_its_end_included_until_the_new_one_is_asked_for(config, run, capsys):
    jaxlm.train(config({"train.steps": 20, "train.stop_at": 8}), run)
    assert "train.steps was 9 and is now 20" in capsys.readouterr().err
    jaxlm.train(config({"train.steps": 20, "train.stop_at": 11, "optimizer.lr": 1, "resume.schedule": "stored"}), run)
    jaxlm.train(config({"train.steps": 20, "train.stop_at": 12, "resume.schedule": "new"}), run)
    expected = [*(1e-2 - 1e-3 * k for k in range(9)), 1e-3, 1e-3, 1e-3 + 9e-3 * 9 / 20]
    assert [row["lr"] for row in rows(run)] == pytest.approx(expected)


def test_a_chosen_step_is_gone_back_to_once(config, run):
    jaxlm.train(config({"resume.step": 3, "train.stop_at": 4}), run)
    jaxlm.train(config({"resume.step": 3, "train.stop_at": 6}), run)
    assert [row["step"] for row in rows(run, "changes")] == [3, 4]
    np.testing.assert_equal(stored_arrays(run, 6), stored_arrays(run, "6.abandoned"))


def flip(checkpoint):
    file = max(
        (path for path in checkpoint.glob("state/weights/**/*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_damaged_checkpoint_is_named_set_aside_and_made_again(config, run, capsys):
    right = stored_arrays(run, 6)
    flip(run / "checkpoints/6")
    assert run_command(["verify", str(run)]) == 1
    assert "checkpoints/6: damaged: state/weights/" in capsys.readouterr().out
    assert run_command(["export", f"--model={run}/checkpoints/6", f"--out={run}/out"]) == 2
    assert run_command(["export", f"--model={run}", f"--out={run}/out"]) == 0
    assert "checkpoints/3 to" in capsys.readouterr().out
    jaxlm.train(config({"train.stop_at": 6}), run)
    assert "Warning: The checkpoint of step 6 is damaged" in capsys.readouterr().err
    assert names(run) == ["3", "6", "6.damaged"]
    np.testing.assert_equal(stored_arrays(run, 6), right)


def test_a_run_whose_checkpoints_are_all_bad_or_newer_is_never_started_over(config, run):
    log = (run / "metrics.jsonl").read_bytes()
    flip(run / "checkpoints/3")
    (manifest := run / "checkpoints/6/checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(jaxlm.DataError, match="Upgrade jaxlm"):
        jaxlm.train(config(), run)
    manifest.unlink()
    for _ in range(2):
        with pytest.raises(jaxlm.DataError, match=r"No checkpoint .* can be resumed"):
            jaxlm.train(config(), run)
    assert (names(run), (run / "metrics.jsonl").read_bytes()) == (["3", "6"], log)


@pytest.mark.slow
def test_random_damage_never_restores_wrong_values(tmp_path):
    result = trials.damage(tmp_path, random.Random(0), 12)
    assert result == {"damaged": 12, "found": 12, "restored": 0, "faults": []}


@pytest.mark.parametrize(
    ("file", "code", "error"), [("metrics.jsonl", errno.ENOSPC, RunError), (".lock", errno.EROFS, jaxlm.DataError)]
)
def test_a_full_or_read_only_disk_gets_a_message_and_the_checkpoints_stay_whole(
    file, code, error, config, run, monkeypatch
):
    def refusing(path, mode="r", *args, plain=Path.open, **options):
        if path.name == file and "a" in mode:
            raise OSError(code, errno.errorcode[code])
        return plain(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", refusing)
    with pytest.raises(error, match=rf"Cannot write .*{errno.errorcode[code]}"):
        jaxlm.train(config(), run)
    assert (run_command(["verify", str(run)]), names(run)) == (0, ["3", "6"])
