"""The forward product and the input's gradient. A tile is some of one group's rows, and sums over their width."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.ops.grouped.mosaic.pipeline import (
    Ref,
    Scratch,
    Tile,
    block_of_rows,
    launch,
    padded,
    padded_rows,
    place,
    run_tiles,
)
from jaxlm.ops.grouped.products import Sizes
from jaxlm.ops.grouped.tiles import BLOCK, LINE_BYTES, Spans, Tiling, tile_spans


@dataclasses.dataclass
class RowsTile(Tile):
    rows: Ref
    weights: Ref
    results: Ref
    factor: Array | None
    transposed: bool
    span: Spans
    column: Array
    width: int
    depth: int  # of a step
    steps: int

    def top(self, consumer: Array | int) -> Array:
        return self.span.top + consumer * BLOCK

    def has_work(self, consumer: Array) -> Array:
        return self.top(consumer) < self.span.end

    def left(self, step: Array, consumer: int) -> Ref:
        return self.rows.at[block_of_rows(self.top(consumer)), pl.ds(step * self.depth, self.depth)]

    def right(self, step: Array) -> Ref:
        window = pl.ds(step * self.depth, self.depth), pl.ds(self.column, self.width)
        return self.weights.at[self.span.group, *(window[::-1] if self.transposed else window)]

    def multiply(self, sums: Ref, left: Ref, right: Ref, step: Array, consumer: Array) -> None:
        plgpu.wgmma(sums, left, right.transpose((1, 0)) if self.transposed else right)

    def scaled(self, sums: Array) -> Array:
        return sums if self.factor is None else sums * self.factor

    def copy_out(self, block: Ref, column: int, consumer: Array) -> None:
        """Only the group's own rows. A copy's size is fixed when compiling, so each bit of their count has its own."""
        top = self.top(consumer)
        first = jnp.maximum(self.span.start - top, 0)
        count = jnp.minimum(self.span.end - top, BLOCK) - first
        for bit in range(BLOCK.bit_length()):
            size = 1 << bit
            row = first + (count & (size - 1))
            target = self.results.at[pl.ds(top + row, size), pl.ds(self.column + column, BLOCK)]
            pl.when(count & size != 0)(functools.partial(plgpu.copy_smem_to_gmem, block.at[pl.ds(row, size)], target))


@functools.partial(jax.jit, static_argnames=("tiling", "transposed", "dtype"))
def multiply_rows(
    rows: Array,
    weights: Array,
    sizes: Sizes,
    factor: Array | None = None,
    *,
    tiling: Tiling,
    transposed: bool = False,
    dtype: Any = None,
) -> Array:
    """Each group's rows times its matrix, or that matrix's transpose. `factor` multiplies the sums."""
    count = len(rows)
    columns = weights.shape[1 if transposed else 2]
    flops = 2 * rows.size * columns
    depth = LINE_BYTES // rows.dtype.itemsize
    width = tiling.width_for(columns)
    across = pl.cdiv(columns, width)

    def body(scratch: Scratch, rows: Ref, weights: Ref, spans: Spans, tiles: Ref, factors: list, results: Ref) -> None:
        down = tiles[0]
        factor = factors[0][0] if factors else None
        steps = rows.shape[1] // depth

        def tile_at(index: Array) -> Tile:
            row, column = place(index, down, across, tiling.band)
            span = Spans(*(field[row] for field in spans))
            return RowsTile(rows, weights, results, factor, transposed, span, column * width, width, depth, steps)

        run_tiles(scratch, down * across, tile_at)

    rows = padded_rows(rows, depth)
    weights = padded(weights, 1, BLOCK, depth) if transposed else padded(weights, 1, depth, BLOCK)
    operands = (rows, weights, *tile_spans(sizes, count), [] if factor is None else [factor.reshape(1)])
    result = jax.ShapeDtypeStruct((len(rows), weights.shape[1 if transposed else 2]), dtype or rows.dtype)
    right_block = jax.ShapeDtypeStruct((width, depth) if transposed else (depth, width), weights.dtype)
    return launch(body, "grouped_rows", operands, result, right_block, tiling, flops)[:count, :columns]
