"""The one table from the model's logical axes to the mesh's axes, and the shardings that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.sharding import PartitionSpec

from jaxlm.config.schema import MeshConfig

DATA, TENSOR = "data", "tensor"

# What each logical axis is split over while the step computes.
MESH_AXIS: dict[str, str | None] = {
    "batch": DATA,
    "vocab": TENSOR,
    "heads": TENSOR,
    "mlp": TENSOR,
    "width": None,
    "head_dim": None,
    "positions": None,
}


@dataclass(frozen=True)
class Placement:
    """How an array is stored: split as the table says, and under ZeRO once more, over the replicas."""

    spec: PartitionSpec
    zero_dim: int | None  # the dimension that ZeRO splits
    shards: int


def place(shape: Sequence[int], axes: Sequence[str], mesh: MeshConfig) -> Placement:
    sizes = {DATA: mesh.data, TENSOR: mesh.tensor}
    splits: list[list[str]] = []
    for size, axis in zip(shape, axes, strict=True):
        name = MESH_AXIS[axis]
        splits.append([name] if name and size % sizes[name] == 0 else [])  # only an unpadded vocabulary can fail this
    local = [size // math.prod(sizes[name] for name in split) for size, split in zip(shape, splits, strict=True)]
    # The first dimension that divides: pieces of the leading one are contiguous, and are gathered without a copy.
    dividing = [dim for dim, size in enumerate(local) if size % mesh.data == 0]
    zero_dim = dividing[0] if dividing and mesh.zero and mesh.data > 1 else None
    if zero_dim is not None:
        splits[zero_dim].append(DATA)
    shards = math.prod(sizes[name] for split in splits for name in split)
    return Placement(PartitionSpec(*(tuple(split) or None for split in splits)), zero_dim, shards)


def padded_shape(shape: Sequence[int], axes: Sequence[str], mesh: MeshConfig) -> tuple[int, ...]:
    """The shape that the step computes with: the vocabulary grows until tensor cores and the mesh divide it."""
    multiple = math.lcm(64, 8 * mesh.tensor)
    return tuple(size + -size % multiple if axis == "vocab" else size for size, axis in zip(shape, axes, strict=True))
