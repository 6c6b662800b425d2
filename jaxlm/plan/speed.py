"""Estimates a step's time by formula. It ranks layouts and sizes a budget. docs/performance.md has its assumptions."""

import math

from jaxlm.base.errors import divisors, either
from jaxlm.config.attention import BIASED_POSITIONS
from jaxlm.config.devices import accumulation_steps
from jaxlm.config.layer_kinds import block_count
from jaxlm.config.layouts import bubble, device_count, stages
from jaxlm.config.moe import expert_width, sparse_blocks
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, MeshConfig
from jaxlm.forward.build import architecture_of
from jaxlm.ops.attention.kernels import choose_kernel, cudnn_obstacle
from jaxlm.ops.grouped.reference import TILES_PER_GROUP
from jaxlm.ops.grouped.tiles import HEIGHT
from jaxlm.parallel.axes import CONTEXT, COPY, DATA, EXPERT, PIPELINE, TENSOR, axis_sizes
from jaxlm.plan.activations import micro_batch_tokens
from jaxlm.plan.experts import held_rows, plain_experts, received_rows, routed_rows, uses_reference
from jaxlm.plan.hardware import Hardware
from jaxlm.plan.memory import local_sizes, memory_on_host
from jaxlm.plan.size import attention_flops, flops_per_token, head_flops, matrix_sizes, through_blocks

# Shares of the data sheet's peaks that kernels are assumed to reach.
MATMUL_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.7, 0.45, 0.84
GROUPED_SHARE = 0.5
FP32_SLOWDOWN = 15  # without tensor cores
HALF_SPEED_TOKENS = 256  # a pass this short would leave half of the GPU idle
HIDDEN_SHARE = 0.5  # of the replicas' communication, behind computation
FP8_SPEED_UP = 1.3  # of the matmuls, net of the conversions
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def time_parts(config: Config, hardware: Hardware, kernel: str | None = None) -> dict[str, float]:
    """Seconds in one step."""
    assert hardware.peak_flops and hardware.bandwidth
    model = config.model
    mesh = config.mesh
    count = accumulation_steps(config)
    item = ITEM_BYTES[config.precision.compute]
    tokens = micro_batch_tokens(config) * count / mesh.pipeline
    sizes = local_sizes(config)  # as if through all the layers
    peak = hardware.peak_flops / (FP32_SLOWDOWN if item == 4 else 1)
    peak /= 1 + HALF_SPEED_TOKENS / micro_batch_tokens(config)
    units = [unit for stage in stages(config) for unit in stage]
    redone = {
        kind: sum(len(u.layers) for u in units if u.remat == kind) / model.layers for kind in ("selective", "full")
    }

    attention: float = attention_flops(config)
    head = head_flops(config)
    sparse = len(sparse_blocks(model))
    blocks = block_count(model)
    matmuls = flops_per_token(config) - attention - head + sparse * extra_expert_flops(config, hardware)
    matmuls = (
        matmuls * (1 + redone["full"] / 3) / (FP8_SPEED_UP if config.precision.fp8 and hardware.has_fp8 else 1) + head
    )
    attention *= (7 + 2 * redone["full"]) / 6  # its backward pass makes the scores again

    # Values read and written for each token between the matmuls, as counted in the compiled step.
    q_and_k = (model.heads + model.kv_heads) * model.head_dim
    mlp = model.mlp_width * (1 - sparse / blocks)
    layer = 22 * model.width / (mesh.tensor if mesh.sequence_parallel else 1)
    if sparse:
        mlp += (held_rows(config) + plain_experts(model)) * expert_width(model) * sparse / blocks
        layer += passes_over_rows(config) * model.width * sparse / blocks
    layer += ((8 if model.gated_mlp else 5) * mlp + (9 if model.qk_norm else 4) * q_and_k) / mesh.tensor
    kernel = kernel or choose_kernel(model, config.precision.compute, hardware.platform, hardware.capability)
    if kernel != "cudnn":
        layer += 12 * config.data.seq_len * model.heads / mesh.tensor  # the scores pass through memory
        layer += 24 * config.data.seq_len * model.heads / mesh.tensor * (model.positions in BIASED_POSITIONS)  # in full
    layer *= 1 + 0.4 * sum(redone.values()) + (mesh.pipeline > 1) * (1 - redone["full"])  # in and out of the rings
    values = blocks * layer * through_blocks(config)
    logits = (1 + model.mtp.depth) * (model.vocab_size or 0) * objective_spec(config).logits_share(config)
    values += 3 * logits / mesh.tensor
    kept = local_sizes(config, "kept")  # frozen weights have no gradients
    accumulated = (kept.shard if mesh.zero >= 2 else kept.whole) * count * (count > 1)
    moved = item * tokens * values + 10 * accumulated + 34 * kept.stored

    # Bytes that a device sends, by the axis whose links they take.
    reduced_item = ITEM_BYTES[config.precision.reduce]
    stream = item * tokens * model.width
    rounds = 4 + redone["full"]
    gathers = (0, 1, 1, 2 * count)[mesh.zero]
    reductions = count if mesh.zero >= 2 else 1
    copies = (
        mesh.data // mesh.zero_group
        if mesh.zero_group
        else 1
        if mesh.zero
        else device_count(mesh) // mesh.tensor // mesh.pipeline
    )
    gathered = (sizes.whole - sizes.shard) * item * gathers
    reduced = (kept.whole - kept.shard) * reduced_item * reductions
    sent = {
        DATA: (gathered + reduced) * (1 - HIDDEN_SHARE),
        COPY: 2 * reduced_item * kept.shard * (1 - 1 / copies) * (1 - HIDDEN_SHARE),
        TENSOR: 2 * rounds * blocks * stream * (1 - 1 / mesh.tensor),
        CONTEXT: rounds * blocks * item * tokens * q_and_k / mesh.tensor * (1 - 1 / mesh.context),
        EXPERT: (4 + sum(redone.values())) * sparse * stream * received_rows(config),
        PIPELINE: (2 * stream * mesh.pipeline * mesh.virtual_stages + (item + 4) * sizes.shard) * (mesh.pipeline > 1),
    }
    offloaded = memory_on_host(config, hardware.platform)
    parts = {
        "products": tokens * matmuls / mesh.tensor / (peak * MATMUL_SHARE),
        "attention": tokens * attention / mesh.tensor / (peak * ATTENTION_SHARE),
        "other_kernels": moved / (hardware.bandwidth * BANDWIDTH_SHARE),
        "communication": sum(size / bus_bandwidth(mesh, axis, hardware) for axis, size in sent.items()),
        "offload": 2 * (offloaded["optimizer"] + offloaded["activations"] * count) / hardware.to_host,
    }
    idle = bubble(config, count) if mesh.pipeline > 1 else 0
    # The last stage has the head to itself, with any blocks of multi-token prediction, and the others wait for it.
    last_stage = head + 6 * matrix_sizes(architecture_of(config))["head"]
    waits = sum(parts.values()) * idle / (1 - idle)
    waits += tokens * (mesh.pipeline - 1) * last_stage / mesh.tensor / (peak * MATMUL_SHARE)
    return {
        name: seconds
        for name, seconds in (parts | {"pipeline_bubble": waits}).items()
        if seconds or name == "communication"
    }


