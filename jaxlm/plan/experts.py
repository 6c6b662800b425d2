"""What a sparse layer's experts compute, hold and send, for each token of a device."""

from jaxlm.config.moe import expert_width, is_dropless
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


def gathered_rows(config: Config) -> float:
    """The `all_gather` exchange brings every peer's buffer to each device."""
    peers = config.mesh.expert
    gathers = is_dropless(config.model) and config.model.moe.exchange == "all_gather" and peers > 1
    return peers * held_rows(config) if gathers else 0


def received_rows(config: Config) -> float:
    """From the peers, in the mean of a trip to the experts and one back."""
    peers = config.mesh.expert
    routed = routed_rows(config.model)
    gathered = gathered_rows(config)
    return ((peers * routed + gathered) / 2 if gathered else routed) * (1 - 1 / peers)


def plain_experts(model: ModelConfig) -> int:
    """The MLPs beside the stack, through which every token goes, counted in experts."""
    return model.moe.shared_experts + model.moe.reserved_expert


def uses_reference(config: Config, platform: str, capability: float) -> bool:
    """Whether the grouped matmul is the plain one, which works on copies of padded tiles."""
    return is_dropless(config.model) and choose_grouped_matmul(config, platform, capability) == "reference"


def reference_scratch(config: Config) -> float:
    """The values of one matrix of each of a device's experts, which the plain grouped matmul copies and sums in."""
    model = config.model
    return model.moe.experts / config.mesh.expert * model.width * expert_width(model) / config.mesh.tensor
