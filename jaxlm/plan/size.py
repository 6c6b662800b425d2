"""Counts a model's parameters and arithmetic."""

import collections
import functools
import math

from jaxlm.config.attention import value_dim
from jaxlm.config.distill import teacher_config
from jaxlm.config.layer_kinds import block_count, has_attention, window_of
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.forward.build import Architecture, architecture_of


def count_parameters(config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in architecture_of(config).specs.values())


def count_frozen(config: Config) -> int:
    """Those of LoRA's base."""
    return sum(math.prod(spec.shape) for spec in architecture_of(config).specs.values() if spec.origin)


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
def matrix_sizes(architecture: Architecture, only_frozen: bool = False) -> collections.Counter[str]:
    """What a token uses of one tower's blocks, by stage. Those of multi-token prediction are in the head's."""
    sizes = collections.Counter[str]()
    for name, size in active_sizes(architecture).items():
        spec = architecture.specs[name]
        if spec.is_matrix and spec.layer is not None and not spec.copy_of and (spec.origin or not only_frozen):
            sizes[spec.stage] += size
    return sizes


def through_blocks(config: Config) -> float:
    """The tokens that go through the blocks for each one of `data.seq_len`. A retriever's queries add to them."""
    return sum(objective_spec(config).sequence_lengths(config).values()) / config.data.seq_len


def head_flops(config: Config) -> int:
    """Each depth of multi-token prediction runs the head once more."""
    return objective_spec(config).flops_outside_blocks(config) * (1 + config.model.mtp.depth)


def flops_per_token(config: Config) -> int:
    """Forward and backward, without recomputation. The head counts, the lookup does not, causal attention half.

    Under LoRA a frozen matrix has no gradient of its own. A reference and a teacher each add a forward pass.
    """
    whole = flops_of_training_all(config)
    reference = whole // 3 if objective_spec(config).has_reference else 0
    teacher = flops_of_training_all(teacher_config(config)) // 3 if config.teacher else 0
    in_blocks = round(2 * matrix_sizes(architecture_of(config), only_frozen=True).total() * through_blocks(config))
    in_head = head_flops(config) // 3 if has_frozen_head(config) else 0
    return whole - in_blocks - in_head + reference + teacher


def flops_of_training_all(config: Config) -> int:
    in_matrices = round(6 * matrix_sizes(architecture_of(config)).total() * through_blocks(config))
    return in_matrices + head_flops(config) + attention_flops(config)


def has_frozen_head(config: Config) -> bool:
    role = "embedding" if config.model.tie_embeddings else "head"
    return any(
        spec.origin
        for spec in architecture_of(config).specs.values()
        if (spec.role, spec.axes[:1]) == (role, ("vocab",))
    )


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

    reaches = sum(reach(layer) for layer in range(block_count(model)) if has_attention(model, layer))
    return round(3 * reaches * model.heads * (model.head_dim + value_dim(model)))
