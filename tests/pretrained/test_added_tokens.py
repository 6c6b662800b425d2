"""A run that adds two tokens to its source, from its start to its export, and what its folder then refuses."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.checkpoint.integrity import read_manifest, write_manifest
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import parse_config
from jaxlm.config.schema import DataConfig
from jaxlm.forward.build import specs_of
from jaxlm.hf.export import export
from jaxlm.main import run_command
from jaxlm.pretrained.init_from import load_params
from jaxlm.pretrained.open import open_model
from jaxlm.pretrained.source_settings import taken_from
from tests.encoders import encoder
from tests.families import InMemory, exported, random_model, their_logits, theirs, weights_of
from tests.helpers import rows, write_jsonl

pytestmark = pytest.mark.usefixtures("two_devices")
SETTINGS = {"data.seq_len": 16, "train.steps": 2, "train.global_batch": 2, "train.log_every": 1, "eval.every": 0}
SETTINGS |= {"schedule.warmup_steps": 0, "optimizer.lr": 1e-2, "precision.compute": "float32"}
SETTINGS |= {"trackers.tensorboard": False}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    source = exported("qwen3", folder / "source", vocab_size=257, layers=1)
    definition = json.loads(Path(source, "tokenizer.json").read_text())
    (end,) = definition["added_tokens"]
    definition["added_tokens"] += [end | dict(id=257, content="<think>"), end | dict(id=258, content="</think>")]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    text = write_jsonl(folder / "text.jsonl", ["<think>a</think>b"] * 99)
    names = {"train.init_from": source, "data.tokenizer": folder / "tokenizer.json", "data.train": text}
    return SETTINGS | names | {"model.rope_theta": 10_000}


def train(workdir, settings):
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    return run_command(["train", "--config=finetune", f"--workdir={workdir}", *flags])


@pytest.fixture
def run(inputs, tmp_path, cache={}):  # noqa: B006
    """A copy of a run that has stopped at step 1 of 2."""
    if not cache:
        assert train(cache.setdefault("folder", tmp_path.parent / "with_tokens"), inputs | {"train.stop_at": 1}) == 0
    return shutil.copytree(cache["folder"], tmp_path / "run")


def test_the_old_weights_stay_and_each_new_row_is_their_mean(inputs):
    params = jax.device_get(jaxlm.init_state(jaxlm.load_config("finetune", inputs), jax.devices()[:2]).params)
    before = weights_of(inputs["train.init_from"])
    for name in ("embedding.weight", "head.weight"):
        np.testing.assert_allclose(params[name][257:], [before[name].mean(0)] * 2, atol=1e-6)
        params[name] = params[name][:257]
    np.testing.assert_equal(params, before)


def test_berts_bias_over_the_vocabulary_grows_too():
    model = parse_config(encoder("masked_lm")).model
    rng = np.random.default_rng(0)
    weights = InMemory({name: rng.random(spec.shape, np.float32) for name, spec in specs_of(model).items()})
    source = SavedModel("bert", model, DataConfig(), lambda: weights)
    larger = encoder("masked_lm", model=dict(vocab_size=model.vocab_size + 1), train=dict(init_from="bert"))
    config = taken_from(source, parse_config(larger))
    one_device = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",), devices=jax.devices()[:1]), jax.P())
    params = load_params(source, dict.fromkeys(weights, one_device), config)
    np.testing.assert_allclose(params["head.bias"], [*weights["head.bias"], weights["head.bias"].mean()], rtol=1e-5)


def test_the_run_resumes_with_a_source_that_has_moved_and_exports_its_tokens(inputs, run, tmp_path):
    moved = shutil.copytree(inputs["train.init_from"], tmp_path / "moved")
    assert train(run, inputs | {"train.init_from": moved}) == 0
    assert [row["step"] for row in rows(run)] == [1, 2]
    assert run_command(["export", f"--model={run}", f"--out={tmp_path}/out"]) == 0
    saved = open_model(str(tmp_path / "out"))
    assert (saved.model.vocab_size, saved.model.rope_theta) == (259, 10_000)
    assert saved.tokenizer().encode(["<think>a</think>"])[0].tolist() == [257, 97, 258]
    table = weights_of(saved)["embedding.weight"]
    assert not np.allclose(table[257], table[258], atol=1e-3)  # they began alike


@pytest.mark.parametrize("accept", ["train.init_from", "all"])
def test_another_source_is_refused_in_a_used_folder(inputs, run, accept, tmp_path, capsys):
    other = random_model("qwen3", vocab_size=257, layers=1)
    other.weights()["layers.0.attention.query.weight"] += 1e-3
    export(other, tmp_path / "other", "float32")
    before = (run / "config.json").read_text()
    for source in (tmp_path / "other", tmp_path / "absent", None):
        assert train(run, inputs | {"train.init_from": source, "resume.accept": accept}) == 2
        assert f"began from the weights of {inputs['train.init_from']}" in capsys.readouterr().err
    assert (run / "config.json").read_text() == before


def test_a_resume_cannot_change_the_model_even_to_a_default(inputs, run, capsys):
    assert train(run, inputs | {"model.norm_eps": 1e-5}) == 2
    assert "model.norm_eps was 0.001 and is now 1e-05" in capsys.readouterr().err


def test_a_run_of_the_release_resumes_with_the_flags_that_it_passed_over(inputs, run):
    manifest = read_manifest(run / "checkpoints/1")
    del manifest["source"]
    write_manifest(run / "checkpoints/1", manifest)
    passed_over = {"model.norm_eps": 1e-5, "model.layers": 7, "model.vocab_size": 300, "data.tokenizer": "bytes"}
    for _ in range(2):  # the second time from a checkpoint of today
        assert train(run, inputs | passed_over) == 0
    assert [row["step"] for row in rows(run)] == [1, 2]


@pytest.mark.long
def test_the_run_is_evaluated_and_generates(inputs, run, capsys):
    capsys.readouterr()
    assert run_command(["eval", f"--model={run}", f"--data={inputs['data.train']}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 99 * 5 - 1
    assert run_command(["generate", f"--model={run}", "--prompt=<think>", "--max_tokens=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"]


@pytest.mark.oracle
def test_transformers_reads_the_new_tokens_and_gives_the_old_logits(inputs, tmp_path):
    import transformers

    settings = {key: value for key, value in inputs.items() if key != "model.rope_theta"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs["train.init_from"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings |= {"data.tokenizer": tmp_path / "tokenizer", "optimizer.lr": 0, "train.steps": 1}
    assert train(tmp_path / "run", settings) == 0
    assert run_command(["export", f"--model={tmp_path}/run", f"--out={tmp_path}/out"]) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("<think>a</think>") == [257, 97, 258]
    old, new = (their_logits(theirs(name), [[5, 6, 7]]) for name in (inputs["train.init_from"], tmp_path / "out"))
    np.testing.assert_allclose(new[..., :257], old, atol=1e-5)
    np.testing.assert_allclose(new[..., 258], old.mean(-1), atol=1e-5)
