"""The output head and the cross-entropy as one operation, so that the whole logits never exist.

The loss is the last thing computed, so a chunk's gradients can be made while its logits are still at hand. That
costs no more products than the plain form; recomputing the logits in the backward pass would cost a third more.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.parallel.collectives import max_over, shard_start, sum_over

Hidden = Float[Array, "tokens width"]
Head = Float[Array, "padded_vocab width"]
Targets = Int[Array, " tokens"]
Weights = Float[Array, " tokens"]


class Losses(NamedTuple):
    """Weighted sums over the tokens. Only `total` carries a gradient."""

    total: Array
    cross_entropy: Array


def reference_cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float
) -> Losses:
    logits = jnp.einsum("td,vd->tv", hidden, head[:vocab_size], preferred_element_type=jnp.float32)
    log_sum = jax.nn.logsumexp(logits, axis=-1)
    cross_entropy = jnp.sum(weights * (log_sum - logits[jnp.arange(len(targets)), targets]))
    return Losses(cross_entropy + z_loss * jnp.sum(weights * log_sum**2), lax.stop_gradient(cross_entropy))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def chunked_cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float, chunk: int
) -> Losses:
    """`head` may be one shard of the vocabulary. Fold any scale into `weights`, where it can prevent an underflow."""
    return _forward(hidden, head, targets, weights, vocab_size, z_loss, chunk)[0]  # the compiler drops the gradients


def _one_chunk(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float
) -> tuple[Losses, Hidden, Head]:
    ids = shard_start("vocab", len(head)) + jnp.arange(len(head))
    logits = jnp.einsum("td,vd->tv", hidden, head).astype(jnp.float32)
    logits = jnp.where(ids < vocab_size, logits, -jnp.inf)
    is_target = ids == targets[:, None]
    top = max_over(logits.max(-1), "vocab")
    log_sum = top + jnp.log(sum_over(jnp.exp(logits - top[:, None]).sum(-1), "vocab"))
    picked = sum_over(jnp.where(is_target & (ids < vocab_size), logits, 0).sum(-1), "vocab")
    cross_entropy = jnp.sum(weights * (log_sum - picked))
    losses = Losses(cross_entropy + z_loss * jnp.sum(weights * log_sum**2), cross_entropy)

    pull = jnp.exp(logits - log_sum[:, None]) * (1 + 2 * z_loss * log_sum[:, None])
    d_logits = (weights[:, None] * (pull - is_target)).astype(hidden.dtype)
    d_head = jnp.einsum("tv,td->vd", d_logits, hidden, preferred_element_type=jnp.float32)
    return losses, d_logits @ head, d_head


def _forward(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float, chunk: int
) -> tuple[Losses, tuple[Hidden, Head]]:
    tokens = len(hidden)
    chunks = -(-tokens // chunk)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -tokens % chunks)] + [(0, 0)] * (x.ndim - 1))  # with weight 0
        return x.reshape(chunks, -1, *x.shape[1:])

    def visit(d_head: Head, part: tuple[Hidden, Targets, Weights]) -> tuple[Head, Any]:
        losses, d_hidden, d_part = _one_chunk(part[0], head, part[1], part[2], vocab_size, z_loss)
        return d_head + d_part, (losses, d_hidden)

    parts = (split(hidden), split(targets), split(weights))
    d_head, (losses, d_hidden) = lax.scan(visit, jnp.zeros(head.shape, jnp.float32), parts)
    return jax.tree.map(jnp.sum, losses), (d_hidden.reshape(-1, hidden.shape[1])[:tokens], d_head.astype(head.dtype))


def _backward(_vocab: int, _z: float, _chunk: int, saved: tuple[Hidden, Head], grad: Losses) -> tuple:
    return *((x * grad.total).astype(x.dtype) for x in saved), None, None


chunked_cross_entropy.defvjp(_forward, _backward)
