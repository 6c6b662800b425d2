"""`jaxlm.load_model`, as a notebook uses it."""

import gc
import json

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from flax import nnx

import jaxlm
from jaxlm.inference.scoring import PASS_TOKENS
from jaxlm.main import run_command
from tests.encoders import data_for, encoder
from tests.families import NEWER, OPTIONS, exported, logits_of, their_greedy, their_logits, theirs
from tests.helpers import ROOT, assert_close, long_but_for, python, random_batch, tiny

RELEASED = ROOT / "tests/promises/format_1/run"
TOKENS = np.random.default_rng(0).integers(256, size=(3, 21))
NOTEBOOK = """
import logging, os, sys, jax, jaxlm
def settings():
    own = {key: x for key, x in os.environ.items() if key.startswith(("XLA", "JAX"))}
    return own, jax.config.values["jax_compilation_cache_dir"], logging.getLogger("jaxlm").handlers[:]
before = settings()
model = jaxlm.load_model(sys.argv[1])
model.generate("a", 2)
assert settings() == before
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="module")
def model(folder):
    return jaxlm.load_model(folder)


def test_padding_changes_no_logit_and_lengths_share_a_compile(model, folder):
    expected = logits_of(folder, TOKENS)
    for length in (17, 19, 21):
        assert_close(model.logits(TOKENS[:, :length].tolist()), expected[:, :length], 1e-5)
    assert model._activations.logits_step._cache_size() == 1


def test_more_rows_than_a_pass_takes_keep_their_order(model, monkeypatch):
    expected = model.logits(TOKENS)
    monkeypatch.setitem(PASS_TOKENS, "cpu", 4 * 32)
    assert_close(model.logits(np.tile(TOKENS, (3, 1))), np.tile(expected, (3, 1, 1)), 1e-6)


def test_a_score_is_the_sum_of_the_texts_log_probabilities(model):
    def by_hand(ids, start):
        log_probs = np.asarray(jax.nn.log_softmax(model.logits([ids[:-1]])[0]))
        return log_probs[np.arange(len(ids) - 1), ids[1:]][start - 1 :].sum()

    expected = [by_hand(list(b"A naive cat"), 7), by_hand(list("A naive héron".encode()), 7)]
    assert model.score([" cat", " héron"], context="A naive") == pytest.approx(expected, rel=1e-5)
    assert model.score("cat") == pytest.approx(by_hand([256, *b"cat"], 1), rel=1e-5)
    assert model.score([" cat", ""], ["A naive", "x"]) == pytest.approx([expected[0], 0], rel=1e-5)


def test_it_generates_what_the_command_does(model, folder, capsys):
    flags = ["--prompt=Once", "--prompt=A cat", "--max_tokens=9", "--top_k=5", "--seed=3", "--json"]
    assert run_command(["generate", f"--model={folder}", *flags]) == 0
    expected = [each["text"] for each in json.loads(capsys.readouterr().out)["completions"]]
    assert model.generate(["Once", "A cat"], max_tokens=9, top_k=5, seed=3) == expected
    assert model.generate([]) == []
    assert model.decode(model.encode("naïve")) == "naïve"


@pytest.mark.long
def test_a_run_loads_in_any_type_and_keeps_none_of_its_files_open():
    wide = jaxlm.load_model(RELEASED)
    narrow = jaxlm.load_model(f"{RELEASED}/checkpoints/2", dtype=jnp.bfloat16)
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(RELEASED))]
    assert wide.logits("Heron").shape == (1, 5, wide.config.vocab_size)
    assert 0 < np.abs(narrow.logits("Heron") - wide.logits("Heron")).max() < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([[1, 259]]), "id 259 is outside the vocabulary.*0 to 258"),
        (lambda model: model.hidden_states([[-1]]), "id -1 is outside"),
        (lambda model: model.logits([[1, 2], [3]]), "from 1 to 2 tokens"),
        (lambda model: model.logits(["a", "bcd"]), "from 1 to 3 tokens"),
        (lambda model: model.logits([1, 2]), r"need \[batch, length\]"),
        (lambda model: model.logits([[]]), "at least one"),
        (lambda model: model.logits([[1.5]]), "whole numbers"),
        (lambda model: model.hidden_states([[1]], layer=3), "layer must be a whole number from -3 to 2"),
        (lambda model: model.score(["a", "b"], ["c"]), "2 texts and 1 contexts"),
        (lambda model: model.generate([1, 2]), "prompt must be a string"),
        (lambda model: model.generate(""), "A prompt is empty"),
        (lambda model: model.generate("a", max_tokens=0), "max_tokens must be a whole number from 1"),
        (lambda model: model.generate("a", temperature=-1), "temperature must be a number from 0 up"),
        (lambda _: jaxlm.load_model(RELEASED, dtype="int8"), "float32, bfloat16 or float16"),
        (lambda _: jaxlm.load_model(RELEASED / "ema"), "holds no moving average"),
        (lambda _: jaxlm.load_model(RELEASED.with_name("runn")), "does not exist. Did you mean"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((jaxlm.ConfigError, jaxlm.DataError), match=message):
        call(model)


@pytest.mark.long
def test_loading_and_generating_change_no_setting_of_the_process():
    assert python("-c", NOTEBOOK, RELEASED).stdout == ""


@pytest.mark.long
def test_a_model_that_is_split_over_devices_gives_the_same(model, folder, monkeypatch):
    monkeypatch.setattr("jaxlm.inference.loaded.least_tensor_split", lambda *_: 2)
    split = jaxlm.load_model(folder)
    assert_close(split.logits(TOKENS), model.logits(TOKENS), 1e-5)
    assert_close(split.hidden_states(TOKENS, 1), model.hidden_states(TOKENS, 1), 1e-5)


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_layer_that_mixes_tokens_sees_no_padding(tmp_path):
    class Centred(nnx.Module):
        def __init__(self, mlp):
            self.mlp = mlp

        def __call__(self, x, context):
            return self.mlp(x - x.mean(1, keepdims=True), context)

    def centre(model, config, rngs):
        model.layers[0].mlp = Centred(model.layers[0].mlp)

    components = jaxlm.Components(transform_model=centre)
    config = tiny(data=dict(seq_len=5), train=dict(steps=2))
    jaxlm.train(config, tmp_path, components)
    batch = random_batch(config)
    log_probs = jax.nn.log_softmax(jaxlm.load_model(tmp_path, components=components).logits(batch["inputs"]))
    losses = -np.take_along_axis(np.asarray(log_probs), batch["targets"][..., None], -1)[..., 0]
    config.train.init_from = str(tmp_path)
    state = jaxlm.init_state(config, components=components)
    expected = jax.jit(jaxlm.make_eval_step(config, components=components))(state, batch)["loss"]
    assert np.average(losses, weights=batch["weights"]) == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("kind", long_but_for(OPTIONS | NEWER, list(OPTIONS).index("gpt2")))
def test_logits_and_each_layers_hidden_states_are_those_of_transformers(kind, tmp_path):
    import torch

    folder = exported(kind, tmp_path / kind)
    model = jaxlm.load_model(folder)
    reference = theirs(folder)
    assert_close(model.logits(TOKENS), their_logits(reference, TOKENS), 1e-4)
    states = reference(torch.tensor(TOKENS[:, :13]), output_hidden_states=True).hidden_states
    for layer in (0, 1, -1):
        assert_close(model.hidden_states(TOKENS[:, :13], layer), states[layer].numpy(), 1e-4)
    assert model.generate("Once", 6) == model.decode(their_greedy(reference, list(b"Once"), 6))


@pytest.mark.long
@pytest.mark.oracle
@pytest.mark.usefixtures("two_devices")
def test_an_encoder_gives_the_hidden_states_of_transformers_and_refuses_the_rest(tmp_path):
    import torch
    import transformers

    jaxlm.train(encoder("masked_lm", data=data_for("masked_lm", tmp_path), train=dict(steps=2)), tmp_path / "run")
    assert run_command(["export", f"--model={tmp_path}/run", f"--out={tmp_path}/out"]) == 0
    tokens = TOKENS % 20
    states = transformers.AutoModel.from_pretrained(tmp_path / "out")(torch.tensor(tokens), output_hidden_states=True)
    for name in ("run", "out"):
        model = jaxlm.load_model(tmp_path / name)
        for layer, expected in enumerate(states.hidden_states):
            assert_close(model.hidden_states(tokens, layer), expected.detach().numpy(), 1e-4)
    with pytest.raises(jaxlm.DataError, match="context is 48"):
        model.hidden_states(np.zeros((1, 49), int))
    for method in (model.logits, model.score, model.generate):
        with pytest.raises(jaxlm.ConfigError, match=r"needs a causal_lm model.*hidden_states"):
            method("a")
