"""A model's weights, cast and placed for inference, and a forward pass whose attention the caller masks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jaxtyping import Bool, Float, Int

from jaxlm.base.errors import ConfigError
from jaxlm.base.heartbeat import heartbeat
from jaxlm.config.component_support import require_per_token
from jaxlm.config.distill import without_teacher
from jaxlm.config.layouts import tensor_sizes
from jaxlm.config.schema import Config, MeshConfig, ModelConfig, PrecisionConfig
from jaxlm.forward.build import specs_of
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.model.params import Params
from jaxlm.ops.attention.biased import Bias
from jaxlm.ops.attention.blocked import MASKED
from jaxlm.ops.attention.kernels import Kernel, Queries
from jaxlm.ops.attention.sinks import Sinks, softmax
from jaxlm.ops.grouped.check import with_checked_kernel
from jaxlm.ops.scaling import soft_capped
from jaxlm.parallel.mesh import batch_sharding, compute_capability, make_mesh, replicated, target_platform
from jaxlm.step.layout import Layout
from jaxlm.step.state import StepPlan, TrainState

QUERY_CHUNK = 512
KeysByHead = Float[Array, "batch kv_heads keys dim"]
Visible = Callable[[Int[Array, " queries"]], Bool[Array, "batch queries keys"]]
Distance = Callable[[Int[Array, " queries"]], Int[Array, "#batch queries keys"]]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def least_tensor_split(config: Config, devices: Sequence[jax.Device], item_bytes: int) -> int:
    """The fewest devices that can share the weights and keep half of their memory free."""
    size = item_bytes * sum(math.prod(spec.shape) for spec in specs_of(config).values())
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf) / 2
    usable = [tensor for tensor in tensor_sizes(config.model) if len(devices) % tensor == 0]
    return next((tensor for tensor in usable if size / tensor <= room), usable[-1])


def for_inference(config: Config, dtype: Any, mesh: MeshConfig) -> Config:
    """A capacity belongs to a whole training sequence. Here no token is dropped."""
    moe = replace(config.model.moe, capacity_factor=None)
    return replace(
        without_teacher(config),
        model=replace(config.model, scan_layers=False, attention="auto", moe=moe),
        mesh=mesh,
        precision=PrecisionConfig(compute=dtype),
        train=replace(config.train, remat="none", remat_method="uniform", remat_layers=1, offload_activations=False),
    )


def longest_short_text(model: ModelConfig) -> float:
    """LongRoPE rotates all of a longer text by other frequencies."""
    return model.rope_scaling.original_length if model.rope_scaling.kind == "longrope" else math.inf


def check_can_decode(config: Config) -> None:
    require_per_token(config, "Generation and lm-eval's tasks give a layer new tokens apart from those before them")


class Engine:
    def __init__(self, config: Config, dtype: str, devices: Sequence[jax.Device], tensor: int) -> None:
        self.replicas = len(devices) // tensor
        config = for_inference(config, dtype, MeshConfig(data=self.replicas, tensor=tensor, zero=0))
        self.config = config.model
        self.dtype = jnp.dtype(dtype)
        self.mesh = make_mesh(config.mesh, devices)
        self.platform = target_platform(self.mesh)
        config = with_checked_kernel(config, self.mesh)
        self.model = ModelWithLoss(config, self.platform, compute_capability(self.mesh))
        self.layout = Layout(self.model.specs, config.mesh, config.precision, self.mesh)
        self.weights: Params = {}

    def load(self, params: Iterable[tuple[str, Any]]) -> None:
        """From the host, or from a run's shards, which are left as they are."""
        for name, x in params:
            x = self.layout.to_shards({name: x})[name]
            sharding = NamedSharding(self.mesh, self.layout.shard_specs[name])
            self.weights[name] = jax.device_put(x, sharding).block_until_ready()

    def load_state(self, state: TrainState) -> None:
        """A run's live weights. A teacher's and a reference's stay out."""
        self.load((name, x) for name, x in (state.frozen | state.params).items() if name in self.model.specs)

    def overflow(self) -> ConfigError:
        cure = "Use bfloat16 or float32." if self.dtype == jnp.float16 else "Check its weights, or take earlier ones."
        return ConfigError(f"The model's logits are not finite in {self.dtype}. {cure}")

    def on_each_device(
        self, function: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any
    ) -> Callable[..., Any]:
        """`function` takes the weights first."""

        def mapped(*args: Any) -> Any:
            specs = (self.layout.shard_specs, *in_specs)
            with jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default"):
                return jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)(
                    *args
                )

        return mapped

    def by_rows(self, arrays: Any) -> Any:
        """Every host gives the same whole arrays."""
        heartbeat()  # each pass of an evaluation begins here
        sharding = batch_sharding(self.mesh)
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)

    def for_every_host(self, values: Any) -> Any:
        return lax.with_sharding_constraint(values, replicated(self.mesh))

    def forward(self, weights: Params, kernel: Kernel, tokens: Array, positions: Array) -> tuple[Array, Array]:
        """The last hidden states, and the head. The layers call `kernel` in their order."""
        check_can_decode(self.model.config)
        model = self.model.bind(weights)
        context = model.context(positions)._replace(kernel=kernel)
        x, _ = model.run_blocks(model.embed(tokens, positions, context), context)
        return model.finish(x), model.head_weight


def engine_beside_run(step_plan: StepPlan) -> Engine:
    """For a run's live weights. Its own state leaves little room."""
    config = step_plan.config
    devices = list(step_plan.mesh.devices.flat)
    tensor = max(config.mesh.tensor, least_tensor_split(config, devices, item_bytes=8))
    return Engine(config, config.precision.compute, devices, tensor)


def masked_attention(
    q: Queries,
    k: KeysByHead,
    v: KeysByHead,
    visible: Visible,
    distance: Distance,
    bias: Bias | None = None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Queries:
    """The number of queries is a power of two. Only a chunk of them has scores at a time."""
    batch, length, _, dim = q.shape
    chunk = min(length, QUERY_CHUNK)
    by_distance = bias.keys(0, k.shape[2]) if bias else None

    def attend(start: Array | int) -> Array:
        own = lax.dynamic_slice_in_dim(q, start, chunk, axis=1)
        part = own.swapaxes(1, 2).reshape(batch, k.shape[1], -1, dim)
        scores = jnp.einsum("bhqd,bhkd->bhqk", part, k, preferred_element_type=jnp.float32) * dim**-0.5
        scores = soft_capped(scores, softcap).reshape(batch, -1, chunk, k.shape[2])
        if bias:
            scores += bias.term(own, distance(start + jnp.arange(chunk)), by_distance)
        scores = jnp.where(visible(start + jnp.arange(chunk))[:, None], scores, MASKED)
        weights = softmax(scores, sinks).astype(v.dtype).reshape(*part.shape[:-1], -1)
        return jnp.einsum("bhqk,bhkd->bhqd", weights, v).reshape(batch, -1, chunk, v.shape[-1]).swapaxes(1, 2)

    if chunk == length:
        return attend(0)
    return lax.map(attend, jnp.arange(0, length, chunk)).swapaxes(0, 1).reshape(*q.shape[:-1], -1)
