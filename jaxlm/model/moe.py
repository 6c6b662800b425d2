"""The MLP of a sparse layer: a router, and a stack of experts."""

import jax.numpy as jnp
from flax import nnx

from jaxlm.config.moe import expert_width
from jaxlm.config.schema import ModelConfig
from jaxlm.model.experts import Experts
from jaxlm.model.layers import MLP, Context, HiddenStates, Matrix
from jaxlm.model.params import annotate
from jaxlm.ops.routing import Routing, capacity, ranks, route
from jaxlm.parallel.collectives import gather_tokens, sum_partials


class SparseMLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config.moe
        self.router = Matrix(False, None, "router", width=config.width, routes=config.moe.experts)
        self.experts = Experts(config)
        self.reserve = nnx.data(MLP(config, expert_width(config)) if config.moe.reserved_expert else None)
        annotate(self.reserve, is_spare=True)

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        """Each device of a tensor group routes the same tokens, and computes a part of each expert's result."""
        config = self.config
        x = gather_tokens(x.astype(context.dtype), context.sequence_parallel)
        routes = route(x, self.router.weight.get_value(), config)
        if config.capacity_factor is None:
            y = self.experts.dropless(x, routes.experts, routes.gates, context)
            dropped = jnp.zeros(routes.experts.shape, bool)
        else:
            claims = ranks(routes, config, context.dropout_seed)
            room = capacity(config, x.shape[1])
            y = self.experts.with_capacity(x, routes.experts, routes.gates, claims, room)
            dropped = claims >= room
        if self.reserve is not None:
            y += self.reserve.partial_sum(x) * (routes.gates * dropped).sum(-1, keepdims=True)

        if context.routings is not None:
            rows = jnp.zeros(len(x)) if context.row_weights is None else context.row_weights
            shares = rows @ jnp.concatenate([routes.shares, dropped.mean((1, 2))[:, None]], axis=1)
            context.routings.append(Routing(config.aux_weight * (rows * routes.imbalance).sum(), shares))
        return sum_partials(y.astype(x.dtype), "mlp", context.sequence_parallel)
