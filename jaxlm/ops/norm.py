"""RMSNorm."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def rms_norm(x: Float[Array, "... width"], gain: Float[Array, " width"], eps: float) -> Float[Array, "... width"]:
    x32 = x.astype(jnp.float32)  # a sum of thousands of squares needs more bits than bf16 has
    return (x32 * lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + eps) * gain).astype(x.dtype)
