"""Counts a model's parameters and arithmetic."""

import math

from jaxlm.config.schema import ModelConfig
from jaxlm.model.transformer import specs_of


def count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in specs_of(model).values())


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half."""
    matrices = sum(math.prod(spec.shape) for spec in specs_of(model).values() if len(spec.shape) > 1)
    lookup = 0 if model.tie_embeddings else model.vocab_size * model.width
    lookup += model.max_positions * model.width * (model.positions == "learned")
    return 6 * (matrices - lookup) + attention_flops(model, seq_len)


def attention_flops(model: ModelConfig, seq_len: int) -> int:
    window = min(model.sliding_window or seq_len, seq_len)
    reach = 2 * window - window**2 // seq_len  # twice the keys that the average query sees
    full = model.full_attention_layers
    return 6 * (full * seq_len + (model.layers - full) * reach) * model.heads * model.head_dim
