"""Counts a model's parameters and arithmetic."""

import functools
import math

from jaxlm.config.schema import ModelConfig
from jaxlm.model.params import is_matrix
from jaxlm.model.transformer import specs_of


@functools.lru_cache(maxsize=8)
def count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in specs_of(model).values())


@functools.lru_cache(maxsize=8)
def active_sizes(model: ModelConfig) -> dict[str, int]:
    """How much of each parameter a token uses. A reserved expert only stands in for another."""
    return {
        name: math.prod(spec.shape[1:]) * (model.moe.top_k if spec.axes[0] == "experts" else spec.shape[0])
        for name, spec in specs_of(model).items()
        if ".reserve." not in name
    }


@functools.lru_cache(maxsize=8)
def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half."""
    matrices = sum(size for name, size in active_sizes(model).items() if is_matrix(name))
    lookup = 0 if model.tie_embeddings else model.vocab_size * model.width
    lookup += model.max_positions * model.width * (model.positions == "learned")
    return 6 * (matrices - lookup) + attention_flops(model, seq_len)


def expert_rows(model: ModelConfig) -> float:
    """The rows that a sparse layer computes for each token, padding included. Dropless tiles are a quarter empty."""
    return model.moe.top_k * (model.moe.capacity_factor or 1.25) + model.moe.reserved_expert


def attention_flops(model: ModelConfig, seq_len: int) -> int:
    window = min(model.sliding_window or seq_len, seq_len)
    reach = 2 * window - window**2 // seq_len  # twice the keys that the average query sees
    full = model.full_attention_layers
    return 6 * (full * seq_len + (model.layers - full) * reach) * model.heads * model.head_dim
