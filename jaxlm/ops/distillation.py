"""The loss of a student against a teacher and the data, with only a chunk of either model's logits at a time.

As in cross_entropy.py, a chunk's gradients are made while its logits are at hand, so none is computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxlm.ops.cross_entropy import Head, Hidden
from jaxlm.ops.vocabulary import Logits, log_sum_exp
from jaxlm.parallel.collectives import psum

# From a chunk's hidden states, the head, its part of each array by token, and the constants: a sum, and other sums.
ChunkLoss = Callable[[Hidden, Head, Any, Any], tuple[Array, Any]]


class Parts(NamedTuple):
    cross_entropy: Array
    divergence: Array
    z_loss: Array


def divergence(student: Logits, teacher: Logits, temperature: float) -> Float[Array, " tokens"]:
    """KL(teacher || student). A token with a logit of -inf in the teacher adds nothing."""
    ours, theirs = (x / temperature - log_sum_exp(x / temperature)[:, None] for x in (student, teacher))
    return psum((jnp.exp(theirs) * jnp.where(jnp.isneginf(theirs), 0, theirs - ours)).sum(-1), "vocab")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_over_chunks(
    loss: ChunkLoss, chunk: int, hidden: Hidden, head: Head, by_token: Any, constants: Any
) -> tuple[Array, Any]:
    """Only the first sum has a gradient, for `hidden` and `head`. A token whose arrays are zeros must add nothing."""
    return _forward(loss, chunk, hidden, head, by_token, constants)[0]  # the compiler drops the gradients


@jax.named_scope("loss")
def _forward(loss: ChunkLoss, chunk: int, hidden: Hidden, head: Head, by_token: Any, constants: Any) -> tuple[Any, Any]:
    tokens = len(hidden)
    chunks = -(-tokens // chunk)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -tokens % chunks)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, -1, *x.shape[1:])

    def visit(d_head: Head, part: tuple[Hidden, Any]) -> tuple[Head, Any]:
        sums, (d_hidden, d_part) = jax.value_and_grad(loss, (0, 1), has_aux=True)(part[0], head, part[1], constants)
        return d_head + d_part, (sums, d_hidden)

    parts = jax.tree.map(split, (hidden, by_token))
    d_head, (sums, d_hidden) = lax.scan(visit, jnp.zeros(head.shape, jnp.float32), parts)
    d_hidden = d_hidden.reshape(-1, hidden.shape[1])[:tokens]
    return jax.tree.map(jnp.sum, sums), (d_hidden, d_head.astype(head.dtype))


def _backward(_loss: ChunkLoss, _chunk: int, saved: tuple[Hidden, Head], grad: tuple[Array, Any]) -> tuple:
    # `saved` is the gradient of the sum of a tensor group's equal losses, and each device has the same factor for it.
    return *((x * grad[0]).astype(x.dtype) for x in saved), None, None


sum_over_chunks.defvjp(_forward, _backward)
