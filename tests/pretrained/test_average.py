"""`jaxlm average`: the mean is right, is a model like any other, and takes little memory."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.checkpoint.integrity import read_manifest, write_manifest
from jaxlm.hf.export import export
from jaxlm.main import run_command
from jaxlm.pretrained.average import average
from jaxlm.pretrained.open import open_model
from tests.encoders import data_for, encoder
from tests.families import NEWER, OPTIONS, exported, random_model, weights_of
from tests.helpers import ROOT, assert_close, long_but_for, stored_arrays, tiny, word_tokenizer

RELEASED = ROOT / "tests/promises/format_1/run"


def changed(folder, kind="llama", change=lambda x: x, tokenizer="bytes", **model):
    saved = random_model(kind, **model)
    saved.weights().update({name: change(x) for name, x in saved.weights().items()})
    export(replace(saved, data=replace(saved.data, tokenizer=tokenizer)), folder, "float32")
    return str(folder)


@pytest.mark.parametrize("kind", long_but_for(OPTIONS | NEWER, 0))
def test_the_mean_of_published_models_is_numpys_and_exports_as_their_family(kind, tmp_path):
    names = [changed(tmp_path / f.__name__, kind, f) for f in (np.sin, np.cos, np.negative)]
    assert run_command(["average", *names, f"--out={tmp_path}/mean"]) == 0
    expected = jax.tree.map(lambda *each: np.mean(each, axis=0), *map(weights_of, names))
    assert_close(weights_of(tmp_path / "mean"), expected, 1e-6)
    assert run_command(["export", f"--model={tmp_path}/mean", f"--out={tmp_path}/out"]) == 0
    assert_close(weights_of(tmp_path / "out"), expected, 1e-6)
    for file in ("config.json", "tokenizer.json", "generation_config.json"):
        assert (tmp_path / "out" / file).read_text() == (tmp_path / "sin" / file).read_text()


def test_the_mean_of_a_released_run_and_its_export_stands_alone_and_is_that_model(tmp_path, corpus, capsys):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    assert run_command(["export", f"--model={run}", f"--out={tmp_path}/export"]) == 0
    assert run_command(["average", str(run), f"{tmp_path}/export", f"--out={tmp_path}/first"]) == 0
    shutil.rmtree(run)
    mean = (tmp_path / "first").rename(tmp_path / "moved")
    assert run_command(["verify", str(mean)]) == 0

    def output(*command):
        capsys.readouterr()
        assert run_command([*command, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for command in (["eval", f"--data={corpus}"], ["generate", "--prompt=Heron", "--max_tokens=4"]):
        assert output(*command, f"--model={mean}") == output(*command, f"--model={RELEASED}")
    started = tiny(model=dict(vocab_size=None), train=dict(init_from=str(mean)))
    assert_close(jaxlm.init_state(started, jax.devices()[:1]).params, weights_of(RELEASED), 0)


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("objective", ["masked_lm", "span_qa", "retrieval", "image_classification"])
def test_the_mean_of_an_encoders_checkpoints_keeps_its_settings_and_is_evaluated(objective, tmp_path):
    data = data_for(objective, tmp_path)
    jaxlm.train(encoder(objective, data=data, train=dict(steps=2), checkpoint=dict(every=1)), tmp_path / "run")
    average([f"{tmp_path}/run/checkpoints/{step}" for step in (1, 2)], tmp_path / "mean")
    mean = open_model(f"{tmp_path}/mean")
    last = open_model(f"{tmp_path}/run")
    assert mean.model == last.model
    assert replace(mean.data, tokenizer=None, chat_template=None) == replace(
        last.data, tokenizer=None, chat_template=None
    )
    assert run_command(["eval", f"--model={tmp_path}/mean", f"--data={data['train']}"]) == 0


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_model_with_layers_of_its_own_is_averaged_without_their_code_and_loaded_with_it(tmp_path):
    file = ROOT / "examples/adapter.py"
    keys = {"train.steps": 2, "checkpoint.every": 1, "custom.bottleneck": 3, "data.train": "synthetic"}
    config = jaxlm.load_config(file, keys | {"precision.compute": "float32", "eval.every": 0})
    components = jaxlm.load_components(file, config)
    jaxlm.train(config, tmp_path / "run", components)
    average([f"{tmp_path}/run/checkpoints/{step}" for step in (1, 2)], tmp_path / "mean")
    name = "layers.0.mlp.adapter_up.kernel"
    expected = np.mean([stored_arrays(tmp_path / "run", step)[f"params.{name}"] for step in (1, 2)], axis=0)
    assert_close(dict(open_model(f"{tmp_path}/mean").weights().read([name])), {name: expected}, 1e-6)

    with pytest.raises(jaxlm.ConfigError, match=r"components\.transform_model.*load_model\(\.\.\., components=FILE\)"):
        jaxlm.load_model(tmp_path / "mean")
    by_file = jaxlm.load_model(tmp_path / "mean", components=file)
    by_object = jaxlm.load_model(tmp_path / "mean", components=components)
    np.testing.assert_array_equal(by_file.logits("a"), by_object.logits("a"))
    assert by_file.generate("a", 3) == by_object.generate("a", 3)
    assert config.model.width == by_file.hidden_states("a", 1).shape[-1]


def test_the_peak_is_a_few_weights_however_many_models_there_are(tmp_path):
    name = exported("llama", tmp_path / "model", width=128, mlp_width=512, layers=16)
    sizes = [x.nbytes for x in weights_of(name).values()]

    def peak(count):
        tracemalloc.start()
        average([name] * count, tmp_path / str(count))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(4) < min(peak(1) + 3 * max(sizes) + 2**20, sum(sizes) / 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(layers=1), r"model.layers (2 and 1)"),
        (dict(rope_theta=77.0), "model.rope_theta ("),
        (dict(change=lambda x: x * np.nan), "is not finite"),
        (dict(tokenizer="words"), "their tokenizers have different vocabularies"),
    ],
)
def test_models_that_do_not_fit_are_refused_and_nothing_is_left(changes, cause, tmp_path, capsys):
    if "tokenizer" in changes:
        changes = dict(tokenizer=word_tokenizer(tmp_path, ["a"]))
    names = [changed(tmp_path / "first"), changed(tmp_path / "second", **changes)]
    assert run_command(["average", *names, f"--out={tmp_path}/new/mean"]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("new/*"))


def test_tables_of_positions_of_two_lengths_are_refused_by_their_shapes(tmp_path):
    names = [changed(tmp_path / str(length), "gpt2", max_positions=length) for length in (32, 64)]
    with pytest.raises(jaxlm.DataError, match=r"position_embedding.weight \(\(32, 40\) and \(64, 40\)\)"):
        average(names, tmp_path / "mean")


def test_nothing_is_overwritten_and_no_run_gains_a_false_checkpoint(tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    average([str(run)], tmp_path / "mean")
    before = sorted(tmp_path.rglob("*"))
    for out in ("run", "mean", "run/run.json", "run/checkpoints/3", "run/checkpoints/2/mean"):
        with pytest.raises(jaxlm.DataError, match="Give --out"):
            average([str(run)], tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before


def test_until_its_last_weight_an_average_leaves_nothing_that_opens(tmp_path, monkeypatch):
    name = changed(tmp_path / "model")
    save = np.save

    def save_and_copy(*args, **options):
        """The copy is what a kill would leave."""
        save(*args, **options)
        shutil.copytree(tmp_path / "work", tmp_path / "killed", dirs_exist_ok=True)

    with monkeypatch.context() as patch:
        patch.setattr(np, "save", save_and_copy)
        average([name], tmp_path / "work/mean")
    assert list(tmp_path.glob("killed/**/*.npy"))
    assert not list(tmp_path.glob("killed/**/checkpoint.json"))
    assert not (tmp_path / "killed/mean").exists()
    average([name], tmp_path / "killed/mean")
    assert [path.name for path in (tmp_path / "killed").iterdir()] == ["mean"]


def test_a_damaged_average_and_one_of_a_later_format_are_refused(tmp_path):
    mean = tmp_path / "mean"
    average([str(RELEASED)], mean)
    np.save(mean / "state/weights/0.npy", np.load(mean / "state/weights/0.npy") + 1)
    with pytest.raises(jaxlm.DataError, match=r"0\.npy does not match its checksum"):
        jaxlm.load_model(mean)
    manifest = read_manifest(mean)
    manifest["average"]["format"] += 1
    write_manifest(mean, manifest)
    with pytest.raises(jaxlm.DataError, match="Upgrade jaxlm"):
        jaxlm.load_model(mean)
