"""A sparse layer's stack of experts."""

import functools
from typing import Any

from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm.config.moe import expert_width
from jaxlm.config.schema import Fp8Scaling, ModelConfig
from jaxlm.model.layers import BRANCH_OUTPUT, Context, HiddenStates, Matrix, gate_and_up
from jaxlm.model.params import declare
from jaxlm.model.recompute import finish_together
from jaxlm.ops.experts.buffer import Assigned, Gates, Parameters
from jaxlm.ops.experts.capacity import batched_matmul, with_capacity
from jaxlm.ops.experts.dropless import dropless
from jaxlm.ops.experts.mlp import expert_mlp
from jaxlm.parallel.collectives import shard_count
from jaxlm.parallel.ragged import all_gather_runs, ragged_all_to_all

EXCHANGES = {"auto": ragged_all_to_all, "ragged": ragged_all_to_all, "all_gather": all_gather_runs}


class Experts(nnx.Module):
    """Each method gives the gated sum of a token's experts. Under tensor parallelism that is this device's part."""

    def __init__(self, config: ModelConfig) -> None:
        self.count = config.moe.experts
        self.activation = config.activation
        self.send = EXCHANGES[config.moe.exchange]
        mlp_width = expert_width(config)
        stack = functools.partial(Matrix, config.mlp_bias, experts=self.count)
        inward = functools.partial(stack, gate_and_up(config, mlp_width), width=config.width, mlp=mlp_width)
        self.gate = nnx.data(inward() if config.gated_mlp else None)
        self.up = inward()
        self.down = stack(BRANCH_OUTPUT, mlp=mlp_width, width=config.width)
        self.fp8: Fp8Scaling | None = None

    def use_fp8(self, config: Fp8Scaling) -> None:
        """All the experts share each operand's scale."""
        self.fp8 = config
        for matrix in self.matrices().values():
            matrix.scales = declare("fp8_scales", operands=3)

    def matrices(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("gate", "up", "down") if getattr(self, name) is not None}

    def parameters(self) -> Parameters:
        matrices = self.matrices()
        weights = {name: matrix.weight.get_value() for name, matrix in matrices.items()}
        biases = {name: matrix.bias.get_value() for name, matrix in matrices.items() if matrix.bias is not None}
        if biases:  # each device of a tensor group adds a share, since their results are summed
            biases["down"] /= shard_count("mlp")
        scales = {name: matrix.scales.get_value() for name, matrix in matrices.items() if self.fp8}
        factors = {name: matrix.lora.factors() for name, matrix in matrices.items() if matrix.lora is not None}
        return Parameters(weights, biases, scales, factors)

    def dropless(self, x: HiddenStates, experts: Assigned, gates: Gates, context: Context) -> HiddenStates:
        mlp = functools.partial(expert_mlp, context.grouped_matmul, self.activation, self.fp8)
        x, parameters = finish_together((x, self.parameters()))  # or every layer's buffers wait for the pass's end
        return checkpoint_name(dropless(mlp, self.send, parameters, x, experts, gates, self.count), "matmul")

    def with_capacity(
        self, x: HiddenStates, experts: Assigned, gates: Gates, ranks: Assigned, capacity: int
    ) -> HiddenStates:
        """`ranks` are places at an expert, within a whole row. An assignment past the capacity adds nothing."""
        mlp = functools.partial(expert_mlp, batched_matmul, self.activation, self.fp8)
        y = with_capacity(mlp, self.parameters(), x, experts, gates, ranks, self.count, capacity)
        return checkpoint_name(y, "matmul")
