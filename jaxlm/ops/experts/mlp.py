"""The experts' MLPs, on rows that are sorted by expert."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxlm.config.schema import Fp8Scaling
from jaxlm.ops.activation import FUNCTIONS, clamped_swiglu
from jaxlm.ops.experts.buffer import Parameters, Rows, Sizes
from jaxlm.ops.grouped.fp8 import fp8_grouped_matmul
from jaxlm.ops.grouped.products import GroupedMatmul

RowGates = Float[Array, "rows 1"]


def expert_mlp(
    kernel: GroupedMatmul,
    activation: str,
    fp8: Fp8Scaling | None,
    parameters: Parameters,
    rows: Rows,
    gates: RowGates,
    sizes: Sizes,
) -> Rows:
    """The gates multiply the last matmul's input, and not its result.

    Their gradient then needs no result, so the backward pass neither keeps those nor fetches them from the peers again.
    """

    def linear(name: str, x: Rows, bias_factor: Array | float = 1.0) -> Rows:
        weights = parameters.weights[name]
        if fp8 is None:
            y = kernel(x, weights, sizes)
        else:
            y = fp8_grouped_matmul(kernel, x, weights, sizes, parameters.fp8_scales[name], fp8)
        if name in parameters.lora:
            a, b = parameters.lora[name]
            y += kernel(kernel(x, a, sizes), b, sizes)
        y = checkpoint_name(y, "matmul")
        return add_biases(y, parameters.biases[name], sizes, bias_factor) if name in parameters.biases else y

    branches = [linear(name, rows) for name in ("gate", "up") if name in parameters.weights]
    return linear("down", gated_activation(activation, gates, branches), gates)


def add_biases(y: Rows, biases: Float[Array, "experts width"], sizes: Sizes, factor: Array | float) -> Rows:
    """By a matmul, whose gradient needs no atomic sums. The mask keeps the rows past the last expert's out of it."""
    row = jnp.arange(len(y))[:, None]
    ends = jnp.cumsum(sizes)
    owners = jnp.where((row >= ends - sizes) & (row < ends), factor, 0).astype(y.dtype)
    return jnp.where(row < ends[-1], y + owners @ biases.astype(y.dtype), 0)


def _gated_activation(name: str, gates: RowGates, branches: list[Rows]) -> Rows:
    """As `activate`, whose barriers would keep the gates out of its kernels."""
    first, *others = (x.astype(jnp.float32) for x in branches)
    hidden = clamped_swiglu(first, *others) if name == "clamped_swiglu" else FUNCTIONS[name](first) * math.prod(others)
    return (hidden * gates).astype(branches[0].dtype)


def _backward(name: str, saved: tuple, grad: Rows) -> tuple:
    # Only the inputs are kept. Without the barrier XLA would store the forward pass's fp32 values.
    saved, grad = lax.optimization_barrier((saved, grad))
    return jax.vjp(functools.partial(_gated_activation, name), *saved)[1](grad)


gated_activation = jax.custom_vjp(_gated_activation, nondiff_argnums=(0,))
gated_activation.defvjp(lambda name, *inputs: (_gated_activation(name, *inputs), inputs), _backward)
