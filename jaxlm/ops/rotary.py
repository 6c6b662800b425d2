"""Rotary positions, in the half-split form."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.config.rotation import attention_factor
from jaxlm.config.schema import RopeScaling
from jaxlm.ops.frequencies import frequencies
from jaxlm.ops.scaling import multiplied
from jaxlm.parallel.collectives import pmax

# Cosines and signed sines, as wide as the part of a head that turns.
Rotation = tuple[Float[Array, "#batch seq 1 dim"], Float[Array, "#batch seq 1 dim"]]


def rotation(positions: Int[Array, "#batch seq"], size: int, theta: float, scaling: RopeScaling) -> Rotation:
    """For this device's part of each sequence."""
    speeds = jnp.float32(frequencies(size, theta, scaling))
    if scaling.kind == "longrope":  # each row decides for itself, so that no batch or layout changes the result
        is_long = pmax(positions.max(1), "sequence") >= scaling.original_length
        long_speeds = jnp.float32(frequencies(size, theta, scaling, is_long=True))
        speeds = jnp.where(is_long[:, None, None, None], long_speeds, speeds)
    angles = positions[..., None, None].astype(jnp.float32) * speeds  # bf16 cannot tell position 257 from 256
    cos = multiplied(jnp.cos(angles), attention_factor(scaling))
    sin = multiplied(jnp.sin(angles), attention_factor(scaling))
    return jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1)


def rotate(x: Float[Array, "batch seq heads dim"], by: Rotation) -> Float[Array, "batch seq heads dim"]:
    """A rotation that is narrower than a head turns its first part."""
    cos, sin = by
    size = cos.shape[-1]
    if size < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], by), x[..., size:]], axis=-1)
    swapped = lax.platform_dependent(x, cpu=_swapped_by_product, default=_swapped_by_reversal)
    return (x * cos + swapped * sin).astype(x.dtype)


def _swapped_by_reversal(x: Array) -> Array:
    """It fuses with its neighbours; splitting and joining the halves would be a copy."""
    return x.reshape(*x.shape[:-1], 2, -1)[..., ::-1, :].reshape(x.shape)


def _swapped_by_product(x: Array) -> Array:
    """On a CPU, XLA would move the elements one at a time."""
    return x @ np.roll(np.eye(x.shape[-1], dtype=x.dtype), x.shape[-1] // 2, axis=0)
