"""cuDNN's fused attention over rows of several documents, with no sequence x sequence mask."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxlm.ops.attention import cudnn_calls, packed_slots
from jaxlm.ops.attention.blocked import blocked_attention
from jaxlm.ops.attention.cudnn_internals import cudnn
from jaxlm.ops.attention.cudnn_sinks import PerQuery, apply_sinks
from jaxlm.ops.attention.sinks import Sinks

Inputs = tuple[Array, ...]  # q, k and v, then the sinks if there are any

# These releases multiply the keys' offsets by the number of query heads, so each head needs its own keys.
MISREADS_GROUPS = jax.__version_info__ < (0, 11, 1)


def is_supported() -> bool:
    return cudnn.check_compute_capability("9.0")


def lengths_and_offsets(segments: Int[Array, "batch seq"], limit: int) -> tuple[Array, Array]:
    """For `limit` documents in each row. Unused places hold -1, and there is one more offset than length."""
    numbers = jnp.arange(limit + 1)[:, None]
    segments = jnp.minimum(segments, limit - 1)[:, None]
    lengths = (segments == numbers).sum(-1, dtype=jnp.int32)
    offsets = (segments < numbers).sum(-1, dtype=jnp.int32)
    return jnp.where(lengths > 0, lengths, -1)[:, :-1], jnp.where(lengths > 0, offsets, -1)


def by_token(stats: Float[Array, "places heads seq"], segments: Array, offsets: Array) -> PerQuery:
    """cuDNN gives each document a row of statistics. Those of all the batch's rows follow one another with no gap."""
    segments = jnp.minimum(segments, offsets.shape[1] - 2)
    counts = segments[:, -1:] + 1
    places = jnp.cumsum(counts, axis=0) - counts + segments
    return stats[places, :, jnp.arange(segments.shape[1]) - jnp.take_along_axis(offsets, segments, axis=1)]


def packed_attention(
    q: Array, k: Array, v: Array, segments: Array, limit: int, window: int | None = None, sinks: Sinks = None
) -> Array:
    """cuDNN needs a limit on a row's documents. A micro-batch past it is done again in blocks: slower, but exact."""
    if MISREADS_GROUPS:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return _attend((q, k, v) if sinks is None else (q, k, v, sinks), segments, limit, window)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _attend(inputs: Inputs, segments: Array, limit: int, window: int | None) -> Array:
    return _forward(inputs, segments, limit, window)[0]


def _fused(
    segments: Array, limit: int, window: int | None, q: Array, k: Array, v: Array, sinks: Sinks = None
) -> tuple[Array, Callable[[Array], Inputs]]:
    """The result and its pull-back."""
    lengths, offsets = lengths_and_offsets(segments, limit)
    fused = functools.partial(
        cudnn_calls.forward, window=window, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets
    )
    if sinks is not None:
        out, stats = fused(q, k, v, return_residual=True)
        backward = Partial(functools.partial(packed_slots.pull_back, window), q, k, v, lengths, offsets)
        return apply_sinks(out, stats, by_token(stats, segments, offsets), sinks, backward)
    if packed_slots.IS_NEEDED:
        return packed_slots.vjp(fused, q, k, v, lengths, offsets, window)
    return jax.vjp(fused, q, k, v)


def _in_blocks(segments: Array, window: int | None, q: Array, k: Array, v: Array, sinks: Sinks = None) -> Array:
    return blocked_attention(q, k, v, segments, window, sinks=sinks)


def _forward(inputs: Inputs, segments: Array, limit: int, window: int | None) -> tuple[Array, tuple]:
    out, pull_back = _fused(segments, limit, window, *inputs)
    out = lax.cond(segments.max() >= limit, lambda: _in_blocks(segments, window, *inputs), lambda: out)
    return out, (pull_back, inputs, segments)


def _backward(limit: int, window: int | None, saved: tuple, grad: Array) -> tuple[Inputs, None]:
    pull_back, inputs, segments = saved

    def in_blocks() -> Inputs:
        return jax.vjp(functools.partial(_in_blocks, segments, window), *inputs)[1](grad)

    return lax.cond(segments.max() >= limit, in_blocks, lambda: pull_back(grad)), None


_attend.defvjp(_forward, _backward)
