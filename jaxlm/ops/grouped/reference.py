"""The grouped matmul, written plainly."""

from jax import Array, lax
from jaxtyping import Float, Int


def reference_grouped_matmul(
    rows: Float[Array, "rows in"], weights: Float[Array, "groups in out"], sizes: Int[Array, " groups"]
) -> Float[Array, "rows out"]:
    return lax.ragged_dot(rows, weights, sizes)
