"""Attention's options in generation and scoring, against the training path, which has no cache and no packing."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator, Sampling
from jaxlm.inference.scoring import Scorer
from tests.helpers import long_but_for, tiny
from tests.model.test_attention import MODELS
from tests.model.test_options import random_params

PROMPTS = [[5], list(range(20, 31)), [7, 8, 9, 200]]
COUNT, LONGEST = 9, 20


def loaded(config, tensor):
    params = random_params(config)
    engine = Engine(config, "float32", jax.devices()[:tensor], tensor)
    engine.load(params.items())
    return engine, params


def uncached(config, params):
    """A function from a text to the log-probabilities after each of its tokens."""
    logits = jax.jit(ModelWithLoss(config, "cpu").logits)

    def log_probs(text):
        inputs = np.array([text + [0] * (LONGEST - len(text))])
        positions = np.minimum(np.arange(LONGEST), len(text) - 1)[None]  # so that the padding chooses no rotation
        return np.asarray(jax.nn.log_softmax(logits(params, {"inputs": inputs, "positions": positions})[0]))

    return log_probs


def assert_inference_equals_training(config, tensor):
    engine, params = loaded(config, tensor)
    log_probs = uncached(config, params)
    results = Generator(engine).generate(PROMPTS, [COUNT] * len(PROMPTS), lambda *_: False)
    requests = [
        (prompt, ids[:count]) for prompt, ids in zip(PROMPTS, results, strict=True) for count in range(1, COUNT + 1)
    ]
    scores = Scorer(engine).score(requests)
    for (prompt, ids), (score, _) in zip(requests, scores, strict=True):
        rows = log_probs(prompt + ids[:-1])[len(prompt) - 1 :]
        assert ids[-1] == rows[len(ids) - 1].argmax()
        assert score == pytest.approx(rows[np.arange(len(ids)), ids].sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "tensor"), long_but_for([("latent", 2), ("grouped", 2), ("latent_alibi", 2), ("latent", 1)], 0)
)
@pytest.mark.slow
def test_generation_and_scoring_equal_the_training_path(name, tensor):
    assert_inference_equals_training(parse_config(tiny(model=MODELS[name])), tensor)


def test_mla_caches_only_the_latent_and_the_shared_key_on_each_device():
    engine = Engine(parse_config(tiny(model=MODELS["latent"])), "float32", jax.devices()[:2], tensor=2)
    cache = Generator(engine).empty_cache(rows=3, places=64)
    assert [x.addressable_shards[0].data.shape for x in jax.tree.leaves(cache)] == [(3, 1, 64, 7 + 4)] * 2


@pytest.mark.long
def test_longrope_follows_each_texts_own_length_beside_the_other_kinds_of_layer():
    """Two prompts pass the original length at different steps, and one is past it. All are padded past it."""
    scaling = dict(
        kind="longrope", factor=4, original_length=8, short_factors=(1, 1.5, 2, 3), long_factors=(5, 9, 4, 7)
    )
    layers = dict(layers=3, sliding_window=3, window_pattern="GLG", window_rope_theta=50.0, rope_pattern="RRN")
    multipliers = dict(embedding_multiplier=3.0, residual_multiplier=0.7, logit_multiplier=1.7, logit_softcap=2.5)
    assert_inference_equals_training(parse_config(tiny(model=dict(rope_scaling=scaling, **layers, **multipliers))), 1)


@pytest.mark.long
def test_making_the_cache_again_changes_no_draw():
    def drawn(scaling):
        engine, _ = loaded(parse_config(tiny(model=dict(layers=1, rope_scaling=scaling))), 1)
        sampling = Sampling(temperature=1.0, repetition_penalty=3.0)
        return Generator(engine).generate(PROMPTS, [COUNT] * len(PROMPTS), lambda *_: False, sampling)

    assert drawn(dict(kind="longrope", original_length=8, short_factors=(1,) * 4, long_factors=(1,) * 4)) == drawn({})


@pytest.mark.long
def test_a_variant_of_mla_gets_whole_keys_and_values():
    @jaxlm.per_token
    def variant(*_):
        return lambda q, k, v, attend: attend(q, jax.numpy.tanh(k), v) + v

    config = parse_config(tiny(model=MODELS["latent"]))
    assert_inference_equals_training(replace(config, components=jaxlm.Components(attention=variant)), tensor=2)


@pytest.mark.long
def test_generation_goes_through_a_users_layer_around_kv_up():
    class Squashed(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return jax.numpy.tanh(self.inner(x))

    @jaxlm.per_token
    def wrap(model, *_):
        model.layers[0].attention.kv_up = Squashed(model.layers[0].attention.kv_up)

    config = parse_config(tiny(model=MODELS["latent"]))
    assert_inference_equals_training(replace(config, components=jaxlm.Components(transform_model=wrap)), tensor=2)
