"""A device's peak memory, by formula."""

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import jax

from jaxlm.config.devices import accumulation_steps, micro_batch
from jaxlm.config.distill import teacher_config
from jaxlm.config.layer_kinds import block_count
from jaxlm.config.layouts import slots
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, MeshConfig
from jaxlm.forward.build import Architecture, architecture_of, specs_of
from jaxlm.model.params import ParamSpec
from jaxlm.ops.attention.kernels import HOPPER, choose_kernel
from jaxlm.ops.attention.workspace import attention_workspace
from jaxlm.ops.cross_entropy import loss_chunk
from jaxlm.optim.optimizer import Optimizer
from jaxlm.optim.state import is_offloadable, mirrored_weight
from jaxlm.parallel.axes import axis_sizes, padded_shape, place
from jaxlm.parallel.compiler import is_deterministic
from jaxlm.plan.activations import STREAM_GRADIENTS, backward_bytes, item_bytes, kept_bytes, micro_batch_tokens
from jaxlm.plan.experts import gathered_rows, reference_scratch, uses_reference
from jaxlm.plan.hardware import Hardware
from jaxlm.plan.size import has_frozen_head

KERNEL_SCRATCH = 2**25  # what the compiler sets aside on a GPU even for the smallest model
LAYERS_GATHERED = 3  # under ZeRO-3: one in use, the next, and a gradient on its way out


class Sizes(NamedTuple):
    """Numbers of parameters on one device."""

    stored: int
    shard: int  # of its stages' weights, as ZeRO splits them
    whole: int  # the same, gathered
    largest_layer: int  # gathered
    mtp: int  # the blocks of multi-token prediction, gathered


Arrays = tuple[tuple[tuple[int, ...], tuple[str, ...]], ...]  # each one's shape and logical axes
Kind = Literal["all", "kept", "frozen", "copied"]
KINDS: dict[Kind, Callable[[ParamSpec], object]] = {
    "all": lambda spec: True,
    "kept": lambda spec: not spec.origin,  # in fp32, and in checkpoints
    "frozen": lambda spec: spec.origin,
    "copied": lambda spec: not (spec.origin or spec.adapts),  # for a reference
}


@functools.lru_cache(maxsize=8)
def distinct_blocks(architecture: Architecture, kind: Kind) -> dict[Arrays, set[int | None]]:
    """The numbers of the blocks that have each set of arrays. None stands for what is outside all blocks."""
    arrays = collections.defaultdict(list)
    for spec in filter(KINDS[kind], architecture.specs.values()):
        arrays[spec.layer].append((spec.shape, spec.axes))
    blocks = collections.defaultdict(set)
    for block, own in arrays.items():
        blocks[tuple(own)].add(block)
    return blocks


def sizes_of(arrays: Arrays, mesh: MeshConfig) -> tuple[float, float, float]:
    """Stored, as ZeRO splits them, and gathered."""
    stored = shard = whole = 0.0
    for shape, axes in arrays:
        stored += math.prod(shape) / place(shape, axes, mesh).shards
        padded = padded_shape(shape, axes, mesh)
        placement = place(padded, axes, mesh)
        part = math.prod(padded) / placement.shards * (mesh.pipeline if placement.is_staged else 1)
        shard += part
        whole += part * math.prod(axis_sizes(mesh)[axis] for axis in placement.zero_axes)
    return stored, shard, whole


@functools.lru_cache(maxsize=64)
def _sizes(architecture: Architecture, mesh: MeshConfig, own_layers: frozenset[int], kind: Kind) -> Sizes:
    model = architecture.config.model
    mtp_blocks = set(range(model.layers, block_count(model)))
    stored = shard = whole = largest_layer = mtp = 0.0
    for arrays, blocks in distinct_blocks(architecture, kind).items():
        each_stored, each_shard, each_whole = sizes_of(arrays, mesh)
        held = len(blocks & {None, *own_layers, *mtp_blocks})
        stored += len(blocks) * each_stored
        shard += held * each_shard
        whole += held * each_whole
        largest_layer = max(largest_layer, each_whole * bool(blocks & own_layers))
        mtp += len(blocks & mtp_blocks) * each_whole
    return Sizes(*map(round, (stored, shard, whole, largest_layer, mtp)))


