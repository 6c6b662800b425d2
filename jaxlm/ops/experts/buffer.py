"""Copies tokens into a buffer with a row for each assignment, and sums each token's rows again.

Each is the other's transpose, and both are gathers. JAX would differentiate a gather into a scatter with atomic sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

Assigned = Int[Array, "batch seq k"]
Gates = Float[Array, "batch seq k"]
Tokens = Float[Array, "tokens width"]
Rows = Float[Array, "rows width"]
Sizes = Int[Array, " local_experts"]


class Parameters(NamedTuple):
    """Of this device's experts, by the matrix's name."""

    weights: dict[str, Array]
    biases: dict[str, Array]
    fp8_scales: dict[str, Array]
    lora: dict[str, tuple[Array, Array]] = {}  # noqa: RUF012


# The gated results of rows that are sorted by expert. Rows past the last expert's may hold anything.
Work = Callable[[Parameters, Rows, Float[Array, "rows 1"], Sizes], Rows]


class Placing(NamedTuple):
    """Two maps, each the other's inverse. An index past the end stands for none."""

    assignments: Int[Array, " rows"]
    rows: Int[Array, "tokens k"]


def inverse(indices: Int[Array, " n"], size: int) -> Int[Array, " size"]:
    """No two indices may be equal."""
    count = len(indices)
    return jnp.full(size, count).at[indices].set(jnp.arange(count), mode="drop", unique_indices=True)


def keep(indices: Any) -> Any:
    """Has selective recomputation keep what orders the matmuls' results, which it keeps too.

    A router that is computed again may round differently, and one changed choice would shift all the rows after it.
    """
    return jax.tree.map(lambda x: checkpoint_name(x, "matmul"), indices)


def _spread(tokens: Tokens, placing: Placing) -> Rows:
    return tokens.at[placing.assignments // placing.rows.shape[1]].get(mode="fill", fill_value=0)


def _collect(rows: Rows, placing: Placing) -> Tokens:
    return rows.at[placing.rows].get(mode="fill", fill_value=0).sum(1, dtype=jnp.float32).astype(rows.dtype)


spread = jax.custom_vjp(_spread)
spread.defvjp(lambda x, placing: (_spread(x, placing), placing), lambda placing, grad: (_collect(grad, placing), None))
collect = jax.custom_vjp(_collect)
collect.defvjp(lambda x, placing: (_collect(x, placing), placing), lambda placing, grad: (_spread(grad, placing), None))


def spread_gates(gates: Gates, placing: Placing) -> Float[Array, "rows 1"]:
    return spread(gates.reshape(-1, 1), placing._replace(rows=placing.rows.reshape(-1, 1)))
