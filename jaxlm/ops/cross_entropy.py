"""The output head and the cross-entropy as one operation, so that the whole logits never exist.

The loss is the last thing computed, so a chunk's gradients can be made while its logits are still at hand. That
costs no more matmuls than the plain form; recomputing the logits in the backward pass would cost a third more.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.config.schema import Config
from jaxlm.ops.scaling import soft_capped
from jaxlm.parallel.collectives import pmax, psum, shard_start

Hidden = Float[Array, "tokens width"]
Head = Float[Array, "padded_vocab width"]
Targets = Int[Array, " tokens"]
Weights = Float[Array, " tokens"]
Cap = float | None  # a soft cap on the logits

LOSS_CHUNK = {"gpu": 4096, "cpu": 512}  # tokens


class CrossEntropy(NamedTuple):
    """Weighted sums over the tokens. Only `total` carries a gradient."""

    total: Array  # with the z-loss
    cross_entropy: Array


def loss_chunk(config: Config, platform: str) -> int:
    return config.train.loss_chunk or LOSS_CHUNK.get(platform, LOSS_CHUNK["gpu"])


def reference_cross_entropy(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float, cap: Cap = None
) -> CrossEntropy:
    logits = jnp.einsum("td,vd->tv", hidden, head[:vocab_size], preferred_element_type=jnp.float32)
    logits = soft_capped(logits, cap)
    log_sum = jax.nn.logsumexp(logits, axis=-1)
    cross_entropy = jnp.sum(weights * (log_sum - logits[jnp.arange(len(targets)), targets]))
    return CrossEntropy(cross_entropy + z_loss * jnp.sum(weights * log_sum**2), lax.stop_gradient(cross_entropy))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6, 7))
def chunked_cross_entropy(
    hidden: Hidden,
    head: Head,
    targets: Targets,
    weights: Weights,
    vocab_size: int,
    z_loss: float,
    chunk: int,
    cap: Cap = None,
) -> CrossEntropy:
    """`head` may be one shard of the vocabulary. Fold any scale into `weights`, where it can prevent an underflow."""
    losses, _ = _forward(hidden, head, targets, weights, vocab_size, z_loss, chunk, cap)
    return losses  # the compiler drops the gradients


def _one_chunk(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float, cap: Cap
) -> tuple[CrossEntropy, Hidden, Head, Weights]:
    start = shard_start("vocab", len(head))
    rows = jnp.arange(len(hidden))
    logits = jnp.einsum("td,vd->tv", hidden, head)
    columns = jnp.where(targets < start, len(head), targets - start)  # out of range on the other shards
    picked = psum(logits.at[rows, columns].get(mode="fill", fill_value=0).astype(jnp.float32), "vocab")
    picked = soft_capped(picked, cap)
    capped = soft_capped(logits.astype(jnp.float32), cap)
    logits = jnp.where(start + jnp.arange(len(head)) < vocab_size, capped, -jnp.inf)
    # A large vocabulary is shifted further, so that the sum stays within fp16's range.
    shift = pmax(logits.max(-1), "vocab") + max(math.log(vocab_size / 2**14), 0)
    odds = jnp.exp(logits - shift[:, None])
    total = psum(odds.sum(-1), "vocab")
    log_sum = shift + jnp.log(total)
    cross_entropy = jnp.sum(weights * (log_sum - picked))
    losses = CrossEntropy(cross_entropy + z_loss * jnp.sum(weights * log_sum**2), cross_entropy)

    # The logits' gradient is `odds`, corrected at the target, times a factor for each row. Giving that factor to the
    # narrow side of each matmul saves a pass over the logits.
    pull = 1 + 2 * z_loss * log_sum
    at_target = jnp.exp(picked - shift) - total / pull
    if cap:  # through the tanh
        odds *= 1 - (capped / cap) ** 2
        at_target *= 1 - (picked / cap) ** 2
    odds = (
        odds.astype(hidden.dtype)
        .at[rows, columns]
        .set(at_target.astype(hidden.dtype), mode="drop", unique_indices=True)
    )
    factor = (weights * pull / total)[:, None]
    d_hidden = jnp.einsum("tv,vd->td", odds, head, preferred_element_type=jnp.float32) * factor
    d_head = jnp.einsum("tv,td->vd", odds, (hidden * factor).astype(hidden.dtype), preferred_element_type=jnp.float32)
    return losses, d_hidden.astype(hidden.dtype), d_head, log_sum - picked + z_loss * log_sum**2


@jax.named_scope("loss")
def _forward(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, vocab_size: int, z_loss: float, chunk: int, cap: Cap
) -> tuple[CrossEntropy, tuple[Hidden, Head, Weights]]:
    tokens = len(hidden)
    chunks = -(-tokens // chunk)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -tokens % chunks)] + [(0, 0)] * (x.ndim - 1))  # with weight 0
        return x.reshape(chunks, -1, *x.shape[1:])

    def visit(d_head: Head, part: tuple[Hidden, Targets, Weights]) -> tuple[Head, Any]:
        losses, d_hidden, d_part, d_weights = _one_chunk(part[0], head, part[1], part[2], vocab_size, z_loss, cap)
        return d_head + d_part, (losses, d_hidden, d_weights)

    parts = (split(hidden), split(targets), split(weights))
    d_head, (losses, d_hidden, d_weights) = lax.scan(visit, jnp.zeros(head.shape, jnp.float32), parts)
    d_hidden = d_hidden.reshape(-1, hidden.shape[1])[:tokens]
    return jax.tree.map(jnp.sum, losses), (d_hidden, d_head.astype(head.dtype), d_weights.ravel()[:tokens])


def _backward(
    _vocab: int, _z: float, _chunk: int, _cap: Cap, saved: tuple[Hidden, Head, Weights], grad: CrossEntropy
) -> tuple:
    d_hidden, d_head, d_weights = saved
    scale = psum(grad.total, "vocab")  # each shard's copy of the loss depends on this shard's logits
    return *((x * scale).astype(x.dtype) for x in (d_hidden, d_head)), None, d_weights * grad.total


chunked_cross_entropy.defvjp(_forward, _backward)
