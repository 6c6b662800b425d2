"""Counts a model's parameters and arithmetic."""

import functools
import math

from jaxlm.config.model import has_attention, window_of
from jaxlm.config.objectives import CAUSAL, IMAGES, MASKED, RETRIEVAL, most_masks
from jaxlm.config.schema import Config, ModelConfig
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
def block_matrices(model: ModelConfig) -> int:
    return sum(size for name, size in active_sizes(model).items() if is_matrix(name) and name.startswith("layers."))


def through_blocks(config: Config) -> float:
    """The tokens that go through the blocks for each one of `data.seq_len`. A retriever's queries add to them."""
    return 1 + (config.objective == RETRIEVAL) * config.data.cloze.query_length / config.data.seq_len


def through_vocabulary(config: Config) -> float:
    """Likewise, for which there are logits over the vocabulary."""
    return {CAUSAL: 1, MASKED: most_masks(config.data) / config.data.seq_len}.get(config.objective, 0)


def head_flops(config: Config) -> int:
    """Those outside the blocks. A head that sees one token of a sequence is too small to count."""
    model, image = config.model, config.model.image
    if config.objective == IMAGES:
        return 4 * model.width * image.channels * image.patch**2  # the pixels get no gradient
    outputs = model.vocab_size + model.width * (config.objective == MASKED)
    return round(6 * model.width * outputs * through_vocabulary(config))


def flops_per_token(config: Config) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half."""
    return (
        round(6 * block_matrices(config.model) * through_blocks(config)) + head_flops(config) + attention_flops(config)
    )


def expert_rows(model: ModelConfig) -> float:
    """The rows that a sparse layer computes for each token, padding included. Dropless tiles are a quarter empty."""
    return model.moe.top_k * (model.moe.capacity_factor or 1.25) + model.moe.reserved_expert


def attention_flops(config: Config) -> int:
    model, length = config.model, config.data.seq_len

    def reach(layer: int) -> float:
        """Twice the keys that the average query sees."""
        if config.objective != CAUSAL:
            return 2 * length * (1 + (through_blocks(config) - 1) ** 2)
        window = min(window_of(model, layer) or length, length)
        return 2 * window - window**2 // length

    return round(
        6 * sum(reach(i) for i in range(model.layers) if has_attention(model, i)) * model.heads * model.head_dim
    )
