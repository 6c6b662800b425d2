"""Whole steps on a real GPU. Run them with `make gpu`."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator
from jaxlm.inference.scoring import Scorer
from tests.encoders import encoder
from tests.families import random_model
from tests.helpers import assert_close, random_batch, stored_arrays, tiny

pytestmark = pytest.mark.gpu


def small(model=(), **changes):
    return tiny(model=dict(model, width=256, mlp_width=512), data=dict(seq_len=256), **changes)


def first_moments(config, devices, batch):
    step = jax.jit(jaxlm.make_train_step(config, devices))
    return step(jaxlm.init_state(config, devices), batch)[0].opt_state["direction"].mu


@pytest.mark.parametrize(("compute", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_the_gpus_gradients_match_a_cpus(compute, tolerance):
    on_gpu = first_moments(small(precision=dict(compute=compute)), jax.devices(), random_batch(small()))
    assert_close(on_gpu, first_moments(small(), jax.devices("cpu")[:1], random_batch(small())), tolerance)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    for folder, stop in (("whole", None), ("broken", 3), ("broken", None)):
        config = small(precision=dict(compute="bfloat16"), compiler=dict(deterministic=True), train=dict(stop_at=stop))
        jaxlm.train(config, tmp_path / folder)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "whole", 6))


@pytest.mark.parametrize("documents", [5, 60])
def test_isolated_documents_match_a_cpus_below_and_past_cudnns_limit(documents):
    config = small(precision=dict(compute="bfloat16"))
    batch = random_batch(config) | {
        "segment_ids": np.sort(np.random.default_rng(0).integers(documents, size=(16, 256)))
    }
    assert_close(
        first_moments(config, jax.devices(), batch), first_moments(small(), jax.devices("cpu")[:1], batch), 3e-2
    )


def test_scores_and_continuations_match_a_cpus():
    def results(devices):
        saved = random_model("mistral")
        engine = Engine(saved.model, "float32", devices[:1], tensor=1)
        engine.load(saved.weights().items())
        continuations = Generator(engine).generate([[1, 2, 3], [4] * 20], [12, 12], lambda *_: False)
        return Scorer(engine).score([([1, 2, 3], ids) for ids in continuations]), continuations

    assert_close(results(jax.devices()), results(jax.devices("cpu")), 1e-5)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        (dict(train=dict(remat="selective", offload_activations=True, offload_optimizer=True)), 3e-2),
        (dict(model=dict(moe=dict(experts=4, top_k=4))), 3e-2),  # every expert, so that rounding changes no route
        (dict(model=dict(moe=dict(experts=4, top_k=4, capacity_factor=0.5, overflow="causal"))), 3e-2),
        (dict(precision=dict(fp8=True)), 0.3),
    ],
    ids=["offload", "dropless", "capacity", "fp8"],
)
def test_offload_experts_and_fp8_match_a_cpus_fp32(changes, tolerance):
    exact = small(model=changes.get("model", {}))
    config = small(**changes)
    config.precision.compute = "bfloat16"
    on_gpu, batch = jax.devices()[:1], random_batch(config)
    assert_close(first_moments(config, on_gpu, batch), first_moments(exact, jax.devices("cpu")[:1], batch), tolerance)


@pytest.mark.parametrize("objective", ["masked_lm", "image_classification"])
def test_an_encoders_gradients_match_a_cpus(objective):
    batch = jaxlm.get_batch(encoder(objective), 0)
    if "lengths" in batch:
        batch["lengths"][:], batch["masked_positions"] = np.arange(48, 16, -2), batch["masked_positions"] % 16
    on_gpu = first_moments(encoder(objective, precision=dict(compute="bfloat16")), jax.devices(), batch)
    exact = first_moments(encoder(objective), jax.devices("cpu")[:1], batch)
    names = [name for name in exact if not name.endswith("key.bias")]  # whose gradient is rounding alone
    assert_close([on_gpu[name] for name in names], [exact[name] for name in names], 6e-2)
