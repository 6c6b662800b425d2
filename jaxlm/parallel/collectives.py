"""Communication along a logical axis, for code that sees one device's shard inside `shard_map`.

Outside `shard_map`, or where the table does not split the axis, each of these does nothing.

Gradients are right by construction. Each device's copy of a value counts as a variable of its own, and each collective
has its true transpose, so differentiating gives the gradient of the sum of all the devices' losses. The step divides
each loss by the number of devices that repeat it, and sums a weight's gradient over every device that holds a copy.
No layer has to mark what it shares.
"""

import jax
from jax import Array, lax

from jaxlm.parallel.axes import MESH_AXIS, REPLICA_AXES


def mesh_axis(axis: str) -> str | None:
    """The mesh axis that splits `axis` here and now."""
    mesh = jax.sharding.get_abstract_mesh()
    name = MESH_AXIS[axis]
    return name if name in mesh.manual_axes and mesh.shape[name] > 1 else None


def shard_start(axis: str, local_size: int) -> Array | int:
    """The index, along the whole axis, of this device's first element."""
    name = mesh_axis(axis)
    return lax.axis_index(name) * local_size if name else 0


def shard_count(axis: str) -> int:
    name = mesh_axis(axis)
    return lax.axis_size(name) if name else 1


def share_of_loss(loss: Array | float) -> Array | float:
    """What this device differentiates. Each device of a tensor group computes the same loss."""
    repeats = shard_count("stream")
    return loss if repeats == 1 else loss / repeats


def local_shard(x: Array, axis: str) -> Array:
    """Of dimension 1."""
    size = x.shape[1] // shard_count(axis)
    return lax.dynamic_slice_in_dim(x, shard_start(axis, size), size, axis=1) if mesh_axis(axis) else x


def all_gather(x: Array, axis: str, dim: int = 1) -> Array:
    name = mesh_axis(axis)
    return lax.all_gather(x, name, axis=dim, tiled=True) if name else x


def all_rows(x: Array) -> tuple[Array, Array | int]:
    """Those of every replica, and where this one's begin."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return x, 0
    return lax.all_gather(x, REPLICA_AXES, tiled=True), lax.axis_index(REPLICA_AXES) * len(x)


def all_to_all(x: Array, axis: str, split: int, join: int) -> Array:
    """An all-to-all: dimension `split` is shared out, and what arrives is joined along `join`."""
    name = mesh_axis(axis)
    return lax.all_to_all(x, name, split, join, tiled=True) if name else x


def gather_tokens(x: Array, sequence_parallel: bool) -> Array:
    """Takes the hidden states into a tensor-parallel region, which needs every token."""
    return all_gather(x, "stream") if sequence_parallel else x


def sum_partials(x: Array, axis: str, sequence_parallel: bool) -> Array:
    """Takes the partial results of a region that is split along `axis` out of it."""
    return psum_scatter(x, axis) if sequence_parallel else psum(x, axis)


def psum_scatter(x: Array, axis: str) -> Array:
    """Leaves each device with its part of dimension 1 of the sum."""
    name = mesh_axis(axis)
    return lax.psum_scatter(x, name, scatter_dimension=1, tiled=True) if name else x


def psum(x: Array, axis: str) -> Array:
    name = mesh_axis(axis)
    return lax.psum(x, name) if name else x


def pmax(x: Array, axis: str) -> Array:
    """It has no gradient."""
    name = mesh_axis(axis)
    return lax.pmax(lax.stop_gradient(x), name) if name else lax.stop_gradient(x)
