"""Which experts each token goes to. Everything is decided within a sequence, so no layout or micro-batch changes it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.config.layer_kinds import block_count
from jaxlm.config.schema import ModelConfig, MoeConfig
from jaxlm.ops.dropout import DropoutSeed, fold


class Routes(NamedTuple):
    experts: Int[Array, "batch seq k"]
    chances: Float[Array, "batch seq k"]
    gates: Float[Array, "batch seq k"]
    shares: Float[Array, "batch experts"]  # of the assignments, before any is dropped
    imbalance: Float[Array, " batch"]  # 1 where the load is even


class Routing(NamedTuple):
    """Weighted sums over sequences."""

    balance_loss: Array
    shares: Float[Array, "layers experts_and_dropped"]

    @property
    def loss(self) -> Array:
        """All that the routers add to what is minimised."""
        return self.balance_loss

    def with_layer(self, layer: Array | int, own: "Routing") -> "Routing":
        return Routing(self.balance_loss + own.balance_loss, self.shares.at[layer].set(own.shares))


def no_routing(model: ModelConfig) -> Routing | None:
    experts = model.moe.experts
    return Routing(jnp.float32(0), jnp.zeros((block_count(model), experts + 1))) if experts else None


def route(x: Float[Array, "batch seq width"], router: Float[Array, "width experts"], config: MoeConfig) -> Routes:
    chances = jax.nn.softmax(jnp.matmul(x.astype(jnp.float32), router, precision="highest"))
    best, experts = lax.top_k(chances, config.top_k)
    shares = jax.nn.one_hot(experts, config.experts).mean((1, 2))
    gates = best / best.sum(-1, keepdims=True) if config.normalize else best
    return Routes(experts, best, gates, shares, config.experts * (shares * chances.mean(1)).sum(-1))


def capacity(config: MoeConfig, length: int) -> int:
    """For each expert and sequence. A token goes to an expert once at most."""
    return min(math.ceil(round(length * config.top_k / config.experts * (config.capacity_factor or 0), 9)), length)


def places_in_line(experts: Int[Array, "batch assignments"], count: int) -> Int[Array, "batch assignments"]:
    """How many earlier assignments go to the same expert."""
    chosen = jax.nn.one_hot(experts, count, dtype=jnp.int32)
    return ((jnp.cumsum(chosen, axis=1) - 1) * chosen).sum(-1)


def ranks(routes: Routes, config: MoeConfig, dropout_seed: DropoutSeed) -> Int[Array, "batch seq k"]:
    """Each assignment's claim on its expert. Those from the capacity up overflow."""
    experts = routes.experts.reshape(len(routes.experts), -1)
    if config.overflow == "causal":
        return places_in_line(experts, config.experts).reshape(routes.experts.shape)
    seeds = jnp.zeros(len(experts), jnp.uint32) if dropout_seed is None else fold(dropout_seed, 3)
    by_lot = fold(seeds[:, None], jnp.arange(experts.shape[1]))
    order = jnp.argsort(
        by_lot if config.overflow == "uniform" else -lax.stop_gradient(routes.chances).reshape(experts.shape)
    )
    places = places_in_line(jnp.take_along_axis(experts, order, 1), config.experts)
    return jnp.take_along_axis(places, jnp.argsort(order), 1).reshape(routes.experts.shape)
