"""The grouped matmul in FP8, scaled as `jaxlm.ops.fp8` scales a dense one. All groups share an operand's scale.

The forward product runs on FP8 tensor cores where the kernel can. The gradients' operands are rounded to FP8 and
multiplied in the wider type, which keeps their sums in fp32.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.config.schema import Fp8Scaling
from jaxlm.ops.fp8 import PerOperand, formats, largest, quantize, restored
from jaxlm.ops.grouped.products import GroupedMatmul, Results, Rows, Sizes, Weights


def largest_in_groups(rows: Array, sizes: Sizes) -> Array:
    return largest(jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def fp8_grouped_matmul(
    kernel: GroupedMatmul, rows: Rows, weights: Weights, sizes: Sizes, scales: PerOperand, config: Fp8Scaling
) -> Results:
    """In place of a gradient, `scales` gets the operands' largest magnitudes. Combine those by a maximum."""
    return _forward(kernel, rows, weights, sizes, scales, config)[0]


def _forward(
    kernel: GroupedMatmul, rows: Rows, weights: Weights, sizes: Sizes, scales: PerOperand, config: Fp8Scaling
) -> tuple[Results, tuple]:
    rows8 = quantize(rows, scales[0], formats(config)[0])
    weights8 = quantize(weights, scales[1], formats(config)[1])
    if kernel.fp8_forward:
        results = kernel.fp8_forward(rows8, weights8, sizes, 1 / (scales[0] * scales[1]), rows.dtype)
    else:
        rounded = restored(rows8, scales[0], rows.dtype)
        results = kernel.forward(rounded, restored(weights8, scales[1], rows.dtype), sizes)
    # Kept as bits, for the reason that the dense matmul gives.
    kept = lax.bitcast_convert_type(rows8, jnp.uint8) if config.weight_gradients else rows
    weight_bits = lax.bitcast_convert_type(weights8, jnp.uint8)
    return results, (kept, weight_bits, sizes, scales, largest_in_groups(rows, sizes), largest(weights))


def _backward(
    kernel: GroupedMatmul, config: Fp8Scaling, saved: tuple, grad: Results
) -> tuple[Rows, Weights, None, PerOperand]:
    kept, weight_bits, sizes, scales, *maxima = saved
    weights8 = lax.bitcast_convert_type(weight_bits, formats(config)[1])
    rounded = restored(quantize(grad, scales[2], formats(config)[2]), scales[2], grad.dtype)
    d_rows = kernel.input_gradient(rounded, restored(weights8, scales[1], grad.dtype), sizes)
    if config.weight_gradients:
        rows8 = lax.bitcast_convert_type(kept, formats(config)[0])
        d_weights = kernel.weight_gradient(restored(rows8, scales[0], grad.dtype), rounded, sizes)
    else:
        d_weights = kernel.weight_gradient(kept, grad, sizes)
    return d_rows, d_weights, None, jnp.stack([*maxima, largest_in_groups(grad, sizes)])


fp8_grouped_matmul.defvjp(_forward, _backward)
