"""Rotary positions, in the half-split form, with Llama 3's scaling."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxlm.config.schema import RopeScaling

Rotation = tuple[Float[Array, "#batch seq 1 half"], Float[Array, "#batch seq 1 half"]]  # cosines and sines


def frequencies(head_dim: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    plain = theta ** -(np.arange(0, head_dim, 2, dtype=np.float64) / head_dim)
    turns = scaling.original_length * plain / (2 * np.pi)  # how often each wave fits in the original context
    kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    return plain * (kept + (1 - kept) / scaling.factor)


def rotation(positions: Int[Array, "#batch seq"], head_dim: int, theta: float, scaling: RopeScaling) -> Rotation:
    # Always fp32: bf16 cannot tell position 257 from 256.
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(head_dim, theta, scaling).astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "batch seq heads dim"], by: Rotation) -> Float[Array, "batch seq heads dim"]:
    cos, sin = by
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
