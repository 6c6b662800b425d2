"""How the Hopper kernel cuts its work into tiles, and how much it therefore computes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jaxlm.ops.grouped.products import Sizes

LINE_BYTES = 128  # of swizzled shared memory
BLOCK = 64  # the rows of a tensor-core instruction, and the 16-bit values in a line
CONSUMERS = 2  # warpgroups that multiply, each with one block of a tile's rows
HEIGHT = CONSUMERS * BLOCK
ALIGNMENT = 8  # an operand's copy begins at a multiple of this many rows, and rounds down in silence
WIDTHS = (256, 192, 128, 64)
TILE_OVERHEAD = 16  # a guess, in columns: a wider tile loads less for each FLOP, and so is worth a little padding
RING_BYTES = 192 * 1024  # of the 227 KiB of shared memory; results leave through 32


class Tiling(NamedTuple):
    """None leaves the choice to the shapes and the device."""

    width: int | None = None
    stages: int | None = None  # steps whose operands are in shared memory at once
    band: int = 8  # tiles go down this many before they go across, so that those in flight share operands in L2
    cores: int | None = None

    def width_for(self, columns: int) -> int:
        best = min(WIDTHS, key=lambda width: -(-columns // width) * (width + TILE_OVERHEAD))
        return min(self.width or best, round_up(columns, BLOCK))

    def stages_for(self, width: int) -> int:
        return self.stages or RING_BYTES // ((HEIGHT + width) * LINE_BYTES)


class Spans(NamedTuple):
    """Stretches of rows that each belong to one group."""

    group: Int[Array, " spans"]
    top: Int[Array, " spans"]  # aligned, so it may lie a few rows before the group
    start: Int[Array, " spans"]  # of the group
    end: Int[Array, " spans"]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def group_spans(sizes: Sizes) -> Spans:
    sizes = sizes.astype(jnp.int32)
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    tops = jnp.where(sizes > 0, starts - starts % ALIGNMENT, ends)  # so an empty group has no block
    return Spans(jnp.arange(len(sizes), dtype=jnp.int32), tops, starts, ends)


def tile_spans(sizes: Sizes, rows: int) -> tuple[Spans, Int[Array, " 1"]]:
    """A span for each tile of rows that these shapes could need, and how many these sizes do."""
    groups = group_spans(sizes)
    counts = -((groups.top - groups.end) // HEIGHT)
    ends = jnp.cumsum(counts)
    most = (rows + min(len(sizes), rows) * (HEIGHT + ALIGNMENT - 2)) // HEIGHT
    tile = jnp.arange(most, dtype=jnp.int32)
    group = (tile[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    top = (groups.top - (ends - counts) * HEIGHT)[group] + tile * HEIGHT
    return Spans(group, top, groups.start[group], groups.end[group]), ends[-1:]


def computed_rows(sizes: Sizes) -> int:
    """The rows that each of the three products multiplies, with those that only fill a block."""
    groups = group_spans(sizes)
    return BLOCK * int(-((groups.top - groups.end) // BLOCK).sum())


def computed_flops(sizes: Sizes, inputs: int, outputs: int, is_weight_gradient: bool = False) -> int:
    """Of one product of 16-bit operands, with all that its tiles add at the edges."""
    padded_inputs = round_up(inputs, HEIGHT if is_weight_gradient else BLOCK)
    return 2 * computed_rows(sizes) * padded_inputs * round_up(outputs, Tiling().width_for(outputs))
