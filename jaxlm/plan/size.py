"""Counts a model's parameters and arithmetic."""

import functools
import math

from jaxlm.config.schema import ModelConfig
from jaxlm.model.params import ParamSpec, param_specs
from jaxlm.model.transformer import Transformer
from jaxlm.ops.attention import reference_attention


@functools.lru_cache(maxsize=8)
def specs_of(model: ModelConfig) -> dict[str, ParamSpec]:
    return param_specs(Transformer(model, reference_attention))


def count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in specs_of(model).values())


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half."""
    matrices = sum(math.prod(spec.shape) for spec in specs_of(model).values() if len(spec.shape) > 1)
    lookup = 0 if model.tie_embeddings else model.vocab_size * model.width
    return 6 * (matrices - lookup) + attention_flops(model, seq_len)


def attention_flops(model: ModelConfig, seq_len: int) -> int:
    return 6 * model.layers * seq_len * model.heads * model.head_dim