def local_sizes(config: Config, kind: Kind = "all") -> Sizes:
    own_layers = frozenset(layer for _, units in slots(config) for layer in next(filter(None, units)).layers)
    return _sizes(architecture_of(config), config.mesh, own_layers, kind)


def frozen_sizes(config: Config) -> list[Sizes]:
    """Of LoRA's base, a reference and a teacher, as far as the run has them. They are stored in the compute type."""
    sizes = [local_sizes(config, "frozen")]
    sizes += [local_sizes(config, "copied")] if objective_spec(config).has_reference else []
    return sizes + ([local_sizes(teacher_config(config))] if config.teacher else [])


def frozen_copies(config: Config) -> int:
    """They need no cast, so a step copies them only to gather or to stack them."""
    if config.mesh.zero == 3:  # the model's own layers are counted with the rest
        return LAYERS_GATHERED * local_sizes(teacher_config(config)).largest_layer if config.teacher else 0
    is_split = config.mesh.pipeline > 1 or (
        config.mesh.zero and config.mesh.data * config.mesh.expert * config.mesh.context > 1
    )
    return sum(sizes.whole for sizes in frozen_sizes(config)) if is_split or config.model.scan_layers else 0


@functools.lru_cache(maxsize=8)
def optimizer_arrays(config: Config) -> collections.Counter[tuple[tuple[int, ...], tuple[str, ...] | None]]:
    """The bytes of the optimizer's state, by shape and logical axes. None: replicated. Scalars are left out."""
    optimizer = Optimizer(config, specs_of(config))
    shapes = {name: spec.shape for name, spec in optimizer.specs.items()}
    arrays: collections.Counter[tuple[tuple[int, ...], tuple[str, ...] | None]] = collections.Counter()
    for path, x in jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, optimizer.abstract_weights())):
        if is_offloadable(x):
            name = mirrored_weight(path, x, shapes)
            arrays[x.shape, None if name is None else optimizer.specs[name].axes] += x.size * x.dtype.itemsize
    return arrays


def optimizer_bytes(config: Config) -> int:
    """For one device."""
    # A search tries many layouts, and none of them changes the state's shapes.
    train = replace(config.train, micro_batch=None, remat="none")
    arrays = optimizer_arrays(replace(config, mesh=MeshConfig(), train=train))
    return sum(
        size if axes is None else size // place(shape, axes, config.mesh).shards
        for (shape, axes), size in arrays.items()
    )


def head_rows(config: Config) -> int:
    return padded_shape((config.model.vocab_size or 0,), ("vocab",), config.mesh)[0] // config.mesh.tensor


def logits_bytes(config: Config, platform: str) -> int:
    """With their gradient."""
    item = item_bytes(config)
    tokens = micro_batch_tokens(config)
    if objective_spec(config).is_decoder:
        in_fp32 = objective_spec(config).has_reference + 2 * bool(config.teacher)  # the plain loss makes none
        return (2 * item + 4 * in_fp32) * min(loss_chunk(config, platform), tokens) * head_rows(config)
    return round(
        (4 + item) * tokens * config.mesh.context * objective_spec(config).logits_share(config) * head_rows(config)
    )


def grouped_matmul_bytes(config: Config, platform: str, capability: float) -> int:
    """The plain one sums a weight's gradient in fp32, from a batch of products as large."""
    return round(2 * 4 * reference_scratch(config)) if uses_reference(config, platform, capability) else 0


