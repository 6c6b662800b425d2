"""Constant multipliers, and soft caps. Where a model has none, they add nothing to the program."""

import jax.numpy as jnp
from jax import Array


def multiplied(x: Array, multiplier: float) -> Array:
    if multiplier == 1:
        return x
    return (x.astype(jnp.float32) * multiplier).astype(x.dtype)  # bf16 would round the multiplier itself


def soft_capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x
