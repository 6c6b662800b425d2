"""The frame of a matmul kernel for Hopper, in Pallas for Mosaic GPU.

One program stays on each core and takes tiles in turn. Its producer warpgroup copies operands into a ring of stages in
shared memory, and runs on into the next tile while two consumer warpgroups multiply and store. A copy that
reaches past an array's edge reads zeros there, and writes nothing.
"""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.ops.grouped.tiles import ALIGNMENT, BLOCK, CONSUMERS, LINE_BYTES, Tiling

Ref = Any  # to global or shared memory, an accumulator or a barrier
H100_CORES = 132
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232  # of each thread; the three warpgroups share 512


class Scratch(NamedTuple):
    left: Ref  # stages, consumers, and a block
    right: Ref  # stages, and a block that the consumers share
    loaded: Ref  # a barrier for each stage
    free: Ref
    meeting: Ref  # of the consumers
    outgoing: Ref  # consumers, 2, and a block of results


class Tile(abc.ABC):
    """A piece of the result, which is a sum over `steps` matmuls."""

    steps: Array | int
    width: int

    @abc.abstractmethod
    def left(self, step: Array, consumer: int) -> Ref: ...

    @abc.abstractmethod
    def right(self, step: Array) -> Ref: ...

    @abc.abstractmethod
    def multiply(self, sums: Ref, left: Ref, right: Ref, step: Array, consumer: Array) -> None: ...

    @abc.abstractmethod
    def copy_out(self, block: Ref, column: int, consumer: Array) -> None:
        """Begins at least one copy from a block of results, which lies at this column of the tile."""

    def scaled(self, sums: Array) -> Array:
        return sums

    def has_work(self, consumer: Array) -> Array | bool:
        return True


def padded(x: Array, *multiples: int) -> Array:
    """No copy is made of an array whose shape already fits."""
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])


def padded_rows(rows: Array, columns: int) -> Array:
    return padded(rows, ALIGNMENT if len(rows) > BLOCK else BLOCK, columns)


def block_of_rows(first: Array) -> Any:
    return pl.ds(pl.multiple_of(first, ALIGNMENT), BLOCK)


def swizzled(shape: tuple[int, ...], dtype: Any, alignment: int) -> Any:
    line = LINE_BYTES // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((alignment, line)), plgpu.SwizzleTransform(LINE_BYTES)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def place(index: Array, down: Array | int, across: int, band: int) -> tuple[Array, Array]:
    """The row and the column of a tile, in a grid that is walked in bands."""
    first = lax.div(index, band * across) * band
    height = jnp.minimum(down - first, band)
    within = index - first * across
    return first + lax.rem(within, height), lax.div(within, height)


def produce(scratch: Scratch, tile: Tile, turn: Array) -> None:
    """`turn` counts the steps of this core's earlier tiles, and so says where in the ring this one begins."""

    @pl.loop(0, tile.steps)
    def load(step: Array) -> None:
        stage = lax.rem(turn + step, scratch.left.shape[0])
        plgpu.barrier_wait(scratch.free.at[stage])
        loaded = scratch.loaded.at[stage]
        for consumer in range(CONSUMERS):
            plgpu.copy_gmem_to_smem(tile.left(step, consumer), scratch.left.at[stage, consumer], loaded)
        plgpu.copy_gmem_to_smem(tile.right(step), scratch.right.at[stage], loaded)


def store(scratch: Scratch, consumer: Array, tile: Tile, results: Array) -> None:
    """Sends out a block of columns at a time, and fills one buffer while the other is read."""
    for number, column in enumerate(range(0, tile.width, BLOCK)):
        plgpu.wait_smem_to_gmem(min(number, 1), wait_read_only=True)
        block = scratch.outgoing.at[consumer, number % 2]
        block[...] = results[:, column : column + BLOCK]
        plgpu.commit_smem()
        tile.copy_out(block, column, consumer)


