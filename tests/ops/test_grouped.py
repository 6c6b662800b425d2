"""The plain grouped matmul and its FP8 form, against `lax.ragged_dot` and the dense FP8 matmul."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlm.config.schema import Fp8Scaling
from jaxlm.ops.fp8 import fp8_matmul
from jaxlm.ops.grouped.fp8 import fp8_grouped_matmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul, tiling
from tests.helpers import long_but_for


def operands(rows, sizes, inner=7, outer=5, dtype=np.float32):
    """Rows, weights and the results' gradient, with NaN past the last group."""
    random = np.random.default_rng(0)
    shapes = (rows, inner), (len(sizes), inner, outer), (rows, outer)
    x, weights, grad = (random.normal(size=shape).astype(dtype) for shape in shapes)
    x[sum(sizes) :] = grad[sum(sizes) :] = np.nan
    return x, weights, grad


@functools.partial(jax.jit, static_argnums=0)
def products(matmul, x, weights, grad, sizes):
    results, pull_back = jax.vjp(lambda x, weights: matmul(x, weights, sizes), x, weights)
    return results, *pull_back(grad)


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(67, [20, 0, 1, 39]), (67, [0, 0, 67, 0]), (67, [17, 17, 17, 16]), (67, [0, 0, 0, 0]), (2, [0, 1, 0, 1])],
)
def test_reference_matches_ragged_dot_whatever_follows_the_last_group(rows, sizes):
    x, weights, grad = operands(rows, sizes)
    used = sum(sizes)
    found = products(reference_grouped_matmul, x, weights, grad, np.array(sizes))
    wanted = products(lax.ragged_dot, np.nan_to_num(x), weights, np.nan_to_num(grad), np.array(sizes))
    for mine, theirs, end in zip(found, wanted, (used, used, None), strict=True):
        np.testing.assert_allclose(np.asarray(mine)[:end], np.asarray(theirs)[:end], atol=1e-5)


@pytest.mark.parametrize("groups", [8, 128])
@pytest.mark.parametrize("rows", [1, 8, 1000, 32768])
def test_reference_work_follows_the_rows_and_not_the_groups(rows, groups):
    batches, tiles, height = tiling(rows, groups)
    assert rows <= batches * tiles * height <= 1.3 * rows
    assert tiles <= groups


@pytest.mark.parametrize("config", long_but_for([Fp8Scaling(), Fp8Scaling(format="e4m3", weight_gradients=False)], 1))
def test_fp8_matches_a_dense_fp8_matmul_for_each_group(config):
    sizes = [9, 0, 14]
    x, weights, grad = operands(30, sizes)
    scales = jnp.array([64.0, 32.0, 16.0])

    @jax.jit
    def grouped(*inputs):
        def matmul(x, weights, scales):
            return fp8_grouped_matmul(reference_grouped_matmul, x, weights, jnp.array(sizes), scales, config)

        results, pull_back = jax.vjp(matmul, *inputs)
        return results[:23], pull_back(grad)

    @jax.jit
    def dense(*inputs):
        def matmul(x, weights, scales):
            first = fp8_matmul(x[:9], weights[0], scales, config)
            return jnp.concatenate([first, fp8_matmul(x[9:23], weights[2], scales, config)])

        results, pull_back = jax.vjp(matmul, *inputs)
        return results, pull_back(grad[:23])

    results, (d_x, d_weights, maxima) = grouped(x, weights, scales)
    wanted, (wanted_d_x, wanted_d_weights, _) = dense(x, weights, scales)
    np.testing.assert_allclose(results, wanted, atol=1e-5)
    np.testing.assert_allclose(d_x[:23], wanted_d_x[:23], atol=1e-5)
    np.testing.assert_allclose(d_weights, wanted_d_weights, atol=1e-5)
    np.testing.assert_array_equal(maxima, [np.nanmax(np.abs(each)) for each in (x, weights, grad)])
