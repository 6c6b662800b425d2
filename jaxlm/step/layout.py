"""Moves parameters between the form that is stored and the form that a device computes with."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxlm.config.schema import MeshConfig, PrecisionConfig
from jaxlm.model.params import Params, ParamSpec
from jaxlm.parallel.axes import DATA, padded_shape, place


class Layout:
    """Stored: fp32, unpadded, split by ZeRO. For compute: the compute type, padded, whole on each replica."""

    def __init__(
        self, specs: Mapping[str, ParamSpec], config: MeshConfig, precision: PrecisionConfig, mesh: Mesh
    ) -> None:
        self.precision = precision
        self.shapes = {name: spec.shape for name, spec in specs.items()}
        self.padded = {name: padded_shape(spec.shape, spec.axes, config) for name, spec in specs.items()}
        self.stored = {name: NamedSharding(mesh, place(s.shape, s.axes, config).spec) for name, s in specs.items()}
        self.placements = {name: place(self.padded[name], spec.axes, config) for name, spec in specs.items()}
        self.shard_specs = {name: placement.spec for name, placement in self.placements.items()}

    def to_shards(self, params: Params) -> Params:
        """Casts before the gather, which then moves half the bytes. Gains and biases are small, and stay fp32."""

        def convert(name: str, x: Array) -> Array:
            x = x.astype(self.precision.compute) if x.ndim > 1 else x
            return jnp.pad(x, [(0, full - size) for full, size in zip(self.padded[name], x.shape, strict=True)])

        return {name: convert(name, x) for name, x in params.items()}

    @jax.named_scope("gather_weights")
    def gather(self, shards: Params) -> Params:
        """Inside `shard_map`: undoes ZeRO's split."""

        def whole(x: Array, dim: int | None) -> Array:
            return x if dim is None else lax.all_gather(x, DATA, axis=dim, tiled=True)

        return {name: whole(x, self.placements[name].zero_dim) for name, x in shards.items()}

    @jax.named_scope("reduce_gradients")
    def reduce(self, grads: Params) -> Params:
        """Inside `shard_map`: sums the replicas' gradients, and leaves each with the part that it stores."""

        def summed(x: Array, dim: int | None) -> Array:
            if lax.axis_size(DATA) > 1:
                x = x.astype(self.precision.reduce) if x.ndim > 1 else x
                x = lax.psum(x, DATA) if dim is None else lax.psum_scatter(x, DATA, scatter_dimension=dim, tiled=True)
            return x.astype(jnp.float32)

        return {name: summed(x, self.placements[name].zero_dim) for name, x in grads.items()}

    def from_shards(self, grads: Params) -> Params:
        unpadded = {name: lax.slice(x, (0,) * x.ndim, self.shapes[name]) for name, x in grads.items()}
        return lax.with_sharding_constraint(unpadded, self.stored)