def micro_batch_bytes(config: Config, platform: str, capability: float) -> int:
    """Activations and gradients at the fullest of three moments: the loss, the first layer back, and the last."""
    model = config.model
    mesh = config.mesh
    sizes = local_sizes(config, "kept")
    kept = kept_bytes(config, platform)  # offloaded ones too: XLA may put off their copies until the backward pass
    head_gradient = 4 * head_rows(config) * model.width * objective_spec(config).is_decoder * (1 + model.mtp.depth)
    head_gradient *= not has_frozen_head(config)
    backward = backward_bytes(config, platform) + grouped_matmul_bytes(config, platform, capability)
    backward += round(item_bytes(config) * micro_batch_tokens(config) * gathered_rows(config) * model.width)
    backward *= len(objective_spec(config).sequence_lengths(config)) if objective_spec(config).is_decoder else 1
    streams = STREAM_GRADIENTS * item_bytes(config) * micro_batch_tokens(config) * model.width
    at_loss = kept + logits_bytes(config, platform) + head_gradient + streams
    at_first_layer = kept + head_gradient + backward
    if mesh.pipeline > 1:  # each unit's gradients go straight to the accumulator
        return max(at_loss, kept + backward, item_bytes(config) * sizes.shard)
    gradients = item_bytes(config) * (sizes.shard if mesh.zero == 3 else sizes.whole)
    if model.scan_layers:  # the loop has its own stacks of the weights and of their gradients
        return max(at_loss + gradients, at_first_layer + 2 * gradients)
    if accumulation_steps(config) > 1 and mesh.zero < 2 and config.train.remat == "none":
        return max(at_loss, at_first_layer, gradients)  # each is added as it is made; only the sums' cast is whole
    return max(at_loss, at_first_layer, kept // model.layers + gradients + backward)


def workspace_bytes(config: Config, platform: str, capability: float) -> int:
    """cuDNN's, for one call of attention. Under context parallelism a device has whole rows, and fewer heads."""
    if not uses_cudnn(config, platform, capability):
        return 0
    heads = config.model.heads // (config.mesh.tensor * config.mesh.context)
    return attention_workspace(config, micro_batch(config), config.data.seq_len, heads)


def document_mask_bytes(config: Config, platform: str, capability: float) -> int:
    """Where cuDNN cannot take packed rows, all layers share one dense mask."""
    can_pack = capability >= HOPPER and not is_deterministic(config.compiler)
    if can_pack or not (config.data.isolate_documents and uses_cudnn(config, platform, capability)):
        return 0
    return item_bytes(config) * micro_batch(config) * config.data.seq_len**2


def uses_cudnn(config: Config, platform: str, capability: float) -> bool:
    return choose_kernel(config.model, config.precision.compute, platform, capability) == "cudnn"


def memory_parts(config: Config, platform: str, capability: float = HOPPER) -> dict[str, int]:
    """Bytes on each device at the peak."""
    mesh = config.mesh
    sizes = local_sizes(config)
    accumulates = accumulation_steps(config) > 1 or mesh.pipeline > 1
    head = head_rows(config) * config.model.width
    gathered = max(LAYERS_GATHERED * sizes.largest_layer, head + sizes.largest_layer)
    if config.model.mtp.depth:  # its blocks are gathered with the head, and it needs the embedding again
        gathered += sizes.mtp + head
    sizes = local_sizes(config, "kept")
    copies = frozen_copies(config) + (sizes.shard + gathered if mesh.zero == 3 else sizes.whole)
    frozen = item_bytes(config) * sum(each.stored for each in frozen_sizes(config))
    return {
        "weights": 4 * sizes.stored,
        **({"frozen_weights": frozen} if frozen else {}),
        "optimizer": 0 if config.train.offload_optimizer else optimizer_bytes(config),
        "compute_weights": item_bytes(config) * copies,
        "gradient_accumulator": 4 * (sizes.shard if mesh.zero >= 2 else sizes.whole) * accumulates,
        "activations_and_gradients": micro_batch_bytes(config, platform, capability),
        "document_mask": document_mask_bytes(config, platform, capability),
        "kernel_scratch": KERNEL_SCRATCH if platform == "gpu" else 0,
        "attention_workspace": workspace_bytes(config, platform, capability),
    }


def memory_on_host(config: Config, platform: str) -> dict[str, int]:
    train = config.train
    return {
        "optimizer": optimizer_bytes(config) if train.offload_optimizer else 0,
        "activations": kept_bytes(config, platform) if train.offload_activations else 0,
    }


def memory_bytes(config: Config, platform: str, capability: float = HOPPER) -> int:
    return sum(memory_parts(config, platform, capability).values())


def estimated_peak(config: Config, hardware: Hardware) -> int:
    return memory_bytes(config, hardware.platform, hardware.capability)
