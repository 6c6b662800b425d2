"""Whole steps in which one device's experts get more tokens than its buffer holds, against one device."""

import functools

import jax
import numpy as np
import pytest

import jaxlm
from tests.helpers import random_batch, take_steps, tiny

pytestmark = pytest.mark.long


def two_steps(devices, model=(), exchange="ragged", **changes):
    moe = dict(experts=8, top_k=2, router_bias=True, aux_weight=0.1, mlp_width=20, exchange=exchange)
    config = tiny(model=dict(moe=moe, mlp_bias=True, **dict(model)), optimizer=dict(lr=1e-3, eps=1e-5), **changes)
    state = jaxlm.init_state(config, jax.devices()[:devices])
    state.params["layers.1.mlp.router.bias"] += np.float32([0, 0, 0.3, 0.3, 0, 0, 0, 0])
    return take_steps(config, [random_batch(config, seed) for seed in range(2)], devices, state)


alone = functools.cache(lambda: two_steps(1))


@pytest.mark.parametrize(
    ("mesh", "remat", "model", "exchange"),
    [
        (dict(expert=4, pipeline=2), "none", {}, "ragged"),
        (dict(expert=4, zero=3), "none", dict(scan_layers=True), "ragged"),
        (dict(expert=4, tensor=2, sequence_parallel=True), "selective", {}, "ragged"),
        (dict(expert=4, context=2, zero=3), "full", {}, "ragged"),
        (dict(expert=4, pipeline=2, zero=3), "selective", {}, "all_gather"),
    ],
)
def test_further_rounds_match_one_device(mesh, remat, model, exchange):
    state, history = two_steps(8, model, exchange, mesh=mesh, train=dict(micro_batch=1, remat=remat))
    expected, expected_history = alone()
    assert history[0]["moe_max_load"] > 3  # of two experts on one device, whose buffer holds loads of 2
    for metrics, wanted in zip(history, expected_history, strict=True):
        assert jax.tree.map(float, metrics) == pytest.approx(jax.tree.map(float, wanted), abs=1e-5)
    for name, value in state.params.items():
        np.testing.assert_allclose(value, expected.params[name], rtol=0, atol=2e-6, err_msg=name)
