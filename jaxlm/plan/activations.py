"""The bytes that a micro-batch's activations take on one device, as XLA's buffer assignment shows them."""

import functools
from collections.abc import Callable

import jax

from jaxlm.config.attention import BIASED_POSITIONS
from jaxlm.config.devices import accumulation_steps, micro_batch
from jaxlm.config.layer_kinds import is_sparse
from jaxlm.config.layouts import held_micro_batches, slots
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.model.recompute import policy
from jaxlm.ops.activation import activate
from jaxlm.ops.attention.biased import CHUNK
from jaxlm.ops.attention.kernels import choose_kernel
from jaxlm.ops.experts.exchange import buffer_rows
from jaxlm.ops.norm import layer_norm, rms_norm
from jaxlm.parallel.compiler import is_deterministic
from jaxlm.plan.size import expert_rows, through_blocks

# Arrays that are alive in a layer's backward pass, beside those that the forward pass left.
STREAM_GRADIENTS = 3
GATHERED_STREAMS = 6  # under sequence parallelism: each branch's input, and the gradients at both of its ends
EXPERT_BUFFERS = {"capacity": 2, "dropless": 5}  # each side of the all-to-alls, and the loop's sum over tiles


def saved_bytes(function: Callable[..., jax.Array], inputs: int, dtype: str, in_checkpoint: bool) -> int:
    """What JAX keeps for the gradient of a function of rows, for each element of a row."""
    shape = (2, 8)
    if in_checkpoint:
        function = jax.checkpoint(function, policy=policy("none", offloads=False))
    pull_back = jax.eval_shape(lambda *x: jax.vjp(function, *x)[1], *[jax.ShapeDtypeStruct(shape, dtype)] * inputs)
    return sum(x.dtype.itemsize for x in jax.tree.leaves(pull_back) if x.shape == shape)


@functools.cache
def saved_by_activation(name: str, gated: bool, dtype: str, in_checkpoint: bool) -> int:
    return saved_bytes(functools.partial(activate, name), 1 + gated, dtype, in_checkpoint)


@functools.cache
def saved_by_norm(kind: str, dtype: str, in_checkpoint: bool) -> int:
    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return rms_norm(x, gain[0], 1.0) if kind == "rms" else layer_norm(x, gain[0], 0.0, 1.0)

    return saved_bytes(norm, 2, dtype, in_checkpoint)


def item_bytes(config: Config) -> int:
    return 4 if config.precision.compute == "float32" else 2


def micro_batch_tokens(config: Config) -> int:
    return micro_batch(config) * config.data.seq_len // config.mesh.context


def sequence_parallel(config: Config) -> bool:
    return config.mesh.sequence_parallel and config.mesh.tensor > 1


def runs_in_loop(config: Config) -> bool:
    """Whether the layers' activations are kept in stacks, which a compiled loop fills and reads."""
    return config.mesh.pipeline > 1 or config.model.scan_layers


def stream_width(config: Config) -> float:
    return config.model.width / (config.mesh.tensor if sequence_parallel(config) else 1)


def mlp_width(config: Config, layer: int) -> float:
    """The hidden values for each token. Dropless experts keep none: their backward pass makes each tile again."""
    model = config.model
    if not is_sparse(model, layer):
        return model.mlp_width / config.mesh.tensor
    rows = expert_rows(model) if model.moe.capacity_factor else model.moe.reserved_expert
    return rows * model.mlp_width / config.mesh.tensor


def expert_buffer(config: Config) -> float:
    """The values, for each token, of the buffer in which tokens travel to their experts."""
    model = config.model
    peers = config.mesh.expert
    if model.moe.capacity_factor:
        return model.width * model.moe.top_k * model.moe.capacity_factor
    return model.width * buffer_rows(1, model.moe.top_k, model.moe.experts, peers)


def matmul_outputs(config: Config, layer: int) -> float:
    """Bytes for each token of what selective recomputation keeps: the matmuls' and attention's results."""
    model = config.model
    heads = (model.heads + model.kv_heads) * model.head_dim / config.mesh.tensor
    values = 2 * stream_width(config) + 2 * heads + (1 + model.gated_mlp) * mlp_width(config, layer)
    return item_bytes(config) * values


def packed_statistics(config: Config, platform: str) -> float:
    """Bytes for each token of a layer's softmax sums. Packed, cuDNN keeps a whole row of them for each document."""
    model = config.model
    is_packed = config.data.isolate_documents and not is_deterministic(config.compiler)
    if not is_packed or choose_kernel(model, config.precision.compute, platform) != "cudnn":
        return 0
    return 4 * model.documents_per_row * model.heads / config.mesh.tensor


