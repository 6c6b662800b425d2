"""Looks tokens up in a table that may be split over the vocabulary."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxlm.parallel.collectives import shard_start, sum_over


def embed(table: Float[Array, "vocab width"], tokens: Int[Array, "..."]) -> Float[Array, "... width"]:
    rows = tokens - shard_start("vocab", len(table))
    # In fp32, so that the gradient is: a common token's row is a sum of thousands of terms.
    found = table.astype(jnp.float32).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return sum_over(found.astype(table.dtype), "vocab")
