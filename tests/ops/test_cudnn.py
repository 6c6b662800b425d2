"""What cuDNN is asked to do, carried out by a stand-in. The oldest JAX differs from the newest in most of this."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.config.load import parse_config
from jaxlm.ops.attention import kernels, packed_slots
from jaxlm.ops.attention import packed as packed_attention
from jaxlm.ops.attention.kernels import cudnn_attention, make_kernel, numbered, reference_attention
from jaxlm.ops.attention.workspace import attention_workspace
from tests.helpers import assert_close, long_but_for, tiny
from tests.ops import cudnn_stand_in
from tests.ops.test_kernels import in_fp32, normal, with_gradients

pytestmark = pytest.mark.oldest_jax
SEVEN_DOCUMENTS = [[7] * 12, [1, 1, 1, 0, 2, 2, 2, 2, 1, 1, 1, 1], [0] * 11 + [5]]


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    cudnn_stand_in.install(monkeypatch)


def check(kernel, ids=SEVEN_DOCUMENTS, kv_heads=2, window=None):
    segments = numbered(jnp.array(ids))
    qkv = normal((*segments.shape, 4, 8), *[(*segments.shape, kv_heads, 8)] * 2, dtype=jnp.float16)
    expected = with_gradients(lambda *qkv: reference_attention(*qkv, segments, window), *in_fp32(*qkv))
    assert_close(with_gradients(lambda *qkv: kernel(*qkv, segments, window, None), *qkv), expected, 3e-3)


@pytest.mark.parametrize(
    ("documents", "kv_heads", "window"),
    [(8, 4, None), (8, 2, None), (4, 1, 3), (3, 2, None), (None, 2, 3)],  # 4 is just enough, and 3 too few
)
def test_each_document_reads_its_own_keys(documents, kv_heads, window):
    check(lambda *args: cudnn_attention(*args, documents=documents), kv_heads=kv_heads, window=window)


def check_with_sinks(ids, documents, window, dim, value_dim):
    segments = ids and numbered(jnp.array(ids))
    rows = segments.shape if ids else (2, 11)
    qkv = normal((*rows, 4, dim), (*rows, 2, dim), (*rows, 2, value_dim), dtype=jnp.float16)
    sinks = jnp.array([-1.0, 0.5, 2.0, 4.0])

    def run(kernel, *qkv, **options):
        return with_gradients(lambda s, *qkv: kernel(*qkv, segments, window, sinks=s, **options), sinks, *qkv)

    assert_close(run(cudnn_attention, *qkv, documents=documents), run(reference_attention, *in_fp32(*qkv)), 3e-3)


@pytest.mark.parametrize(
    ("ids", "documents", "window", "dim", "value_dim"),
    long_but_for(
        [
            (None, 8, 3, 192, 128),
            (SEVEN_DOCUMENTS, 4, 3, 192, 128),
            (SEVEN_DOCUMENTS, None, 3, 16, 5),  # by a mask
            (SEVEN_DOCUMENTS, 3, None, 8, 8),  # past the limit
            (SEVEN_DOCUMENTS, 8, None, 8, 8),
            (None, 8, None, 16, 8),
        ],
        0,
        1,
        2,
    ),
)
def test_sinks_and_narrow_values_have_the_references_gradients(ids, documents, window, dim, value_dim):
    check_with_sinks(ids, documents, window, dim, value_dim)


@pytest.mark.long
def test_the_stand_in_shows_that_packed_values_must_be_padded(monkeypatch):
    monkeypatch.setattr(kernels, "takes_narrow_values", lambda *_, **__: True)
    with pytest.raises(AssertionError):
        check_with_sinks(SEVEN_DOCUMENTS, 4, 3, 192, 128)


def test_deepseeks_heads_need_no_padding():
    qkv = normal((2, 6, 2, 192), (2, 6, 2, 192), (2, 6, 2, 128), dtype=jnp.float16)
    assert "pad" not in str(jax.make_jaxpr(cudnn_attention)(*qkv, None))
    expected = with_gradients(lambda *qkv: reference_attention(*qkv, None), *in_fp32(*qkv))
    assert_close(with_gradients(lambda *qkv: cudnn_attention(*qkv, None), *qkv), expected, 3e-3)


def test_an_odd_length_before_hopper(monkeypatch):
    cudnn_stand_in.install(monkeypatch, capability=8.0)
    check(cudnn_attention, [row[1:] for row in SEVEN_DOCUMENTS])


@pytest.mark.skipif(not packed_attention.MISREADS_GROUPS, reason="this JAX finds grouped keys")
def test_the_stand_in_shows_the_old_fault_with_grouped_keys(monkeypatch):
    monkeypatch.setattr(packed_attention, "MISREADS_GROUPS", False)
    with pytest.raises(AssertionError):
        check(cudnn_attention)


@pytest.mark.parametrize(
    ("ids", "places"),
    long_but_for(
        [
            ([[0] * 12] * 3, 6),
            (SEVEN_DOCUMENTS, 12),
            ([[0] * 12, list(range(12)), [0] * 12], 24),
            ([list(range(12))] * 4, 64),
        ],
        1,
        3,
    ),
)
def test_the_workspace_that_is_cleared_follows_the_documents_and_not_their_limit(monkeypatch, ids, places):
    monkeypatch.setattr(packed_slots, "IS_NEEDED", True)
    check(cudnn_attention, ids)
    assert cudnn_stand_in.backward_places == [places]


def test_jax_lowers_each_size_of_the_backward_call_for_a_gpu(monkeypatch):
    monkeypatch.setattr(packed_slots, "IS_NEEDED", True)
    qkv, segments = normal(*[(3, 12, 4, 8)] * 3, dtype=jnp.float16), numbered(jnp.array(SEVEN_DOCUMENTS))
    traced = jax.jit(jax.grad(lambda *qkv: cudnn_attention(*qkv, segments).sum())).trace(*qkv)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@__cudnn$fmhaSoftmaxBackward") == 5


def test_a_deterministic_run_has_one_place_for_each_row():
    config = parse_config(tiny(compiler=dict(deterministic=True), precision=dict(compute="float16")))
    check(make_kernel(config, "gpu", 9.0))
    assert cudnn_stand_in.backward_places == [len(SEVEN_DOCUMENTS)]


# What cuDNN 9.26 asked for on 4 x 4,096 tokens and 12 heads of 128, compiled with JAX 0.11.2 and 0.12.1.
@pytest.mark.parametrize(
    ("kv_heads", "isolated", "deterministic", "on_old_jax", "on_new_jax"),
    [
        (12, False, False, 101_449_984, 101_449_984),
        (4, False, False, 202_113_280, 202_113_280),
        (12, True, False, 3_246_441_984, 125_888_128),
        (4, True, False, 6_467_650_816, 327_214_720),
        (12, True, True, 1_611_399_424, 1_611_399_424),
        (4, False, True, 1_712_062_720, 1_712_062_720),
    ],
)
def test_the_workspace_is_what_cudnn_asks_for(monkeypatch, kv_heads, isolated, deterministic, on_old_jax, on_new_jax):
    config = tiny(
        model=dict(heads=12, kv_heads=kv_heads, head_dim=128),
        data=dict(isolate_documents=isolated),
        compiler=dict(deterministic=deterministic),
        precision=dict(compute="bfloat16"),
    )
    monkeypatch.setattr(packed_attention, "MISREADS_GROUPS", False)
    for is_old, asked in ((True, on_old_jax), (False, on_new_jax)):
        monkeypatch.setattr(packed_slots, "IS_NEEDED", is_old)
        np.testing.assert_allclose(attention_workspace(parse_config(config), 4, 4096, 12), asked, rtol=1e-3)
