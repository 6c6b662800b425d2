"""Counts a model's parameters and arithmetic."""

import functools
import math

from jaxlm.config.layer_kinds import has_attention, window_of
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.forward.build import Architecture, architecture_of


def count_parameters(config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in architecture_of(config).specs.values())


@functools.lru_cache(maxsize=8)
def active_sizes(architecture: Architecture) -> dict[str, int]:
    """How much of each parameter a token uses."""
    moe = architecture.config.model.moe
    return {
        name: math.prod(spec.shape[1:]) * moe.top_k if "experts" in spec.axes else math.prod(spec.shape)
        for name, spec in architecture.specs.items()
        if not spec.is_spare
    }


@functools.lru_cache(maxsize=8)
def block_matrices(architecture: Architecture) -> int:
    """Of one tower."""
    specs = architecture.specs
    in_blocks = {name for name, spec in specs.items() if spec.is_matrix and spec.stage == "layer" and not spec.copy_of}
    return sum(size for name, size in active_sizes(architecture).items() if name in in_blocks)


def through_blocks(config: Config) -> float:
    """The tokens that go through the blocks for each one of `data.seq_len`. A retriever's queries add to them."""
    return sum(objective_spec(config).sequence_lengths(config).values()) / config.data.seq_len


def head_flops(config: Config) -> int:
    return objective_spec(config).flops_outside_blocks(config)


def flops_per_token(config: Config) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half."""
    in_matrices = round(6 * block_matrices(architecture_of(config)) * through_blocks(config))
    return in_matrices + head_flops(config) + attention_flops(config)


def expert_rows(model: ModelConfig) -> float:
    """The rows that a sparse layer computes for each token, padding included. Dropless tiles are a quarter empty."""
    return model.moe.top_k * (model.moe.capacity_factor or 1.25) + model.moe.reserved_expert


def attention_flops(config: Config) -> int:
    model = config.model
    length = config.data.seq_len
    spec = objective_spec(config)

    def reach(layer: int) -> float:
        """Twice the keys that the average query sees."""
        if not spec.is_decoder:
            return 2 * sum(each**2 for each in spec.sequence_lengths(config).values()) / length
        window = min(window_of(model, layer) or length, length)
        return 2 * window - window**2 // length

    reaches = sum(reach(layer) for layer in range(model.layers) if has_attention(model, layer))
    return round(6 * reaches * model.heads * model.head_dim)
