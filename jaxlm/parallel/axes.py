"""The one table from the model's logical axes to the mesh's axes, and the shardings that follow from it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.sharding import PartitionSpec

from jaxlm.config.schema import MeshConfig

# `mesh.data` is COPY x DATA: ZeRO splits over the second, and each of the first holds a whole copy.
PIPELINE, COPY, DATA, EXPERT, CONTEXT, TENSOR = "pipeline", "copy", "data", "expert", "context", "tensor"
REPLICA_AXES = (COPY, DATA, EXPERT)  # these share out a batch's rows

# What each logical axis is split over while the step computes.
MESH_AXIS: dict[str, str | None] = {
    "vocab": TENSOR,
    "heads": TENSOR,
    "mlp": TENSOR,
    "stream": TENSOR,  # the tokens of the residual stream, under sequence parallelism
    "sequence": CONTEXT,
    "experts": EXPERT,
    **dict.fromkeys(("width", "head_dim", "positions", "routes", "operands", "types", "pixels", "outputs")),
    "latent": None,
    "rank": None,  # of LoRA
    "replicated": None,  # any axis of a user's parameter
}


def axis_sizes(mesh: MeshConfig) -> dict[str, int]:
    """The later an axis, the more it communicates, and the nearer its devices are."""
    group = mesh.zero_group or mesh.data
    sizes = (mesh.pipeline, mesh.data // group, group, mesh.expert, mesh.context, mesh.tensor)
    return dict(zip((PIPELINE, COPY, DATA, EXPERT, CONTEXT, TENSOR), sizes, strict=True))


@dataclass(frozen=True)
class Placement:
    """How an array is stored: split as the table says, and in one dimension once more, by ZeRO and the pipeline."""

    spec: PartitionSpec
    shards: int
    dim: int
    zero_axes: tuple[str, ...]
    is_staged: bool  # whether the places of the pipeline split that dimension too
    copy_axes: tuple[str, ...]  # the devices along these hold the same values, and each has a part of their gradient


@functools.lru_cache(maxsize=4096)
def place(shape: tuple[int, ...], axes: tuple[str, ...], mesh: MeshConfig) -> Placement:
    sizes = axis_sizes(mesh)

    def size_of(names: Sequence[str]) -> int:
        return math.prod(sizes[name] for name in names)

    names = [MESH_AXIS[axis] for axis in axes]
    # Only an unpadded vocabulary can fail to divide.
    splits = [[name] if name and size % sizes[name] == 0 else [] for size, name in zip(shape, names, strict=True)]
    partial = [name for name in (COPY, DATA, EXPERT, CONTEXT, TENSOR) if name not in names and sizes[name] > 1]
    if not shape:
        return Placement(PartitionSpec(), shards=1, dim=0, zero_axes=(), is_staged=False, copy_axes=tuple(partial))
    zero = [name for name in partial if mesh.zero and name not in (COPY, TENSOR)]
    staged = [PIPELINE] if mesh.pipeline > 1 else []
    # The first dimension that divides: pieces of the leading one are contiguous, and are gathered without a copy.
    dim, over = next(
        (dim, over)
        for over in ([*zero, *staged], zero, staged, [])
        for dim, size in enumerate(shape)
        if size % size_of([*splits[dim], *over]) == 0
    )
    splits[dim] += over
    return Placement(
        spec=PartitionSpec(*(tuple(split) or None for split in splits)),
        shards=math.prod(map(size_of, splits)),
        dim=dim,
        zero_axes=tuple(name for name in over if name != PIPELINE),
        is_staged=PIPELINE in over,
        copy_axes=tuple(name for name in partial if name not in over),
    )


def padded_shape(shape: Sequence[int], axes: Sequence[str], mesh: MeshConfig) -> tuple[int, ...]:
    """The shape that the step computes with: the vocabulary grows until tensor cores and the mesh divide it."""
    multiple = math.lcm(64, 8 * mesh.tensor)
    return tuple(size + -size % multiple if axis == "vocab" else size for size, axis in zip(shape, axes, strict=True))
