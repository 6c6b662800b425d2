"""A device's peak memory, by formula."""

import math

from jaxlm.config.devices import micro_batch, passes
from jaxlm.config.schema import Config
from jaxlm.model.transformer import specs_of
from jaxlm.objectives.causal_lm import loss_chunk
from jaxlm.ops.attention import choose_kernel
from jaxlm.parallel.axes import padded_shape, place

MOMENTS = {"adamw": 2, "sgd": 0}
KERNEL_SCRATCH = 2**25  # what the compiler sets aside on a GPU even for the smallest model


def memory_parts(config: Config, platform: str) -> dict[str, int]:
    """Bytes on each device at the peak, which comes as the backward pass begins."""
    model, mesh = config.model, config.mesh
    item = 4 if config.precision.compute == "float32" else 2
    specs = specs_of(model).values()
    stored = sum(math.prod(spec.shape) // place(spec.shape, spec.axes, mesh).shards for spec in specs)
    whole = sum(math.prod(padded_shape(spec.shape, spec.axes, mesh)) for spec in specs) // mesh.tensor
    accumulator = 0 if passes(config) == 1 else 4 * (stored if mesh.zero == 2 else whole)

    tokens = micro_batch(config) * config.data.seq_len
    vocab = padded_shape((model.vocab_size,), ("vocab",), mesh)[0] // mesh.tensor
    chunk = min(loss_chunk(config, platform), tokens)
    in_flight = item * tokens * activations(config, platform) + 2 * item * chunk * vocab + 4 * vocab * model.width
    return {
        "weights": 4 * stored,
        "optimizer": 4 * stored * MOMENTS[config.optimizer.name],
        "compute_weights": item * whole,
        "gradient_accumulator": accumulator,
        # A pass's gradients take the room that its activations leave.
        "activations_and_gradients": max(in_flight, item * whole),
        "kernel_scratch": KERNEL_SCRATCH if platform == "gpu" else 0,
    }


def activations(config: Config, platform: str) -> int:
    """Values that the backward pass keeps for each token."""
    model, tensor = config.model, config.mesh.tensor
    q, kv = model.heads * model.head_dim // tensor, model.kv_heads * model.head_dim // tensor
    mlp = model.mlp_width // tensor
    products = 2 * model.width + 2 * q + 2 * kv + (1 + model.gated_mlp) * mlp
    layer = products + 2 * model.width + mlp + (q + kv) * model.qk_norm
    if choose_kernel(model, config.precision.compute, platform) == "reference":
        layer += 3 * config.data.seq_len * model.heads // tensor
    kept = {"none": layer, "selective": products, "full": model.width}[config.train.remat]
    return model.layers * kept + (layer if config.train.remat != "none" else 0) + 3 * model.width


def memory_bytes(config: Config, platform: str) -> int:
    return sum(memory_parts(config, platform).values())
