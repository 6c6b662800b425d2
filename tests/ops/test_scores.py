"""The soft cap, sinks and narrow values in each kernel that is not fused, against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops.attention.biased import Bias, biased_attention
from jaxlm.ops.attention.blocked import blocked_attention
from jaxlm.ops.attention.kernels import reference_attention
from jaxlm.ops.dropout import HeadDropout, mask
from tests.helpers import assert_close, long_but_for
from tests.ops.test_kernels import normal, with_gradients

LENGTH, CAP = 261, 1.5  # three blocks, with padding
SLOPES = np.float32([[0.5, 0.25, 0.125, 0.0]])
KERNELS = {
    "blocked": blocked_attention,
    "reference": reference_attention,
    "biased": functools.partial(biased_attention, bias=Bias(SLOPES), chunk=100),
}


@pytest.mark.parametrize(
    ("name", "causal"), long_but_for([(name, causal) for causal in (True, False) for name in KERNELS], 0, 2)
)
def test_a_kernel_caps_its_scores_and_gives_the_sink_a_share(name, causal):
    places = np.arange(LENGTH)
    back = places[:, None] - places
    segments = jnp.stack([places // 200, places > 0]).astype(np.int32)
    window = 150 if causal else None
    dropout = HeadDropout(0.2, jnp.arange(8, dtype=jnp.uint32).reshape(2, 4))

    def defined(q, k, v, sinks):
        scores = CAP * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 4 / CAP)
        scores -= (name == "biased") * SLOPES[..., None, None] * abs(back)
        visible = (segments[:, None, :, None] == segments[:, None, None]) & ((back >= 0) & (back < 150) | (not causal))
        weights = jnp.exp(scores) * visible
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]
        weights *= mask(dropout.seeds[..., None, None], places[:, None], places, dropout.rate)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, 2))

    def kernel(q, k, v, sinks):
        return KERNELS[name](q, k, v, segments, window, dropout, causal=causal, softcap=CAP, sinks=sinks)

    inputs = *normal((2, LENGTH, 4, 16), (2, LENGTH, 2, 16), (2, LENGTH, 2, 5)), jnp.array([-2.0, 0, 3, 6])
    assert_close(with_gradients(kernel, *inputs), with_gradients(defined, *inputs), 1e-5)


def test_the_memory_of_capped_blocks_grows_linearly_in_both_passes():
    def loss(q, sinks):
        return blocked_attention(q, q, q, None, softcap=CAP, sinks=sinks).sum()

    def working_memory(length):
        shapes = jax.ShapeDtypeStruct((1, length, 2, 16), "float32"), jax.ShapeDtypeStruct((2,), "float32")
        return jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert working_memory(16_384) <= 4 * working_memory(4096)