def extra_expert_flops(config: Config, hardware: Hardware) -> float:
    """For each token of a sparse layer: as many FLOPs of dense matmuls as take the time of all but its k experts'."""
    model = config.model
    moe = model.moe
    if not moe.experts:
        return 0
    rows = routed_rows(model)
    if uses_reference(config, hardware.platform, hardware.capability):  # it multiplies the whole buffer, and padding
        rows = held_rows(config) * (1 + 1 / TILES_PER_GROUP)
    elif not moe.capacity_factor:  # an expert's last tile is half empty on average
        rows += moe.experts / config.mesh.expert * HEIGHT / 2 / micro_batch_tokens(config)
    rows *= 1 if moe.capacity_factor else MATMUL_SHARE / GROUPED_SHARE
    return 6 * (rows + moe.reserved_expert - moe.top_k) * (2 + model.gated_mlp) * model.width * expert_width(model)


def passes_over_rows(config: Config) -> float:
    """The rows that a sparse layer writes and reads for each token, outside its matmuls."""
    routed = routed_rows(config.model)
    if config.mesh.expert == 1:
        return 5 * routed  # each pass spreads the tokens and collects them, and there are two gradients to collect
    return 6 * routed + 5 * held_rows(config)  # buffers are also zeroed, and those gradients are added in a pass apart


def bus_bandwidth(mesh: MeshConfig, axis: str, hardware: Hardware) -> float:
    """Of a collective along that axis."""
    sizes = axis_sizes(mesh)
    span = math.prod(list(sizes.values())[list(sizes).index(axis) :])
    return hardware.inside_host if hardware.keeps_in_host(span, device_count(mesh)) else hardware.between_hosts


def step_seconds(config: Config, hardware: Hardware, kernel: str | None = None) -> float:
    return sum(time_parts(config, hardware, kernel).values())


def speed_warnings(config: Config, hardware: Hardware) -> list[str]:
    warnings = attention_warnings(config, hardware)
    if config.precision.fp8 and not hardware.has_fp8:
        warnings.append(f"FP8 is emulated on the {hardware.name}: the numbers are the same, and the step is slower.")
    if config.mesh.pipeline > 1 and (idle := bubble(config, accumulation_steps(config))) > 0.25:
        warnings.append(
            f"The pipeline waits for {idle:.0%} of each step. Lower train.micro_batch, raise mesh.virtual_stages or "
            "train.global_batch, or even out the stages."
        )
    if not hardware.keeps_in_host(config.mesh.tensor, device_count(config.mesh)):
        warnings.append(
            f"mesh.tensor ({config.mesh.tensor}) does not divide a host's {hardware.gpus_per_host} GPUs, so a run "
            f"would be refused. Set it to {either(divisors(hardware.gpus_per_host))}, or give --gpus_per_host."
        )
    if config.mesh.sequence_parallel and config.mesh.tensor == 1:
        warnings.append("mesh.sequence_parallel splits nothing, since mesh.tensor is 1.")
    return warnings


def attention_warnings(config: Config, hardware: Hardware) -> list[str]:
    obstacle = cudnn_obstacle(config.model, config.precision.compute, hardware.platform, hardware.capability)
    if hardware.platform != "gpu" or config.model.attention != "auto" or not obstacle:
        return []
    cost = "Its scores then pass through memory, which slows the step"
    if hardware.peak_flops:
        cost += f" by an estimated {step_seconds(config, hardware) / step_seconds(config, hardware, 'cudnn') - 1:.0%}"
    return [f"Attention falls back from cuDNN to blocks, since {obstacle}. {cost}."]
