"""Attention sinks: each head has a learnt score that joins its softmax and adds no value."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

Sinks = Float[Array, " heads"] | None
Scores = Float[Array, "batch heads queries keys"]


def softmax(scores: Scores, sinks: Sinks) -> Scores:
    """With sinks, a query's weights add up to less than 1."""
    if sinks is None:
        return jax.nn.softmax(scores)
    log_total = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1, keepdims=True), sinks[:, None, None])
    return jnp.exp(scores - log_total)
