"""Attention whose scores get a term for the distance between query and key: ALiBi's, or Transformer-XL's.

No fused kernel takes one without a sequence x sequence array. Here only a chunk of queries has scores at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.ops.attention.blocked import MASKED
from jaxlm.ops.attention.sinks import Sinks, softmax
from jaxlm.ops.dropout import HeadDropout, mask
from jaxlm.ops.scaling import soft_capped

CHUNK = 256


def sinusoids(positions: Array, size: int) -> Array:
    """Sines, then cosines."""
    angles = positions[..., None].astype(jnp.float32) * (10_000.0 ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :size]


def alibi_slopes(heads: int) -> np.ndarray:
    """A geometric series for a power of two. Further heads take every other slope of twice as many."""
    whole = 1 << heads.bit_length() - 1
    return 2.0 ** (-8 / whole * np.append(np.arange(whole) + 1, np.arange(heads - whole) + 0.5))


class Bias(NamedTuple):
    """One of the two. Dimension 1 is this device's heads."""

    slopes: Float[Array, "1 heads"] | None = None
    projection: Float[Array, "size heads dim"] | None = None

    def keys(self, first: int, end: int) -> Float[Array, "distances heads dim"] | None:
        if self.projection is None:
            return None
        waves = sinusoids(jnp.arange(first, end), len(self.projection)).astype(self.projection.dtype)
        return jnp.einsum("ts,shd->thd", waves, self.projection)

    def term(
        self,
        q: Float[Array, "batch chunk heads dim"],
        distance: Int[Array, "#batch chunk keys"],
        keys: Array | None,
        first: int = 0,
    ) -> Float[Array, "#batch heads chunk keys"]:
        """`keys` are those of the distances from `first` on."""
        if self.slopes is not None:
            return -self.slopes[..., None, None] * jnp.abs(distance)[:, None]
        by_distance = jnp.einsum("bqhd,thd->bhqt", q, keys, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
        return jnp.take_along_axis(by_distance, jnp.maximum(distance - first, 0)[:, None], axis=-1, mode="clip")


def biased_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    window: int | None,
    dropout: HeadDropout | None,
    *,
    bias: Bias,
    causal: bool,
    chunk: int = CHUNK,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Array:
    _, length, heads, dim = q.shape
    chunk = min(chunk, length)
    first = 0 if causal else 1 - length
    places = jnp.arange(length)
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    keys = bias.keys(first, length)

    @jax.checkpoint
    def attend(start: Array) -> Array:
        queries = jnp.minimum(start + jnp.arange(chunk), length - 1)
        part = q[:, queries]
        distance = (queries[:, None] - places)[None]
        scores = jnp.einsum("bqhd,bkhd->bhqk", part, k, preferred_element_type=jnp.float32) * dim**-0.5
        visible = (distance >= first) & (distance < (window or length))
        visible = visible if segments is None else visible & (segments[:, queries, None] == segments[:, None])
        scores = soft_capped(scores, softcap) + bias.term(part, distance, keys, first)
        weights = softmax(jnp.where(visible[:, None], scores, MASKED), sinks)
        if dropout:
            weights *= mask(dropout.seeds[..., None, None], queries[:, None], places, dropout.rate)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    chunks = lax.map(attend, jnp.arange(0, length, chunk))
    return chunks.swapaxes(0, 1).reshape(len(q), -1, heads, v.shape[-1])[:, :length]
