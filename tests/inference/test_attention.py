"""Attention's options in generation and scoring, against the training path, which has no cache and no packing."""

import jax
import numpy as np
import pytest

from jaxlm.config.load import parse_config
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator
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
def test_generation_and_scoring_equal_the_training_path(name, tensor):
    assert_inference_equals_training(parse_config(tiny(model=MODELS[name])), tensor)


def test_mla_caches_only_the_latent_and_the_shared_key_on_each_device():
    engine = Engine(parse_config(tiny(model=MODELS["latent"])), "float32", jax.devices()[:2], tensor=2)
    cache = Generator(engine).empty_cache(rows=3, places=64)
    assert [x.addressable_shards[0].data.shape for x in jax.tree.leaves(cache)] == [(3, 1, 64, 7 + 4)] * 2
