"""The grouped matmul in plain JAX, for any device and dtype.

It computes `lax.ragged_dot`, which XLA would expand into a matmul of every row with every matrix. Here each group is
cut into tiles, and batches of tiles are multiplied by their groups' matrices. The shapes alone bound the number of
tiles, so the host never waits to learn it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.ops.grouped.products import GroupedMatmul, Results, Rows, Sizes, Weights

TILES_PER_GROUP = 4  # of an even share of the rows. Room for a part-filled tile in each group then adds a quarter.


class Tiles(NamedTuple):
    groups: Int[Array, "batches tiles"]
    rows: Int[Array, "batches tiles height"]  # out of bounds where a group has ended


def tiling(rows: int, groups: int) -> tuple[int, int, int]:
    """The batches, the tiles in each, and their height. A batch copies no more matrices than there are groups."""
    height = max(rows // (groups * TILES_PER_GROUP), 1)
    most = max((rows + groups * (height - 1)) // height, 1)
    batches = -(-most // groups)
    return batches, -(-most // batches), height


def cut_into_tiles(sizes: Sizes, rows: int) -> Tiles:
    batches, tiles, height = tiling(rows, len(sizes))
    counts = -(-sizes // height)
    tile_ends = jnp.cumsum(counts)
    row_ends = jnp.cumsum(sizes)
    tile = jnp.arange(batches * tiles).reshape(batches, tiles)
    group = (tile[..., None] >= tile_ends[:-1]).sum(-1)
    offsets = row_ends - sizes - (tile_ends - counts) * height
    row = (offsets[group] + tile * height)[..., None] + jnp.arange(height)
    return Tiles(group, jnp.where(row < row_ends[group][..., None], row, rows))


def take(x: Float[Array, "rows width"], tiles: Tiles) -> Float[Array, "tiles height width"]:
    return x.at[tiles.rows].get(mode="fill", fill_value=0)


@jax.jit
def forward(rows: Rows, weights: Weights, sizes: Sizes) -> Results:
    def multiply(results: Results, tiles: Tiles) -> tuple[Results, None]:
        return results.at[tiles.rows].set(take(rows, tiles) @ weights[tiles.groups], mode="drop"), None

    zeros = jnp.zeros((len(rows), weights.shape[2]), rows.dtype)
    return lax.scan(multiply, zeros, cut_into_tiles(sizes, len(rows)))[0]


def input_gradient(grad: Results, weights: Weights, sizes: Sizes) -> Rows:
    return forward(grad, weights.mT, sizes)


@jax.jit
def weight_gradient(rows: Rows, grad: Results, sizes: Sizes) -> Weights:
    def add(total: Weights, tiles: Tiles) -> tuple[Weights, None]:
        sums = jnp.einsum("thi,tho->tio", take(rows, tiles), take(grad, tiles), preferred_element_type=total.dtype)
        return total.at[tiles.groups].add(sums, indices_are_sorted=True), None

    zeros = jnp.zeros((len(sizes), rows.shape[1], grad.shape[1]), jnp.promote_types(rows.dtype, jnp.float32))
    return lax.scan(add, zeros, cut_into_tiles(sizes, len(rows)))[0].astype(rows.dtype)


reference_grouped_matmul = GroupedMatmul(forward, input_gradient, weight_gradient)
