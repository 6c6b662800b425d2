"""The bytes that a micro-batch's activations take on one device, as XLA's buffer assignment shows them."""

import functools
from collections.abc import Callable

import jax

from jaxlm.config.attention import BIASED_POSITIONS, value_dim
from jaxlm.config.devices import accumulation_steps, micro_batch
from jaxlm.config.layer_kinds import is_sparse
from jaxlm.config.layouts import held_micro_batches, slots
from jaxlm.config.moe import expert_width
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.model.recompute import policy
from jaxlm.ops.activation import activate
from jaxlm.ops.attention.biased import CHUNK
from jaxlm.ops.attention.kernels import choose_kernel
from jaxlm.ops.norm import layer_norm, rms_norm
from jaxlm.parallel.compiler import is_deterministic
from jaxlm.plan.experts import held_rows, plain_experts
from jaxlm.plan.size import through_blocks

# Arrays that are alive in a layer's backward pass, beside those that the forward pass left.
STREAM_GRADIENTS = 3
GATHERED_STREAMS = 6  # under sequence parallelism: each branch's input, and the gradients at both of its ends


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


def plain_mlp_width(config: Config, layer: int) -> float:
    """The hidden values for each token, outside any stack of experts."""
    model = config.model
    width = plain_experts(model) * expert_width(model) if is_sparse(model, layer) else model.mlp_width
    return width / config.mesh.tensor


def routed_width(config: Config, layer: int) -> float:
    """The same inside the stack."""
    model = config.model
    return held_rows(config) * expert_width(model) / config.mesh.tensor if is_sparse(model, layer) else 0


def mlp_width(config: Config, layer: int) -> float:
    return plain_mlp_width(config, layer) + routed_width(config, layer)


def expert_buffer(config: Config, layer: int) -> float:
    """The values, for each token, of the rows that enter the experts or leave them."""
    return held_rows(config) * config.model.width if is_sparse(config.model, layer) else 0


def attention_values(config: Config) -> float:
    """For each token: the results of the projections and of attention itself."""
    model = config.model
    mla = model.mla
    values = model.heads * (model.head_dim + value_dim(model))
    values += model.kv_heads * (model.head_dim - mla.rope_dim * bool(mla.kv_rank) + value_dim(model))
    return values / config.mesh.tensor + latent_values(config)


def latent_values(config: Config) -> float:
    mla = config.model.mla
    ranks = mla.kv_rank + (mla.query_rank or 0) if mla.kv_rank else 0
    return ranks * stream_width(config) / config.model.width


def matmul_outputs(config: Config, layer: int) -> float:
    """Bytes for each token of what selective recomputation keeps: the matmuls' and attention's results."""
    model = config.model
    values = 2 * stream_width(config) + attention_values(config) + (1 + model.gated_mlp) * mlp_width(config, layer)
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
    values += expert_buffer(config, layer) + latent_values(config)
    if model.mla.kv_rank:  # each head's own copy of the rotated key
        values += model.heads * model.mla.rope_dim / tensor
    if not objective_spec(config).is_decoder:  # attention's result, again with its padding zeroed
        values += queries
    if choose_kernel(model, config.precision.compute, platform) == "reference":
        values += 3 * config.data.seq_len * model.heads / tensor
    dropout_masks = 2 * stream_width(config) * bool(model.residual_dropout)
    scores = 4 * model.moe.experts if is_sparse(model, layer) else 0
    return matmul_outputs(config, layer) + item_bytes(config) * values + dropout_masks + scores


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
    normed = 2 * (model.pre_norm + model.branch_norm) * stream_width(config) + latent_values(config)
    normed += model.qk_norm * (model.heads + model.kv_heads) * model.head_dim / mesh.tensor
    in_norms = normed * (saved_by_norm(model.norm, compute, in_checkpoint) - item)
    saved = saved_by_activation(model.activation, model.gated_mlp, compute, in_checkpoint)
    in_activation = plain_mlp_width(config, layer) * (saved - item * (1 + model.gated_mlp))
    in_dropout = 2 * stream_width(config) * 3 * bool(model.residual_dropout)  # each mask in fp32, and not as bytes
    transposed = item * model.heads * value_dim(model) / mesh.tensor * runs_in_loop(config)  # attention's result
    router_input = 4 * model.width * is_sparse(model, layer)
    return in_norms + in_activation + in_dropout + transposed + router_input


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
    for depth in range(config.model.mtp.depth):  # a block, after norms and a projection that keep their inputs
        layer = config.model.layers + depth
        total += kept(range(layer, layer + 1), config.train.remat) + 5 * item_bytes(config) * stream_width(config)
    return round(total * micro_batch_tokens(config) * through_blocks(config))


def layer_gradients(config: Config, layer: int) -> float:
    """Bytes for each token of the gradients that are alive together in a layer's backward pass."""
    model = config.model
    values = STREAM_GRADIENTS * stream_width(config) + GATHERED_STREAMS * model.width * sequence_parallel(config)
    values += 3 * plain_mlp_width(config, layer)  # of the activation's result and two inputs, or of one input in fp32
    # Of the experts' results, and of their input through each branch. The branches' own take the branches' place.
    values += (2 + model.gated_mlp) * expert_buffer(config, layer) + routed_width(config, layer)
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