def whole_layer(config: Config, layer: int, platform: str) -> float:
    """Bytes for each token of all that the layer's backward pass reads, where XLA is free to fuse."""
    model = config.model
    tensor = config.mesh.tensor
    queries = model.heads * model.head_dim / tensor
    keys = model.kv_heads * model.head_dim / tensor
    values = 2 * stream_width(config) + mlp_width(config, layer) + (queries + keys) * model.qk_norm
    if is_sparse(model, layer):
        values += 2 * expert_buffer(config)
    if not objective_spec(config).is_decoder:  # attention's result, again with its padding zeroed
        values += queries
    if choose_kernel(model, config.precision.compute, platform) == "reference":
        values += 3 * config.data.seq_len * model.heads / tensor
    dropout_masks = 2 * stream_width(config) * bool(model.residual_dropout)
    return matmul_outputs(config, layer) + item_bytes(config) * values + dropout_masks


def unfused_residuals(config: Config, layer: int) -> float:
    """Bytes for each token beyond `whole_layer`, where a checkpoint or a loop stands between the two passes.

    XLA cannot fuse across those, so it stores each fp32 intermediate that JAX has saved.
    """
    model = config.model
    mesh = config.mesh
    item = item_bytes(config)
    in_checkpoint = mesh.zero == 3 or sequence_parallel(config)
    if not (in_checkpoint or runs_in_loop(config)):
        return 0
    compute = config.precision.compute
    normed = 2 * (1 + model.branch_norm) * stream_width(config)
    normed += model.qk_norm * (model.heads + model.kv_heads) * model.head_dim / mesh.tensor
    in_norms = normed * (saved_by_norm(model.norm, compute, in_checkpoint) - item)
    saved = saved_by_activation(model.activation, model.gated_mlp, compute, in_checkpoint)
    in_activation = mlp_width(config, layer) * (saved - item * (1 + model.gated_mlp))
    in_dropout = 2 * stream_width(config) * 3 * bool(model.residual_dropout)  # each mask in fp32, and not as bytes
    transposed = item * model.heads * model.head_dim / mesh.tensor * runs_in_loop(config)  # attention's result
    return in_norms + in_activation + in_dropout + transposed


def kept_bytes(config: Config, platform: str) -> int:
    """What the forward passes leave for the backward passes."""

    def kept(layers: range, remat: str) -> float:
        if remat == "full":
            return item_bytes(config) * stream_width(config)
        statistics = len(layers) * packed_statistics(config, platform)
        if remat == "selective":
            return statistics + sum(matmul_outputs(config, i) for i in layers)
        return statistics + sum(whole_layer(config, i, platform) + unfused_residuals(config, i) for i in layers)

    total = 0.0
    for stage, units in slots(config):
        held = min(held_micro_batches(config.mesh, stage), accumulation_steps(config))
        total += held * kept(*next(filter(None, units)))
    return round(total * micro_batch_tokens(config) * through_blocks(config))


def layer_gradients(config: Config, layer: int) -> float:
    """Bytes for each token of the gradients that are alive together in a layer's backward pass."""
    model = config.model
    values = STREAM_GRADIENTS * stream_width(config) + GATHERED_STREAMS * model.width * sequence_parallel(config)
    values += 3 * mlp_width(config, layer)  # of the activation's result and two inputs, or of one input in fp32
    if is_sparse(model, layer):
        values += EXPERT_BUFFERS["capacity" if model.moe.capacity_factor else "dropless"] * expert_buffer(config)
    return item_bytes(config) * values


def backward_bytes(config: Config, platform: str) -> int:
    """What the backward pass of one unit of layers has in use, beside what was kept."""
    model = config.model
    mesh = config.mesh

    def in_use(layers: range, remat: str) -> float:
        gradients = max(layer_gradients(config, i) for i in layers)
        matmuls = sum(matmul_outputs(config, i) for i in layers)
        if remat == "none":
            return gradients + matmuls * runs_in_loop(config)  # copied out of their stacks
        recomputed = sum(whole_layer(config, i, platform) for i in layers)
        is_at_hand = remat == "selective" and not runs_in_loop(config)
        return gradients + recomputed - matmuls * is_at_hand

    tokens = micro_batch_tokens(config)
    total = tokens * max(in_use(*next(filter(None, units))) for _, units in slots(config))
    if model.positions in BIASED_POSITIONS:  # a chunk's scores, with their bias and their gradients
        total += 16 * micro_batch(config) * model.heads // mesh.tensor * min(CHUNK, tokens) * config.data.seq_len
    return round(total)
