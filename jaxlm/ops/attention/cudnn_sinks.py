"""Attention sinks around cuDNN's kernel, which JAX calls without them.

A sink multiplies a query's weights, and so its result, by share = sigmoid(log of the softmax's sum - sink). JAX drops
the gradient of that log, so the backward pass is written here. cuDNN's takes the scores' gradient to be
weights x (grad . values - grad . result). Given the result with sinks, and share x grad, that is exactly the right one.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial
from jaxtyping import Float

from jaxlm.ops.attention import cudnn_calls

PerQuery = Float[Array, "batch seq heads"]


def apply_sinks(
    out: Array, stats: Array, log_totals: PerQuery, sinks: Array, backward: Partial
) -> tuple[Array, Partial]:
    """The result with sinks, and its pull-back to q, k, v and the sinks. `backward` takes `(out, stats, grad)`."""
    lead = log_totals - sinks
    out = (out * jax.nn.sigmoid(lead)[..., None]).astype(out.dtype)
    out, stats, lead = checkpoint_name((out, stats, lead), "attention")
    return out, Partial(_pull_back, backward, out, stats, lead)


def _pull_back(backward: Callable[..., tuple], out: Array, stats: Array, lead: PerQuery, grad: Array) -> tuple:
    mean_grad = jnp.sum(grad.astype(jnp.float32) * out, axis=-1)
    d_sinks = -(jax.nn.sigmoid(-lead) * mean_grad).sum((0, 1))
    return *backward(out, stats, (grad * jax.nn.sigmoid(lead)[..., None]).astype(grad.dtype)), d_sinks


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def attention_with_sinks(q: Array, k: Array, v: Array, sinks: Array, mask: Array | None, window: int | None) -> Array:
    """For rows that are not packed."""
    return _forward(q, k, v, sinks, mask, window)[0]


def _forward(
    q: Array, k: Array, v: Array, sinks: Array, mask: Array | None, window: int | None
) -> tuple[Array, Partial]:
    out, stats = cudnn_calls.forward(q, k, v, window, mask=mask, return_residual=True)
    backward = Partial(functools.partial(cudnn_calls.backward, window), q, k, v, mask, None)
    return apply_sinks(out, stats, stats.swapaxes(1, 2), sinks, backward)


attention_with_sinks.defvjp(_forward, lambda _window, pull_back, grad: (*pull_back(grad), None))
