"""Which experts each token goes to. Everything is decided within a sequence, so no layout or micro-batch changes it.

Under context parallelism `seq` is this device's part of the sequence.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxlm.config.layer_kinds import block_count
from jaxlm.config.schema import ModelConfig, MoeConfig
from jaxlm.ops.dropout import DropoutSeed, fold
from jaxlm.parallel.collectives import all_gather, local_shard, psum, shard_count

Scores = Float[Array, "batch seq experts"]


class Routes(NamedTuple):
    logits: Scores
    scores: Scores
    experts: Int[Array, "batch seq k"]
    gates: Float[Array, "batch seq k"]


class Routing(NamedTuple):
    """Sums over sequences, and over the parts of each. One layer's own lacks the axis of blocks."""

    balance_loss: Array
    z_loss: Array
    shares: Float[Array, "blocks experts_and_dropped"]  # of the assignments. An expert's includes those that it drops.
    loads: Float[Array, "blocks experts"]  # the same as whole numbers, which no row's weight or loss scale multiplies

    @property
    def loss(self) -> Array:
        """All that the routers add to what is minimised."""
        return self.balance_loss + self.z_loss

    def with_layer(self, layer: Array | int, own: "Routing") -> "Routing":
        return Routing(
            balance_loss=self.balance_loss + own.balance_loss,
            z_loss=self.z_loss + own.z_loss,
            shares=self.shares.at[layer].set(own.shares),
            loads=self.loads.at[layer].set(own.loads),
        )


def no_routing(model: ModelConfig) -> Routing | None:
    experts = model.moe.experts
    if not experts:
        return None
    blocks = block_count(model)
    return Routing(jnp.float32(0), jnp.float32(0), jnp.zeros((blocks, experts + 1)), jnp.zeros((blocks, experts)))


def route(logits: Scores, balance_bias: Float[Array, " experts"] | None, config: MoeConfig) -> Routes:
    """The bias and the groups have a say in which experts are chosen, and none in their gates."""
    scores = jax.nn.softmax(logits) if config.scores == "softmax" else jax.nn.sigmoid(logits)
    ratings = lax.stop_gradient(scores if balance_bias is None else scores + balance_bias)
    if config.groups > 1:
        ratings = in_best_groups(ratings, config)
    _, experts = lax.top_k(ratings, config.top_k)
    gates = jnp.take_along_axis(scores, experts, axis=-1)
    if config.normalize:
        gates = normalized(gates)
    return Routes(logits, scores, experts, gates * config.gate_scale)


def in_best_groups(ratings: Scores, config: MoeConfig) -> Scores:
    """The other groups' experts get -inf, since a bias can make any rating negative."""
    grouped = ratings.reshape(*ratings.shape[:-1], config.groups, -1)
    best_two, _ = lax.top_k(grouped, 2)
    _, best_groups = lax.top_k(best_two.sum(-1), config.top_groups)
    is_kept = (best_groups[..., None] == jnp.arange(config.groups)).any(-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ratings.shape)


def normalized(scores: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """x / (sum(x) + 1e-20), as DeepSeek has it: sigmoids can all be 0."""
    lift = 2.0**20  # changes no bit. The gradient divides by the divisor's square, and fp32 cannot hold 1e-40.
    scores = scores * lift
    return scores / (scores.sum(-1, keepdims=True) + 1e-20 * lift)


def count_assignments(experts: Int[Array, "batch ..."], count: int) -> Int[Array, "batch experts"]:
    return jax.vmap(lambda row: jnp.bincount(row.ravel(), length=count))(experts)


def imbalance(routes: Routes, config: MoeConfig) -> Float[Array, " batch"]:
    """The auxiliary loss of each sequence, which is 1 where the load is even.

    As in Megatron and DeepSeek-V3, it counts the experts that the scores alone would choose, with no bias or group.
    """
    chances = routes.scores if config.scores == "softmax" else normalized(routes.scores)
    is_steered = config.balance_bias or config.groups > 1
    favourites = lax.top_k(routes.scores, config.top_k)[1] if is_steered else routes.experts
    parts = shard_count("sequence")
    shares = psum(count_assignments(favourites, config.experts), "sequence") / (favourites[0].size * parts)
    return config.experts * (shares * chances.mean(1)).sum(-1) / parts


def summarize(
    routes: Routes, dropped: Bool[Array, "batch seq k"], row_weights: Float[Array, " batch"], config: MoeConfig
) -> Routing:
    """One layer's losses and loads. A row of weight 0 is padding."""
    parts = shard_count("sequence")
    balance_loss = z_loss = jnp.float32(0)
    if config.aux_weight:
        balance_loss = config.aux_weight * (row_weights * imbalance(routes, config)).sum()
    if config.z_loss:
        squares = jnp.square(jax.nn.logsumexp(routes.logits, axis=-1))
        z_loss = config.z_loss * (row_weights * squares.mean(1)).sum() / parts
    counts = count_assignments(routes.experts, config.experts)
    shares = jnp.column_stack([counts, dropped.sum((1, 2))]) / (dropped[0].size * parts)
    loads = jnp.where(row_weights[:, None] == 0, 0, counts).sum(0)
    return Routing(balance_loss, z_loss, row_weights @ shares, loads.astype(jnp.float32))


def capacity(config: MoeConfig, length: int) -> int:
    """For each expert and whole sequence. A token goes to an expert once at most."""
    return min(math.ceil(round(length * config.top_k / config.experts * (config.capacity_factor or 0), 9)), length)


def places_in_line(
    experts: Int[Array, "batch assignments"], count: int, turns: Array | None = None
) -> Int[Array, "batch assignments"]:
    """How many assignments go to the same expert before each: by `turns`, and where those are equal, by position."""
    order = jnp.lexsort((experts,) if turns is None else (turns, experts))
    places = jnp.put_along_axis(jnp.zeros_like(order), order, jnp.arange(order.shape[1]), axis=1, inplace=False)
    counts = count_assignments(experts, count)
    return places - jnp.take_along_axis(jnp.cumsum(counts, axis=1) - counts, experts, axis=1)


def ranks(routes: Routes, config: MoeConfig, dropout_seed: DropoutSeed) -> Int[Array, "batch seq k"]:
    """Each assignment's claim on its expert, among those of the whole sequence. From the capacity up they overflow."""
    rows = len(routes.experts)
    experts = all_gather(routes.experts, "sequence").reshape(rows, -1)
    turns = None
    if config.overflow == "priority":
        chosen = jnp.take_along_axis(lax.stop_gradient(routes.scores), routes.experts, axis=-1)
        turns = -all_gather(chosen, "sequence").reshape(rows, -1)
    elif config.overflow == "uniform":
        seeds = jnp.zeros(rows, jnp.uint32) if dropout_seed is None else fold(dropout_seed, 3)
        turns = fold(seeds[:, None], jnp.arange(experts.shape[1]))
    places = places_in_line(experts, config.experts, turns)
    return local_shard(places.reshape(rows, -1, config.top_k), "sequence")
