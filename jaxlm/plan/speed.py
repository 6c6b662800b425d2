"""Estimates a step's time by formula. It ranks layouts and sizes a budget; it has not been checked on a GPU."""

from jaxlm.config.devices import micro_batch, passes
from jaxlm.config.schema import Config
from jaxlm.ops.attention import choose_kernel, cudnn_obstacle
from jaxlm.plan.hardware import HOST_DEVICES, Hardware
from jaxlm.plan.size import attention_flops, count_parameters, flops_per_token

# Shares of the data sheet's peaks that kernels are assumed to reach.
PRODUCT_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.7, 0.45, 0.84
FP32_SLOWDOWN = 15  # without tensor cores
HALF_SPEED_TOKENS = 256  # a pass this short would leave half of the GPU idle
# Bus bandwidth of a collective in bytes per second: NVLink, and one 400 Gb/s card for each GPU between hosts.
INSIDE_HOST, BETWEEN_HOSTS = 360e9, 180e9
HIDDEN_SHARE = 0.5  # of the replicas' communication, behind computation
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def time_parts(config: Config, hardware: Hardware, kernel: str | None = None) -> dict[str, float]:
    """Seconds in one step."""
    assert hardware.peak_flops and hardware.bandwidth
    model, mesh, remat = config.model, config.mesh, config.train.remat
    item, pass_tokens = ITEM_BYTES[config.precision.compute], micro_batch(config) * config.data.seq_len
    tokens, weights = pass_tokens * passes(config), count_parameters(model) / mesh.tensor
    peak = hardware.peak_flops / (FP32_SLOWDOWN if item == 4 else 1) / (1 + HALF_SPEED_TOKENS / pass_tokens)

    attention: float = attention_flops(model, config.data.seq_len)
    products, head = flops_per_token(model, config.data.seq_len) - attention, 6 * model.vocab_size * model.width
    products += (products - head) / 3 * (remat == "full")
    attention *= (7 + 2 * (remat == "full")) / 6  # its backward pass makes the scores again

    # Values read and written for each token between the products, as counted in the compiled step.
    q_and_k = (model.heads + model.kv_heads) * model.head_dim
    layer = (
        22 * model.width
        + ((8 if model.gated_mlp else 5) * model.mlp_width + (9 if model.qk_norm else 4) * q_and_k) / mesh.tensor
    )
    if (kernel or choose_kernel(model, config.precision.compute, hardware.platform)) != "cudnn":
        layer += 12 * config.data.seq_len * model.heads / mesh.tensor  # the scores pass through memory
    values = model.layers * layer * (1 if remat == "none" else 1.4) + 3 * model.vocab_size / mesh.tensor
    accumulated = weights / (mesh.data if mesh.zero == 2 else 1) * passes(config) * (passes(config) > 1)
    moved = item * tokens * values + 10 * accumulated + 34 * weights / (mesh.data if mesh.zero else 1)

    reduced = ITEM_BYTES[config.precision.reduce] * (2, 1, passes(config))[mesh.zero]
    replicas = weights * (reduced + item * bool(mesh.zero)) * (1 - 1 / mesh.data) * (1 - HIDDEN_SHARE)
    tensor = (5 if remat == "full" else 4) * model.layers * 2 * item * tokens * model.width * (1 - 1 / mesh.tensor)
    return {
        "products": tokens * products / mesh.tensor / (peak * PRODUCT_SHARE),
        "attention": tokens * attention / mesh.tensor / (peak * ATTENTION_SHARE),
        "other_kernels": moved / (hardware.bandwidth * BANDWIDTH_SHARE),
        "communication": replicas / link(mesh.data * mesh.tensor) + tensor / link(mesh.tensor),
    }


def link(span: int) -> float:
    return INSIDE_HOST if span <= HOST_DEVICES else BETWEEN_HOSTS


def step_seconds(config: Config, hardware: Hardware, kernel: str | None = None) -> float:
    return sum(time_parts(config, hardware, kernel).values())


def speed_warnings(config: Config, hardware: Hardware) -> list[str]:
    obstacle = cudnn_obstacle(config.model, config.precision.compute, hardware.platform)
    if hardware.platform != "gpu" or config.model.attention != "auto" or not obstacle:
        return []
    cost = "Its scores then pass through memory, which slows the step"
    if hardware.peak_flops:
        cost += f" by an estimated {step_seconds(config, hardware) / step_seconds(config, hardware, 'cudnn') - 1:.0%}"
    return [f"Attention falls back from cuDNN to blocks, since {obstacle}. {cost}."]
