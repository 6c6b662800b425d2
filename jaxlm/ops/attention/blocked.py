"""Attention in blocks, for any device: it skips the blocks that a causal mask hides, and stores no scores.

Both passes loop over pairs of a query block and a key block. The forward pass keeps a running softmax; the backward
pass makes each block of probabilities again from the saved log of their sum.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int, UInt32

from jaxlm.ops.attention.sinks import Sinks
from jaxlm.ops.dropout import HeadDropout, mask
from jaxlm.ops.scaling import soft_capped

MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN; a later block then outweighs it wholly

# The rows of a query block are the tokens of every head that shares one key head.
QueryBlocks = Float[Array, "blocks batch kv_heads rows dim"]
KeyBlocks = Float[Array, "blocks batch kv_heads block dim"]
SegmentBlocks = Int[Array, "blocks batch block"] | None
Seeds = UInt32[Array, "batch heads"] | None
RowSinks = Float[Array, "kv_heads rows 1"] | None


class Options(NamedTuple):
    window: int | None
    dropout: float
    causal: bool
    softcap: float | None


def blocked_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    window: int | None = None,
    dropout: HeadDropout | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Array:
    batch, length, heads, _ = q.shape
    kv_heads = k.shape[2]
    # Small blocks waste less on the diagonal, and large ones make better matmuls.
    blocks = -(-length // (128 if length <= 512 else 256))
    block = -(-length // blocks)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * block - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, blocks, block, *x.shape[2:]).swapaxes(0, 1)

    def by_head(x: Array) -> Array:
        return split(x).swapaxes(2, 3).reshape(blocks, batch, kv_heads, -1, x.shape[-1])

    rate, seeds = dropout or (0.0, None)
    # The blocks' padding comes last, where a causal mask hides it. It is also segment 0, and the tokens are not.
    if segments is None and not causal and blocks * block > length:
        segments = jnp.zeros((batch, length), jnp.int32)
    segments = None if segments is None else split(segments + 1)
    sinks = None if sinks is None else jnp.repeat(sinks, block).reshape(kv_heads, -1, 1)
    out = _attend(Options(window, rate, causal, softcap), by_head(q), by_head(k), by_head(v), sinks, segments, seeds)
    out = out.reshape(blocks, batch, heads, block, -1).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, blocks * block, heads, -1)[:, :length]


def _product(equation: str, a: Array, b: Array) -> Array:
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


def _places(q: QueryBlocks, k: KeyBlocks, i: Array, j: Array) -> tuple[Array, Array]:
    rows = q.shape[-2]
    block = k.shape[-2]
    return (i * block + np.arange(rows) % block)[:, None], j * block + np.arange(block)


def _scores(q: QueryBlocks, k: KeyBlocks, options: Options, i: Array, j: Array) -> Array:
    return soft_capped(_product("bhqd,bhkd->bhqk", q[i], k[j]) * q.shape[-1] ** -0.5, options.softcap)


def _masked(
    scores: Array, q: QueryBlocks, k: KeyBlocks, segments: SegmentBlocks, options: Options, i: Array, j: Array
) -> Array:
    rows = q.shape[-2]
    block = k.shape[-2]
    queries, keys = _places(q, k, i, j)
    visible = queries >= keys if options.causal else jnp.bool_(True)
    if options.window:
        visible &= queries - keys < options.window
    if segments is not None:
        visible = visible & (jnp.tile(segments[i], rows // block)[:, None, :, None] == segments[j][:, None, None, :])
    return jnp.where(visible, scores, MASKED)


def _kept(q: QueryBlocks, k: KeyBlocks, seeds: Seeds, rate: float, i: Array, j: Array) -> Array | float:
    if seeds is None:
        return 1.0
    return mask(jnp.repeat(seeds, k.shape[-2], axis=1).reshape(*q.shape[1:-1], 1), *_places(q, k, i, j), rate)


def _pairs(k: KeyBlocks, options: Options) -> tuple[Array, Array]:
    rows, columns = np.tril_indices(len(k), 0 if options.causal else len(k))
    in_reach = (rows - columns - 1) * k.shape[-2] + 1 < (options.window or np.inf)
    return jnp.asarray(rows[in_reach]), jnp.asarray(columns[in_reach])


def _forward(
    options: Options, q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, sinks: RowSinks, segments: SegmentBlocks, seeds: Seeds
) -> tuple[Array, tuple]:
    def visit(carry: tuple[Array, Array, Array], pair: tuple[Array, Array]) -> tuple[tuple[Array, Array, Array], None]:
        (out, top, total) = carry
        (i, j) = pair
        scores = _masked(_scores(q, k, options, i, j), q, k, segments, options, i, j)
        new_top = jnp.maximum(top[i], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        fade = jnp.exp(top[i] - new_top)
        kept = (weights * _kept(q, k, seeds, options.dropout, i, j)).astype(v.dtype)
        out = out.at[i].set(out[i] * fade + _product("bhqk,bhkd->bhqd", kept, v[j]))
        total = total.at[i].set(total[i] * fade + weights.sum(-1, keepdims=True))
        return (out, top.at[i].set(new_top), total), None

    column = jnp.zeros((*q.shape[:-1], 1))
    out = jnp.zeros((*q.shape[:-1], v.shape[-1]))
    # A sink is a score that the running softmax has already seen.
    start = (out, column + MASKED, column) if sinks is None else (out, column + sinks, column + 1)
    (out, top, total), _ = lax.scan(visit, start, _pairs(k, options))
    out, log_total = checkpoint_name(((out / total).astype(q.dtype), top + jnp.log(total)), "attention")
    return out, (q, k, v, sinks, segments, seeds, out, log_total)


def _backward(options: Options, saved: tuple, d_out: QueryBlocks) -> tuple[Array, Array, Array, RowSinks, None, None]:
    q, k, v, sinks, segments, seeds, out, log_total = saved
    mean_grad = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def visit(carry: tuple[Array, Array, Array], pair: tuple[Array, Array]) -> tuple[tuple[Array, Array, Array], None]:
        (dq, dk, dv) = carry
        (i, j) = pair
        scores = _scores(q, k, options, i, j)
        weights = jnp.exp(_masked(scores, q, k, segments, options, i, j) - log_total[i])
        kept = _kept(q, k, seeds, options.dropout, i, j)
        d_weights = _product("bhqd,bhkd->bhqk", d_out[i], v[j]) * kept
        d_scores = weights * (d_weights - mean_grad[i])
        if options.softcap:
            d_scores *= 1 - jnp.square(scores / options.softcap)
        d_scores = (d_scores * q.shape[-1] ** -0.5).astype(q.dtype)
        dq = dq.at[i].set(dq[i] + _product("bhqk,bhkd->bhqd", d_scores, k[j]))
        dk = dk.at[j].set(dk[j] + _product("bhqk,bhqd->bhkd", d_scores, q[i]))
        dv = dv.at[j].set(dv[j] + _product("bhqk,bhqd->bhkd", (weights * kept).astype(q.dtype), d_out[i]))
        return (dq, dk, dv), None

    (dq, dk, dv), _ = lax.scan(visit, (jnp.zeros(q.shape), jnp.zeros(k.shape), jnp.zeros(v.shape)), _pairs(k, options))
    d_sinks = None if sinks is None else -(jnp.exp(sinks - log_total) * mean_grad).sum((0, 1))
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), d_sinks, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    options: Options, q: QueryBlocks, k: KeyBlocks, v: KeyBlocks, sinks: RowSinks, segments: SegmentBlocks, seeds: Seeds
) -> QueryBlocks:
    return _forward(options, q, k, v, sinks, segments, seeds)[0]


_attend.defvjp(_forward, _backward)
