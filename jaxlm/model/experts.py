"""A sparse layer's stack of experts."""

import functools
from typing import Any

from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxlm.config.moe import expert_width
from jaxlm.config.schema import ModelConfig
from jaxlm.model.layers import BRANCH_OUTPUT, Context, HiddenStates, Matrix, gate_and_up
from jaxlm.ops.activation import activate
from jaxlm.ops.experts import Assigned, dropless, with_capacity
from jaxlm.parallel.collectives import shard_count

Weights = dict[str, tuple[Array, Array | None]]  # of each matrix, with its bias
Gates = Float[Array, "batch seq k"]


def one_expert(activation: str, weights: Weights, x: Array) -> Array:
    """Under tensor parallelism, this device's part of the sum."""

    def linear(name: str, x: Array) -> Array:
        weight, bias = weights[name]
        y = checkpoint_name(x @ weight, "matmul")
        return y if bias is None else (y + bias).astype(y.dtype)

    return linear("down", activate(activation, *(linear(name, x) for name in ("gate", "up") if name in weights)))


def weights_of(mlp: Any) -> Weights:
    """Each device of a tensor group adds a share of the last bias, since their results are summed."""
    matrices = {name: getattr(mlp, name) for name in ("gate", "up", "down") if getattr(mlp, name) is not None}
    found = {
        name: (m.weight.get_value(), None if m.bias is None else m.bias.get_value()) for name, m in matrices.items()
    }
    weight, bias = found["down"]
    return found | {"down": (weight, None if bias is None else bias / shard_count("mlp"))}


class Experts(nnx.Module):
    """Each method gives the gated sum of a token's experts. Under tensor parallelism that is this device's part."""

    def __init__(self, config: ModelConfig) -> None:
        self.count = config.moe.experts
        self.activation = config.activation
        mlp_width = expert_width(config)
        stack = functools.partial(Matrix, config.mlp_bias, experts=self.count)
        inward = functools.partial(stack, gate_and_up(config, mlp_width), width=config.width, mlp=mlp_width)
        self.gate = nnx.data(inward() if config.gated_mlp else None)
        self.up = inward()
        self.down = stack(BRANCH_OUTPUT, mlp=mlp_width, width=config.width)

    def dropless(self, x: HiddenStates, experts: Assigned, gates: Gates, context: Context) -> HiddenStates:
        expert = functools.partial(one_expert, self.activation)
        return (dropless(expert, weights_of(self), x, experts, self.count) * gates[..., None]).sum(2)

    def with_capacity(
        self, x: HiddenStates, experts: Assigned, gates: Gates, ranks: Assigned, capacity: int
    ) -> HiddenStates:
        """`ranks` are places at an expert, within a row. An assignment past the capacity adds nothing."""
        expert = functools.partial(one_expert, self.activation)
        results = with_capacity(expert, weights_of(self), x, experts, ranks, self.count, capacity)
        return (results * gates[..., None]).sum(2)
