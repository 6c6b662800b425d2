"""The gated activation of the MLP."""

import jax
import jax.numpy as jnp
from jax import Array


def swiglu(gate: Array, up: Array) -> Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(gate.dtype)
