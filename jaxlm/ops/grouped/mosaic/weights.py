"""The weights' gradient. A tile is a piece of one group's matrix, and sums over that group's rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.ops.grouped.mosaic.pipeline import Ref, Scratch, Tile, block_of_rows, launch, padded_rows, place, run_tiles
from jaxlm.ops.grouped.products import Results, Rows, Sizes, Weights
from jaxlm.ops.grouped.tiles import BLOCK, CONSUMERS, HEIGHT, Spans, Tiling, group_spans


def keep_rows(block: Ref, first: Array | int, end: Array) -> None:
    """Sets the others to zero."""
    row = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, block.shape, 0), plgpu.Layout.WGMMA)
    block[...] = jnp.where((row >= first) & (row < end), block[...], 0)


@dataclasses.dataclass
class WeightsTile(Tile):
    rows: Ref
    grad: Ref
    results: Ref
    meeting: Ref
    used: Array  # the rows of all the groups
    span: Spans
    row: Array  # of the matrix
    column: Array
    width: int
    steps: Array

    def top(self, step: Array) -> Array:
        return self.span.top + step * BLOCK

    def left(self, step: Array, consumer: int) -> Ref:
        return self.rows.at[block_of_rows(self.top(step)), pl.ds(self.row + consumer * BLOCK, BLOCK)]

    def right(self, step: Array) -> Ref:
        return self.grad.at[block_of_rows(self.top(step)), pl.ds(self.column, self.width)]

    def multiply(self, sums: Ref, left: Ref, right: Ref, step: Array, consumer: Array) -> None:
        top = self.top(step)

        @pl.when((top < self.span.start) | (top + BLOCK > self.span.end))
        def leave_out_other_groups() -> None:
            keep_rows(left, self.span.start - top, self.span.end - top)
            plgpu.commit_smem()

        @pl.when(top + BLOCK > self.used)
        def leave_out_what_follows_the_groups() -> None:
            """Zeros on the left would not cancel a NaN. The consumers share this operand, and the work on it."""
            for number in range(self.width // BLOCK):
                block = right.at[:, pl.ds(number * BLOCK, BLOCK)]
                pl.when(consumer == number % CONSUMERS)(functools.partial(keep_rows, block, 0, self.used - top))
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.meeting)
            plgpu.barrier_wait(self.meeting)

        plgpu.wgmma(sums, left.transpose((1, 0)), right)

    def copy_out(self, block: Ref, column: int, consumer: Array) -> None:
        window = pl.ds(self.row + consumer * BLOCK, BLOCK), pl.ds(self.column + column, BLOCK)
        plgpu.copy_smem_to_gmem(block, self.results.at[self.span.group, *window])


@functools.partial(jax.jit, static_argnames="tiling")
def weight_gradient(rows: Rows, grad: Results, sizes: Sizes, *, tiling: Tiling) -> Weights:
    groups = len(sizes)
    inputs = rows.shape[1]
    outputs = grad.shape[1]
    flops = 2 * rows.size * outputs
    width = tiling.width_for(outputs)
    across = pl.cdiv(outputs, width)
    per_group = pl.cdiv(inputs, HEIGHT)
    down = groups * per_group

    def body(scratch: Scratch, rows: Ref, grad: Ref, spans: Spans, results: Ref) -> None:
        used = spans.end[groups - 1]

        def tile_at(index: Array) -> Tile:
            row, column = place(index, down, across, tiling.band)
            span = Spans(*(field[lax.div(row, per_group)] for field in spans))
            corner = lax.rem(row, per_group) * HEIGHT, column * width
            steps = lax.div(span.end - span.top + BLOCK - 1, BLOCK)
            return WeightsTile(rows, grad, results, scratch.meeting, used, span, *corner, width, steps)

        run_tiles(scratch, down * across, tile_at)

    rows = padded_rows(rows, BLOCK)
    grad = padded_rows(grad, BLOCK)
    operands = (rows, grad, group_spans(sizes))
    result = jax.ShapeDtypeStruct((groups, rows.shape[1], grad.shape[1]), rows.dtype)
    right_block = jax.ShapeDtypeStruct((BLOCK, width), grad.dtype)
    return launch(body, "grouped_weights", operands, result, right_block, tiling, flops)[:, :inputs, :outputs]
