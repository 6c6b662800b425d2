"""Each fast kernel against its plain reference, gradients included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.schema import RopeScaling
from jaxlm.ops.activation import reference_swiglu, swiglu
from jaxlm.ops.attention.blocked import blocked_attention
from jaxlm.ops.attention.kernels import choose_kernel, cudnn_attention, cudnn_bidirectional, reference_attention
from jaxlm.ops.cross_entropy import chunked_cross_entropy, reference_cross_entropy
from jaxlm.ops.dropout import HeadDropout, dropout
from jaxlm.ops.embedding import embed
from jaxlm.ops.rotary import rotate, rotation
from tests.helpers import assert_close, tiny

pytestmark = pytest.mark.oldest_jax


def normal(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]


def with_gradients(function, *args):
    def run(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, pull_back(normal(out.shape, dtype=jnp.bfloat16)[0].astype(out.dtype))

    with jax.default_matmul_precision("highest"):
        return jax.jit(run)(*args)


def in_fp32(*arrays):
    return [x.astype(jnp.float32) for x in arrays]


@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        (blocked_attention, jnp.float32, 1e-5),
        (blocked_attention, jnp.bfloat16, 2e-2),
        pytest.param(cudnn_attention, jnp.bfloat16, 2e-2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("length", "kv_heads", "isolated", "window"),
    [(7, 4, False, None), (512, 2, False, None), (601, 1, True, None), (512, 2, False, 130), (601, 1, True, 3)],
)
def test_attention_matches_its_reference(kernel, dtype, tolerance, length, kv_heads, isolated, window):
    qkv = normal((2, length, 4, 16), *[(2, length, kv_heads, 16)] * 2, dtype=dtype)
    segments = np.stack([np.arange(length) // 290, np.arange(length) > 0]).astype(np.int32) if isolated else None
    expected = with_gradients(lambda *qkv: reference_attention(*qkv, segments, window), *in_fp32(*qkv))
    assert_close(with_gradients(lambda *qkv: kernel(*qkv, segments, window), *qkv), expected, tolerance)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("length", "real"), [(197, None), (130, 77)])
def test_bidirectional_attention_sees_every_token_and_no_padding(fused, length, real):
    kernel = cudnn_bidirectional if fused else lambda *args: blocked_attention(*args, causal=False)
    qkv = normal(*[(2, length, 4, 16)] * 3, dtype=jnp.bfloat16 if fused else jnp.float32)
    segments = real and np.tile(np.arange(length) >= real, (2, 1)).astype(np.int32)
    expected = with_gradients(lambda *qkv: jax.nn.dot_product_attention(*(x[:, :real] for x in qkv)), *in_fp32(*qkv))
    assert_close(with_gradients(lambda *qkv: kernel(*qkv, segments)[:, :real], *qkv), expected, 2e-2 if fused else 1e-5)


def test_attention_in_blocks_drops_what_its_reference_drops():
    qkv = normal((2, 300, 4, 16), *[(2, 300, 2, 16)] * 2)
    dropped = HeadDropout(0.3, jnp.arange(8, dtype=jnp.uint32).reshape(2, 4))
    expected = with_gradients(lambda *qkv: reference_attention(*qkv, None, None, dropped), *qkv)
    assert_close(with_gradients(lambda *qkv: blocked_attention(*qkv, None, None, dropped), *qkv), expected, 1e-5)
    assert np.abs(expected[0] - reference_attention(*qkv, None)).max() > 0.1


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    ones, noise = jnp.ones((2, 512, 512)), jnp.arange(2, dtype=jnp.uint32)
    first, second = (np.asarray(dropout(ones, 0.25, noise, site)) for site in (0, 1))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.004)
    neighbours = [(first, second), (first[0], first[1]), (first[:, 1:], first[:, :-1]), (first.T[1:], first.T[:-1])]
    for a, b in neighbours:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.008


@pytest.mark.parametrize(("chunk", "z_loss", "cap"), [(64, 0.0, None), (10, 0.1, None), (8, 0.1, 3.0)])
def test_chunked_cross_entropy_matches_its_reference(chunk, z_loss, cap):
    hidden, head, weights = normal((37, 16), (64, 16), (37,))
    rest = np.random.default_rng(0).integers(50, size=37), jnp.maximum(weights, 0), 50, z_loss
    fast = with_gradients(lambda *args: chunked_cross_entropy(*args, *rest, chunk, cap).total, hidden, head)
    assert_close(
        fast, with_gradients(lambda *args: reference_cross_entropy(*args, *rest, cap).total, hidden, head), 1e-5
    )
    assert not fast[1][1][50:].any(), "the padded rows get no gradient"


def test_cross_entropy_survives_logits_in_the_thousands():
    hidden, head = normal((8, 16), (64, 16))
    args = hidden * 500, head, np.arange(8), jnp.ones(8), 64, 0.0
    assert_close(chunked_cross_entropy(*args, 4), reference_cross_entropy(*args), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spread", [1e-3, 1])
def test_cross_entropy_in_16_bits_follows_fp32_over_a_large_vocabulary(dtype, spread):
    hidden, head = normal((16, 32), (128_256, 32), dtype=dtype)
    head, rest = head * spread, (np.arange(16) * 999, jnp.full(16, 4.0), 128_256, 0.0)
    fast = with_gradients(lambda *args: chunked_cross_entropy(*args, *rest, 8).total, hidden, head)
    assert_close(
        fast, with_gradients(lambda *a: reference_cross_entropy(*a, *rest).total, *in_fp32(hidden, head)), 2e-2
    )


def test_swiglu_matches_its_reference():
    gate, up = normal((64, 32), (64, 32))
    assert_close(with_gradients(swiglu, 9 * gate, up), with_gradients(reference_swiglu, 9 * gate, up), 1e-6)


def test_blocked_attentions_memory_grows_linearly():
    def scratch(length):
        gradient = jax.jit(jax.grad(lambda *qkv: blocked_attention(*qkv, None).sum(), (0, 1, 2)))
        return gradient.lower(*normal(*[(1, length, 2, 16)] * 3)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10_240) <= 10 * scratch(1024)


def test_the_embedding_matches_plain_indexing():
    (table,), tokens = normal((20, 8)), np.random.default_rng(0).integers(15, size=(3, 11))
    tokens[-1, -1] = 19  # new at the last place, whose sum an unused row could be given by mistake
    assert_close(with_gradients(lambda t: embed(t, tokens), table), with_gradients(lambda t: t[tokens], table), 1e-6)


def test_a_common_tokens_gradient_is_not_summed_in_bf16():
    table, tokens = jnp.zeros((4, 8), jnp.bfloat16), np.ones((1, 4096), np.int32)
    assert jax.grad(lambda table: embed(table, tokens).astype(jnp.float32).sum())(table)[1, 0] == 4096


@pytest.mark.parametrize("platform", ["cpu", "default"])  # the second is the form that a GPU runs
def test_rotary_in_bf16_is_within_a_hundredth_of_fp64_at_position_8191(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **forms: forms[platform](x))
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (1, 8192, 1, 128)), jnp.bfloat16)
    pairs = np.asarray(x, np.float64)[0, :, 0]
    turned = (pairs[:, :64] + 1j * pairs[:, 64:]) * np.exp(1j * np.outer(range(8192), 5e5 ** (-np.arange(64) / 64)))
    got = rotate(x, rotation(jnp.arange(8192)[None], 128, 5e5, RopeScaling()))[0, :, 0]
    assert np.abs(np.asarray(got, np.float64) - np.hstack([turned.real, turned.imag])).max() < 0.01


@pytest.mark.parametrize(
    ("platform", "capability", "compute", "head_dim", "kernel"),
    [
        ("gpu", 9.0, "bfloat16", 256, "cudnn"),
        ("gpu", 9.0, "float32", 128, "blocked"),
        ("gpu", 9.0, "bfloat16", 20, "blocked"),
        ("gpu", 9.0, "float16", 512, "blocked"),
        ("gpu", 8.0, "bfloat16", 128, "cudnn"),
        ("gpu", 8.0, "bfloat16", 256, "blocked"),
        ("gpu", 8.9, "bfloat16", 136, "blocked"),
        ("gpu", 10.0, "bfloat16", 192, "blocked"),
        ("gpu", 10.0, "bfloat16", 256, "cudnn"),
        ("gpu", 12.0, "bfloat16", 256, "blocked"),
        ("gpu", 7.5, "float16", 64, "blocked"),
        ("cpu", 0.0, "bfloat16", 128, "blocked"),
    ],
)
def test_the_kernel_follows_the_target_and_cudnns_limits(platform, capability, compute, head_dim, kernel):
    assert (
        choose_kernel(parse_config(tiny(model=dict(head_dim=head_dim))).model, compute, platform, capability) == kernel
    )


def test_cudnn_asked_for_by_name_is_never_replaced_in_silence():
    with pytest.raises(jaxlm.ConfigError, match="needs a GPU"):
        choose_kernel(parse_config(tiny(model=dict(attention="cudnn"))).model, "bfloat16", "cpu")
