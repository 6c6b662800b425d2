"""Moves parameters between the form that is stored and the form that a device computes with."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxlm.config.schema import MeshConfig, PrecisionConfig
from jaxlm.model.params import Params, Specs
from jaxlm.parallel import zero
from jaxlm.parallel.axes import CONTEXT, COPY, DATA, EXPERT, TENSOR, padded_shape, place

UNSPLIT = MeshConfig(data=1)


class Layout:
    """Stored: fp32, unpadded, split by ZeRO. For compute: the compute type, padded, whole on each replica.

    FP8's scales reach the model as if they were parameters, and their largest magnitudes come back as gradients.
    """

    def __init__(self, specs: Specs, config: MeshConfig, precision: PrecisionConfig, mesh: Mesh) -> None:
        self.specs = specs
        self.precision = precision
        self.fsdp = config.zero == 3
        self.fp8_scales = sorted(name for name, spec in specs.items() if spec.role == "fp8_scales")
        self.shapes = {name: spec.shape for name, spec in specs.items() if spec.role != "fp8_scales"}
        self.padded = {name: padded_shape(spec.shape, spec.axes, config) for name, spec in specs.items()}
        self.stored = {
            name: NamedSharding(mesh, place(shape, specs[name].axes, config).spec)
            for name, shape in self.shapes.items()
        }
        self.placements = {
            name: place(self.padded[name], spec.axes, config if name in self.shapes else UNSPLIT)
            for name, spec in specs.items()
        }
        self.shard_specs = {name: placement.spec for name, placement in self.placements.items()}

    def to_shards(self, params: Params) -> Params:
        """Mixed precision: casts before the gather, which then moves half the bytes."""

        def convert(name: str, x: Array) -> Array:
            x = x.astype(self.compute_dtype(name))
            padding = [(0, full - size) for full, size in zip(self.padded[name], x.shape, strict=True)]
            return jnp.pad(x, padding) if x.shape != self.padded[name] else x

        return {name: convert(name, x) for name, x in params.items()}

    def compute_dtype(self, name: str) -> str:
        return "float32" if self.specs[name].computes_in_fp32 else self.precision.compute

    def reduce_dtype(self, name: str) -> str:
        return "float32" if self.specs[name].computes_in_fp32 else self.precision.reduce

    # The next five run inside `shard_map`. Under ZeRO-3 the model gathers and scatters each layer itself.

    def gather(self, shards: Params) -> Params:
        return shards if self.fsdp else {name: zero.gather(x, self.placements[name]) for name, x in shards.items()}

    def for_model(self, weights: Params) -> dict[str, Any]:
        if not self.fsdp:
            return weights
        return {name: zero.Sharded(x, self.placements[name], self.reduce_dtype(name)) for name, x in weights.items()}

    def scatter(self, grads: Params) -> Params:
        """Leaves each device with the part of the gradients that it stores."""
        if not self.fsdp:
            grads = {name: zero.scatter(x, self.placements[name], self.reduce_dtype(name)) for name, x in grads.items()}
        return {name: x.astype(jnp.float32) for name, x in grads.items()}

    def accumulate(self, total: Any, part: Any) -> Any:
        """Adds one micro-batch's results to the others'."""

        def combine(path: tuple[Any, ...], a: Array, b: Array) -> Array:
            return jnp.maximum(a, b) if getattr(path[-1], "key", None) in self.fp8_scales else a + b

        return jax.tree.map_with_path(combine, total, part)

    @jax.named_scope("reduce_gradients")
    def sum_copies(self, grads: Params) -> Params:
        """Over the devices that store the same part."""

        def reduce(name: str, x: Array) -> Array:
            if name not in self.shapes:  # FP8's magnitudes. A maximum across devices may pass over a NaN.
                return lax.pmax(jnp.where(jnp.isnan(x), jnp.inf, x), (COPY, DATA, EXPERT, CONTEXT, TENSOR))
            copies = self.placements[name].copy_axes
            return lax.psum(x.astype(self.reduce_dtype(name)), copies).astype(jnp.float32) if copies else x

        return {name: reduce(name, x) for name, x in grads.items()}

    def from_shards(self, grads: Params) -> Params:
        def unpad(name: str, x: Array) -> Array:
            return lax.with_sharding_constraint(lax.slice(x, (0,) * x.ndim, self.shapes[name]), self.stored[name])

        return {name: unpad(name, x) if name in self.shapes else x for name, x in grads.items()}
