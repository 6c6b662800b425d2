"""`--config=RUN/config.json` repeats the run."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.checkpoint.run_folder import config_json, write_record
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.config.sources import training_sources
from jaxlm.data.sampling.completion import complete_config
from jaxlm.main import run_command
from tests.families import exported
from tests.helpers import ROOT, rows, stored_arrays, tiny


def completed(config, devices=1):
    return complete_config(on_devices(parse_config(config), devices))


def recorded(config, folder, **record):
    """The `config.json` that a run of `config` writes."""
    write_record(folder, completed(config), record)
    return folder / "config.json"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("quickstart", {"model.heads": 8, "model.width": 64, "precision.compute": "float32", "train.steps": 7}),
        ("small_moe", {"model.moe.top_k": 1}),
        ("small_bert", {"data.seq_len": 16}),
        ("staged_adamw", {"stages.1.steps": 5}),
    ],
)
def test_it_gives_the_runs_config_and_takes_overrides_as_the_original_file_does(name, overrides, tmp_path):
    bytes_ = {"data.tokenizer": "bytes"}
    file = recorded(jaxlm.load_config(name, bytes_), tmp_path)
    assert config_json(completed(jaxlm.load_config(file))) == json.loads(file.read_text())
    assert completed(jaxlm.load_config(file, overrides), 8) == completed(jaxlm.load_config(name, bytes_ | overrides), 8)


def test_a_length_in_tokens_and_the_micro_batch_follow_a_new_batch(tmp_path):
    file = recorded(tiny(train=dict(steps=None, tokens=2560, micro_batch=16)), tmp_path)
    assert jaxlm.load_config(file).train.micro_batch == 16
    train = parse_config(jaxlm.load_config(file, {"train.global_batch": 8})).train
    assert (train.steps, train.micro_batch) == (20, None)


def test_the_vocabulary_follows_a_new_tokenizer(tmp_path):
    assert completed(jaxlm.load_config(recorded(tiny(), tmp_path), {"data.tokenizer": "bytes"})).model.vocab_size == 257


def test_a_new_mixture_replaces_the_one_source(tmp_path):
    file = recorded(tiny(), tmp_path)
    mixture = {"data.mixture": "[{'name': 'a', 'path': 'synthetic'}]"}
    assert [each.name for each in training_sources(parse_config(jaxlm.load_config(file, mixture)))] == ["a"]
    assert jaxlm.load_config(file, {"data.mixture": "()"}).data.train == "synthetic"
    with pytest.raises(jaxlm.ConfigError, match="both set"):
        jaxlm.load_config(file, mixture | {"data.train": "synthetic"})


def test_custom_keys_keep_their_types(tmp_path):
    file = recorded(tiny(custom=dict(weight=1.0, sizes=(1, 2), inner=dict(on=True))), tmp_path)
    custom = jaxlm.load_config(file, {"custom.weight": "0.5", "custom.sizes": "(3,)"}).custom
    assert custom.to_dict() == dict(weight=0.5, sizes=(3,), inner=dict(on=True))


def test_what_belongs_to_the_first_runs_folder_is_left_out(tmp_path, caplog):
    first = tiny(checkpoint=dict(mirror="memory://first"), resume=dict(step=3, accept="all"))
    config = jaxlm.load_config(recorded(first, tmp_path))
    assert (config.checkpoint.mirror, config.resume.step, config.resume.accept) == (None, None, ())
    assert "checkpoint.mirror" in caplog.text


def test_relative_paths_are_those_of_where_the_run_was_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jsonl", "pair.idx", "bytes"):
        Path(name).touch()
    paths = ["*.jsonl", "pair", "synthetic", "hf://datasets/a/b", "absent"]
    mixture = [dict(name=f"source{i}", path=path) for i, path in enumerate(paths)]
    file = recorded(tiny(data=dict(train="builtin", mixture=mixture, tokenizer="bytes")), tmp_path)
    assert [each["path"] for each in jaxlm.load_config(file).data.mixture] == paths
    monkeypatch.chdir(tmp_path.parent)
    data = jaxlm.load_config(file).data
    assert [each["path"] for each in data.mixture] == [f"{tmp_path}/*.jsonl", f"{tmp_path}/pair", *paths[2:]]
    assert data.tokenizer == "bytes"


def test_hooks_are_left_out_with_a_warning(tmp_path, caplog):
    jaxlm.load_config(recorded(tiny(), tmp_path, hooks=["StopEarly#0"]))
    assert "had hooks (StopEarly)" in caplog.text


@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_run_with_components_needs_its_python_file(command, tmp_path, capsys):
    file = recorded(tiny(), tmp_path, components={"optimizer": "lion#0"})
    assert run_command([command, f"--config={file}"]) == 2
    assert "components (optimizer)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama", "use_cache": true}', "Hugging Face model.*jaxlm import .*config.json --out"),
        ('{"train_batch_size": 8}', "not the config of a run.*jaxlm import"),
        ("[]", "not the config of a run"),
        ('{"model": ', "cannot be read as JSON"),
        ('{"model": {"widht": 1}, "data": {}, "train": {}, "mesh": {}}', "Did you mean model.width"),
    ],
)
def test_any_other_json_is_told_what_it_is(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.load_config(tmp_path / "config.json")
    with pytest.raises(jaxlm.ConfigError, match=r"is a folder\. Did you mean .*config\.json"):
        jaxlm.load_config(tmp_path)


def test_a_plan_takes_it_for_other_devices(tmp_path, capsys):
    assert run_command(["plan", f"--config={recorded(tiny(), tmp_path)}", "--devices=8", "--json"]) == 0
    config = json.loads(capsys.readouterr().out)["config"]
    assert (config["model"]["width"], config["mesh"]["data"]) == (32, 8)


def test_those_of_the_release_load(tmp_path):
    with tarfile.open(ROOT / "tests/promises/format_1/runs.tar.xz") as archive:
        members = [member for member in archive if Path(member.name).name == "config.json"]
        archive.extractall(tmp_path, members, filter="data")
    assert members
    for file in (tmp_path / member.name for member in members):
        stored = parse_config(json.loads(file.read_text()))
        assert parse_config(jaxlm.load_config(file, {"mesh.data": stored.mesh.data})).model == stored.model


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_fine_tuning_run_is_repeated_bit_for_bit_and_resumed_without_its_source(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported("qwen3", tmp_path / "source", layers=1)
    stages = [dict(name="a", steps=1), dict(name="b", steps=2, lr=1e-3)]
    settings = {"train.init_from": "source", "train.steps": None, "stages": stages, "train.stop_at": 2}
    settings |= {"model.rope_theta": 10_000, "model.vocab_size": 300, "data.train": corpus, "data.seq_len": 16}
    jaxlm.train(
        jaxlm.load_config("finetune", settings | {"eval.every": 0, "schedule.warmup_steps": 0, "train.log_every": 1}),
        "first",
    )
    assert run_command(["train", "--config=first/config.json"]) == 0
    assert Path("runs/first_repeat/config.json").read_text() == Path("first/config.json").read_text()
    np.testing.assert_equal(stored_arrays("runs/first_repeat", 2), stored_arrays("first", 2))

    shutil.rmtree("source")
    assert run_command(["train", "--config=first/config.json", "--workdir=first", "--config.train.stop_at=3"]) == 0
    assert [row["step"] for row in rows("first")] == [1, 2, 3]
