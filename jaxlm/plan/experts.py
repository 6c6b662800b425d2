"""What a sparse layer's experts compute, hold and send, for each token of a device."""

from jaxlm.config.moe import expert_width
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.ops.experts.exchange import buffer_rows
from jaxlm.ops.grouped.kernels import choose_grouped_matmul


def routed_rows(model: ModelConfig) -> float:
    """Those that go to an expert, with a capacity's empty places."""
    return model.moe.top_k * (model.moe.capacity_factor or 1)


def held_rows(config: Config) -> float:
    """Those of the arrays between the matmuls. Under expert parallelism a buffer has room to spare."""
    moe = config.model.moe
    if moe.capacity_factor:
        return routed_rows(config.model)
    return buffer_rows(1, moe.top_k, moe.experts, config.mesh.expert)


def plain_experts(model: ModelConfig) -> int:
    """The MLPs beside the stack, through which every token goes, counted in experts."""
    return model.moe.shared_experts + model.moe.reserved_expert


def uses_reference(config: Config, platform: str, capability: float) -> bool:
    """Whether the grouped matmul is the plain one, which works on copies of padded tiles."""
    moe = config.model.moe
    is_dropless = moe.experts and not moe.capacity_factor
    return bool(is_dropless) and choose_grouped_matmul(config, platform, capability) == "reference"


def reference_scratch(config: Config) -> float:
    """The values of one matrix of each of a device's experts, which the plain grouped matmul copies and sums in."""
    model = config.model
    return model.moe.experts / config.mesh.expert * model.width * expert_width(model) / config.mesh.tensor