def consume(scratch: Scratch, consumer: Array, tile: Tile, turn: Array) -> None:
    def stage_of(step: Array | int) -> Array:
        return lax.rem(turn + step, scratch.left.shape[0])

    def release_before(step: Array | int) -> None:
        pl.when(step > 0)(lambda: plgpu.barrier_arrive(scratch.free.at[stage_of(step - 1)]))

    def accumulate(sums: Ref) -> Array:
        @pl.loop(0, tile.steps)
        def add(step: Array) -> None:
            stage = stage_of(step)
            plgpu.barrier_wait(scratch.loaded.at[stage])
            tile.multiply(sums, scratch.left.at[stage, consumer], scratch.right.at[stage], step, consumer)
            plgpu.wgmma_wait(1)  # this step's matmul runs on, and the last one's has read its operands
            release_before(step)

        return sums[...]  # waits for them all

    def work() -> None:
        sums = pl.run_scoped(accumulate, plgpu.ACC((BLOCK, tile.width), jnp.float32))
        release_before(tile.steps)
        store(scratch, consumer, tile, tile.scaled(sums).astype(scratch.outgoing.dtype))

    def stand_by() -> None:
        @pl.loop(0, tile.steps)
        def release(step: Array) -> None:
            plgpu.barrier_wait(scratch.loaded.at[stage_of(step)])
            plgpu.barrier_arrive(scratch.free.at[stage_of(step)])

    has_work = tile.has_work(consumer)
    if has_work is True:
        work()
    else:
        lax.cond(has_work, work, stand_by)


def run_tiles(scratch: Scratch, count: Array | int, tile_at: Callable[[Array], Tile]) -> None:
    core = lax.axis_index("core")
    cores = lax.axis_size("core")
    warpgroup = lax.axis_index("warpgroup")
    stages = scratch.left.shape[0]

    def each_tile(visit: Callable[[Tile, Array], None]) -> None:
        def next_tile(wave: Array, turn: Array) -> Array:
            tile = tile_at(wave * cores + core)
            visit(tile, turn)
            return turn + tile.steps

        lax.fori_loop(0, lax.div(count - core + cores - 1, cores), next_tile, jnp.int32(0))

    def producer() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        each_tile(functools.partial(produce, scratch))
        for stage in range(stages):  # a barrier must end with every arrival awaited
            plgpu.barrier_wait(scratch.free.at[stage])

    def consumer() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        for stage in range(stages):
            plgpu.barrier_arrive(scratch.free.at[stage])
        each_tile(functools.partial(consume, scratch, warpgroup))
        plgpu.wait_smem_to_gmem(0)

    lax.cond(warpgroup == CONSUMERS, producer, consumer)


def launch(
    body: Callable[..., None],
    name: str,
    operands: tuple[Any, ...],
    result: jax.ShapeDtypeStruct,
    right_block: jax.ShapeDtypeStruct,
    tiling: Tiling,
    flops: int,
) -> Array:
    """Calls `body(scratch, *operands, result)`, with refs, on each warpgroup of each core."""
    line = LINE_BYTES // right_block.dtype.itemsize
    stages = tiling.stages_for(width=right_block.size // line)
    scratch = [
        swizzled((stages, CONSUMERS, BLOCK, line), right_block.dtype, ALIGNMENT),
        swizzled((stages, *right_block.shape), right_block.dtype, ALIGNMENT),
        plgpu.Barrier(num_arrivals=CONSUMERS + 1, num_barriers=stages),
        plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        plgpu.Barrier(num_arrivals=CONSUMERS),
        swizzled((CONSUMERS, 2, BLOCK, BLOCK), result.dtype, alignment=1),  # a group may begin at any row
    ]

    def kernel(*refs: Ref) -> None:
        body(Scratch(*refs[-len(scratch) :]), *refs[: -len(scratch)])

    moved = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((operands, result)))
    cost: dict[str, Any] = {"cost_estimate": pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)}
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=scratch,
        grid=(tiling.cores or getattr(jax.local_devices()[0], "core_count", H100_CORES),),
        grid_names=("core",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        **(cost if "cost_estimate" in inspect.signature(plgpu.kernel).parameters else {}),  # JAX 0.11 takes none
    )(*operands)
