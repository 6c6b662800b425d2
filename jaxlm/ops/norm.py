"""RMSNorm and LayerNorm."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

Vector = Float[Array, " width"]


def rms_norm(x: Float[Array, "... width"], gain: Vector, eps: float) -> Float[Array, "... width"]:
    x32 = x.astype(jnp.float32)  # a sum of thousands of squares needs more bits than bf16 has
    return (x32 * lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + eps) * gain).astype(x.dtype)


def layer_norm(x: Float[Array, "... width"], gain: Vector, bias: Vector, eps: float) -> Float[Array, "... width"]:
    x32 = x.astype(jnp.float32)
    return (rms_norm(x32 - x32.mean(-1, keepdims=True), gain, eps) + bias).astype(x.dtype)
