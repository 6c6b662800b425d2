"""The MLP of a sparse layer: a router, a stack of experts, and an MLP that all tokens share."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config.moe import expert_width
from jaxlm.config.schema import ModelConfig
from jaxlm.model.experts import Experts
from jaxlm.model.layers import MLP, Context, HiddenStates, Matrix
from jaxlm.model.params import annotate, declare
from jaxlm.ops.routing import Routes, capacity, ranks, route, summarize
from jaxlm.parallel.collectives import gather_tokens, shard_count, sum_partials


class Balance(nnx.Module):
    """State, which no gradient reaches. step/balance.py moves it."""

    def __init__(self, experts: int) -> None:
        self.bias = declare("balance_bias", routes=experts)
        annotate(self, trainable=False)


class SparseMLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = moe = config.moe
        self.router = Matrix(moe.router_bias, None, "router", width=config.width, routes=moe.experts)
        self.balance = nnx.data(Balance(moe.experts) if moe.balance_bias else None)
        self.experts = Experts(config)
        self.shared = nnx.data(MLP(config, moe.shared_experts * expert_width(config)) if moe.shared_experts else None)
        self.reserve = nnx.data(MLP(config, expert_width(config)) if moe.reserved_expert else None)
        annotate(self.reserve, is_spare=True)

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        """Each device of a tensor group routes the same tokens, and computes a part of each expert's result."""
        config = self.config
        x = gather_tokens(x.astype(context.dtype), context.sequence_parallel)
        routes = self.route(x)
        if config.capacity_factor is None:
            y = self.experts.dropless(x, routes.experts, routes.gates, context)
            dropped = jnp.zeros(routes.experts.shape, bool)
        else:
            claims = ranks(routes, config, context.dropout_seed)
            room = capacity(config, x.shape[1] * shard_count("sequence"))
            y = self.experts.with_capacity(x, routes.experts, routes.gates, claims, room)
            dropped = claims >= room
        if self.reserve is not None:
            y += self.reserve.partial_sum(x) * (routes.gates * dropped).sum(-1, keepdims=True)
        if self.shared is not None:
            y += self.shared.partial_sum(x)

        if context.routings is not None:
            row_weights = jnp.zeros(len(x)) if context.row_weights is None else context.row_weights
            context.routings.append(summarize(routes, dropped, row_weights, config))
        return sum_partials(y.astype(x.dtype), "mlp", context.sequence_parallel)

    @jax.named_scope("router")
    def route(self, x: HiddenStates) -> Routes:
        """In fp32: in bf16 many scores would tie."""
        logits = jnp.matmul(x.astype(jnp.float32), self.router.weight.get_value(), precision="highest")
        if self.router.bias is not None:
            logits += self.router.bias.get_value()
        return route(logits, None if self.balance is None else self.balance.bias.get_value(), self.config)
