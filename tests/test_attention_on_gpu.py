"""cuDNN's paths for sinks, MLA's narrow values and wide heads, against the reference on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.ops.attention.kernels import reference_attention
from tests.helpers import assert_close, random_batch, tiny
from tests.test_on_gpu import DOCUMENTS_PER_ROW, HEADS, chosen_kernel, first_moments, random_segments, small

pytestmark = pytest.mark.gpu

# The sizes of a query and of a value, the key heads, and whether there are sinks.
HEAD_KINDS = {"gpt_oss": (64, 64, 2, True), "deepseek": (192, 128, HEADS, False), "gemma": (256, 256, 4, False)}
# The length, the window, the documents in each row, and whether the run is deterministic.
ROWS = {
    "causal": (512, None, None, False),
    "windowed_odd": (601, 128, None, False),
    "packed": (512, None, [3, 1, DOCUMENTS_PER_ROW], False),
    "packed_windowed": (512, 50, [2, 7, 4], False),
    "past_the_limit": (512, None, [2, 2 * DOCUMENTS_PER_ROW], False),
    "masked": (512, 50, [2, 7, 4], True),
}
CASES = [("gpt_oss", rows) for rows in ROWS]
CASES += [("deepseek", rows) for rows in ("causal", "packed", "masked")]
CASES += [("gemma", rows) for rows in ("windowed_odd", "packed")]


@pytest.mark.parametrize(("kind", "rows"), CASES)
def test_fused_attention_equals_its_reference(kind, rows):
    dim, value_dim, kv_heads, has_sinks = HEAD_KINDS[kind]
    length, window, documents, deterministic = ROWS[rows]
    model = dict(heads=HEADS, kv_heads=kv_heads, head_dim=dim, documents_per_row=DOCUMENTS_PER_ROW, qk_norm=False)
    model |= dict(attention_sinks=has_sinks, mla=dict(kv_rank=32) if value_dim < dim else {})
    kernel = chosen_kernel(
        tiny(model=model, precision=dict(compute="bfloat16"), compiler=dict(deterministic=deterministic))
    )
    rng = np.random.default_rng(0)
    segments = random_segments(rng, length, documents) if documents else None
    sizes = ((HEADS, dim), (kv_heads, dim), (kv_heads, value_dim), (HEADS, value_dim))
    batch = len(documents) if documents else 2
    *qkv, grad = (jnp.asarray(rng.normal(size=(batch, length, *size)), jnp.bfloat16) for size in sizes)
    sinks = jnp.linspace(0, 6, HEADS) if has_sinks else None

    def with_gradients(function, dtype):
        def run(qkv, sinks, segments, grad):
            def attend(qkv, sinks):
                return function(*qkv, segments, window, None, sinks=sinks)

            out, pull_back = jax.vjp(attend, [x.astype(dtype) for x in qkv], sinks)
            return out, pull_back(grad.astype(dtype))

        return jax.jit(run).lower(qkv, sinks, segments, grad).compile()

    fast = with_gradients(kernel, jnp.bfloat16)
    assert (fast.as_text().count("__cudnn$fmha") >= 2) == (jax.default_backend() == "gpu")
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(reference_attention, jnp.float32)
    got, expected = (each(qkv, sinks, segments, grad) for each in (fast, exact))
    for (path, ours), right in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        error = np.float64(ours) - np.float64(right)
        assert np.linalg.norm(error) < 2e-2 * np.linalg.norm(right), jax.tree_util.keystr(path)
    assert_close(got, expected, 3e-2)


def test_a_step_with_latent_attention_and_sinks_matches_a_cpus():
    model = dict(qk_norm=False, kv_heads=4, head_dim=192, attention_sinks=True, mla=dict(kv_rank=64, query_rank=96))
    config = small(model, precision=dict(compute="bfloat16"), train=dict(remat="selective"))
    batch = random_batch(config)
    on_gpu = first_moments(config, jax.devices()[:1], batch)
    assert_close(on_gpu, first_moments(small(model), jax.devices("cpu")[:1], batch), 3e-2)
