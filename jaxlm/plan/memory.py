"""A device's peak memory, by formula."""

import collections
import functools
import math
from typing import NamedTuple

from jaxlm.config.devices import micro_batch, passes
from jaxlm.config.layouts import held_micro_batches, slots
from jaxlm.config.model import BIASED_POSITIONS, is_sparse
from jaxlm.config.objectives import CAUSAL
from jaxlm.config.schema import Config, MeshConfig, ModelConfig
from jaxlm.model.params import ParamSpec
from jaxlm.model.transformer import specs_of
from jaxlm.objectives.causal_lm import loss_chunk
from jaxlm.ops.attention import choose_kernel
from jaxlm.ops.biased_attention import CHUNK
from jaxlm.parallel.axes import axis_sizes, padded_shape, place
from jaxlm.plan.size import count_parameters, expert_rows, through_blocks, through_vocabulary

KERNEL_SCRATCH = 2**25  # what the compiler sets aside on a GPU even for the smallest model
LAYERS_GATHERED = 3  # under ZeRO-3: one in use, the next, and a gradient on its way out


class Sizes(NamedTuple):
    """Numbers of parameters on one device."""

    stored: int
    shard: int  # of its stages' weights, as ZeRO splits them
    whole: int  # the same, gathered
    largest_layer: int  # gathered


@functools.lru_cache(maxsize=8)
def distinct_specs(model: ModelConfig) -> collections.Counter[tuple[bool, ParamSpec]]:
    return collections.Counter((name.startswith("layers."), spec) for name, spec in specs_of(model).items())


@functools.lru_cache(maxsize=64)
def _sizes(model: ModelConfig, mesh: MeshConfig, own_layers: int) -> Sizes:
    stored, shard, whole, layers = 0.0, 0.0, 0.0, 0.0
    for (is_layer, spec), count in distinct_specs(model).items():
        stored += count * math.prod(spec.shape) / place(spec.shape, spec.axes, mesh).shards
        shape = padded_shape(spec.shape, spec.axes, mesh)
        placement, share = place(shape, spec.axes, mesh), own_layers / model.layers if is_layer else 1
        part = count * math.prod(shape) / placement.shards * (mesh.pipeline if placement.is_staged else 1)
        gathered = part * math.prod(axis_sizes(mesh)[axis] for axis in placement.zero_axes)
        shard, whole, layers = shard + part * share, whole + gathered * share, layers + gathered * is_layer
    return Sizes(*map(round, (stored, shard, whole, layers / model.layers * model.moe.every)))


def local_sizes(config: Config) -> Sizes:
    own_layers = sum(len(next(filter(None, units)).layers) for _, units in slots(config))
    return _sizes(config.model, config.mesh, own_layers)


def moment_bytes(config: Config) -> float:
    """For each parameter."""
    optimizer, model = config.optimizer, config.model
    if optimizer.name == "sgd":
        return 4 * bool(optimizer.momentum)
    adam = (4 if optimizer.first_moment == "float32" else 2) + 4 + 4 * optimizer.amsgrad
    if optimizer.name != "muon":
        return adam
    own = sum(count * math.prod(spec.shape) for (is_layer, spec), count in distinct_specs(model).items() if is_layer)
    return adam + (4 - adam) * own / count_parameters(model)


def memory_parts(config: Config, platform: str) -> dict[str, int]:
    """Bytes on each device at the peak, which comes as the backward pass begins."""
    model, mesh, train, sizes = config.model, config.mesh, config.train, local_sizes(config)
    item, is_lazy = 4 if config.precision.compute == "float32" else 2, mesh.zero == 3
    accumulates = passes(config) > 1 or mesh.pipeline > 1

    tokens = micro_batch(config) * config.data.seq_len // mesh.context
    vocab = padded_shape((model.vocab_size or 0,), ("vocab",), mesh)[0] // mesh.tensor
    kept, working = activation_bytes(config, platform)
    if model.positions in BIASED_POSITIONS:  # a chunk's scores, with their bias and their gradients
        working += 16 * micro_batch(config) * model.heads // mesh.tensor * min(CHUNK, tokens) * config.data.seq_len
    in_flight = kept * (not train.offload_activations) + working
    if config.objective == CAUSAL:
        in_flight += 2 * item * min(loss_chunk(config, platform), tokens) * vocab + 4 * vocab * model.width
    else:
        in_flight += round((4 + item) * tokens * mesh.context * through_vocabulary(config) * vocab)
    gathered = (LAYERS_GATHERED * sizes.largest_layer + vocab * model.width) * is_lazy
    return {
        "weights": 4 * sizes.stored,
        "optimizer": round(sizes.stored * moment_bytes(config)) * (not train.offload_optimizer),
        "compute_weights": item * (sizes.shard + gathered if is_lazy else sizes.whole),
        "gradient_accumulator": 4 * (sizes.shard if mesh.zero >= 2 else sizes.whole) * accumulates,
        # A pass's gradients take the room that its activations leave.
        "activations_and_gradients": max(
            in_flight, item * (sizes.shard if is_lazy or mesh.pipeline > 1 else sizes.whole)
        ),
        "kernel_scratch": KERNEL_SCRATCH if platform == "gpu" else 0,
    }


def memory_on_host(config: Config, platform: str) -> dict[str, int]:
    train = config.train
    return {
        "optimizer": round(local_sizes(config).stored * moment_bytes(config)) if train.offload_optimizer else 0,
        "activations": activation_bytes(config, platform)[0] if train.offload_activations else 0,
    }


def activation_bytes(config: Config, platform: str) -> tuple[int, int]:
    """What is kept for the backward pass, and what is in use beside that."""
    model, mesh = config.model, config.mesh
    stream = model.width / (mesh.tensor if mesh.sequence_parallel else 1)
    q, kv = model.heads * model.head_dim / mesh.tensor, model.kv_heads * model.head_dim / mesh.tensor
    scores = 3 * config.data.seq_len * model.heads / mesh.tensor
    scores *= choose_kernel(model, config.precision.compute, platform) == "reference"

    def values(layer: int, remat: str) -> float:
        """For each token."""
        mlp, routed = model.mlp_width / mesh.tensor, 0.0
        if is_sparse(model, layer) and model.moe.capacity_factor:
            mlp, routed = mlp * expert_rows(model), 2 * model.width * expert_rows(model)
        elif is_sparse(model, layer):  # only the buffers are kept
            buffer = mesh.expert * min(model.moe.top_k, model.moe.experts // mesh.expert)
            mlp, routed = 0, model.width * (1.25 * buffer + model.moe.top_k)
        products = 2 * stream + 2 * q + 2 * kv + (1 + model.gated_mlp) * mlp
        return products + (2 * stream + mlp + (q + kv) * model.qk_norm + routed + scores) * (remat == "none")

    kept, working = 0.0, 0.0
    for stage, units in slots(config):
        layers, remat = next(filter(None, units))
        held = min(held_micro_batches(mesh, stage), passes(config))
        kept += held * (stream if remat == "full" else sum(values(i, remat) for i in layers))
        if remat != "none" or mesh.pipeline > 1:
            working = max(working, sum(values(i, "none") for i in layers))
    size = (
        (4 if config.precision.compute == "float32" else 2) * micro_batch(config) * config.data.seq_len / mesh.context
    )
    return round(size * kept * through_blocks(config)), round(size * (working + 3 * model.width))


def memory_bytes(config: Config, platform: str) -> int:
    return sum(memory_parts(config, platform).values())
