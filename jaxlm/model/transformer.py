"""The stack of blocks, with the tables below it and the head above."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from jaxlm.base.errors import ConfigError
from jaxlm.config.layer_kinds import Cycle, cycles
from jaxlm.config.layouts import Unit
from jaxlm.config.rotation import rotated_size
from jaxlm.config.schema import Fp8Scaling, ModelConfig, RopeScaling
from jaxlm.model.block import Block
from jaxlm.model.layers import Context, HiddenStates, Linear, Norm, Table
from jaxlm.model.mtp import MtpLayer
from jaxlm.model.params import SplitWeight, annotate
from jaxlm.model.recompute import finish_together, policy
from jaxlm.ops.attention.biased import sinusoids
from jaxlm.ops.attention.kernels import Kernel, Segments, numbered, reference_attention
from jaxlm.ops.dropout import DropoutSeed, dropout, fold
from jaxlm.ops.embedding import embed, look_up
from jaxlm.ops.grouped.kernels import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul
from jaxlm.ops.rotary import rotation
from jaxlm.ops.routing import Routing, no_routing
from jaxlm.ops.scaling import multiplied
from jaxlm.ops.vocabulary import local_logits, score_targets
from jaxlm.parallel.collectives import all_gather, gather_tokens, local_shard, shard_count, shard_start
from jaxlm.parallel.zero import gather_sharded

Tokens = Int[Array, "batch seq"]


@dataclass(frozen=True)
class Options:
    """How the model is computed. No parameter depends on these, but for FP8's scales."""

    kernel: Kernel = reference_attention
    dtype: str = "float32"  # of the matmuls
    units: tuple[Unit, ...] = ()  # empty: no recomputation
    sequence_parallel: bool = False
    fsdp: bool = False  # ZeRO-3
    offloads: bool = False
    fp8: Fp8Scaling | None = None
    loss_chunk: int = 512
    grouped_matmul: GroupedMatmul = reference_grouped_matmul
    target: tuple[str, float] | None = None  # the platform and the compute capability that the kernels were chosen for


class Transformer(nnx.Module):
    """Its methods take whole sequences. Under context parallelism the hidden states are this device's part."""

    def __init__(self, config: ModelConfig, options: Options, head: nnx.Module | None) -> None:
        self.config = config
        self.options = options
        self.add_embedding()
        self.type_embedding = nnx.data(Table(config, types=config.token_types) if config.token_types else None)
        is_learned = config.positions == "learned"
        self.position_embedding = nnx.data(Table(config, positions=config.max_positions) if is_learned else None)
        norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.embedding_norm = nnx.data(norm if config.post_norm else None)
        annotate(self, stage="embedding")

        self.layers = nnx.List([Block(config, i) for i in range(config.layers)])
        self.final_norm = nnx.data(None if config.post_norm else norm)
        self.head: Any = nnx.data(head)
        annotate(head, of_task=True)
        self.mtp = nnx.List([MtpLayer(config, config.layers + i) for i in range(config.mtp.depth)])
        for _, module in [*nnx.iter_modules(self.layers), *nnx.iter_modules(self.mtp)]:
            if isinstance(module, Linear):
                module.sequence_parallel = options.sequence_parallel
            if options.fp8 and hasattr(module, "use_fp8"):
                module.use_fp8(options.fp8)

    def number_layers(self) -> None:
        for layer, block in enumerate(self.layers):
            annotate(block, stage="layer", layer=layer)
        for layer, module in enumerate(self.mtp, self.config.layers):
            annotate(module, layer=layer)  # they run with the head

    def add_embedding(self) -> None:
        self.embedding = Table(self.config, vocab=self.config.vocab_size)

    def context(
        self,
        positions: Tokens,
        segments: Segments = None,
        dropout_seed: DropoutSeed = None,
        row_weights: Array | None = None,
    ) -> Context:
        config = self.config
        positions = local_shard(positions, "sequence")
        turn = window_turn = None
        if config.positions == "rope":
            turn = rotation(positions, rotated_size(config), config.rope_theta, config.rope_scaling)
        if config.window_rope_theta:
            window_turn = rotation(positions, rotated_size(config), config.window_rope_theta, RopeScaling())
        start = shard_start("sequence", positions.shape[1])
        if self.options.sequence_parallel:
            start += shard_start("stream", positions.shape[1] // shard_count("stream"))
        return Context(
            kernel=self.options.kernel,
            dtype=self.options.dtype,
            rotation=turn,
            window_rotation=window_turn,
            segments=None if segments is None else numbered(segments),
            dropout_seed=dropout_seed,
            start=start,
            sequence_parallel=self.options.sequence_parallel,
            row_weights=row_weights,
            grouped_matmul=self.options.grouped_matmul,
        )

    def embed(self, tokens: Tokens, positions: Tokens, context: Context, types: Tokens | None = None) -> HiddenStates:
        x = embed(self.embedding.weight.get_value(), local_shard(tokens, "sequence"), context.sequence_parallel)
        return self.add_positions(multiplied(x, self.config.embedding_multiplier), positions, context, types)

    def add_positions(
        self, x: HiddenStates, positions: Tokens, context: Context, types: Tokens | None = None
    ) -> HiddenStates:
        """And each token's type."""
        config = self.config

        def local(rows: Tokens) -> Tokens:
            return lax.dynamic_slice_in_dim(rows, context.start, x.shape[1], axis=1)

        if self.position_embedding is not None:
            x += look_up(self.position_embedding.weight.get_value(), local(positions))
        if self.type_embedding is not None:
            types = jnp.zeros_like(positions) if types is None or config.token_types == 1 else types
            x += look_up(self.type_embedding.weight.get_value(), local(types))
        if config.positions == "absolute":
            x += sinusoids(local(positions), config.width).astype(x.dtype)
        x = x.astype(jnp.float32) if config.fp32_residual else x
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        return dropout(x, config.embedding_dropout, context.dropout_seed, config.layers, context.start)

    def run_blocks(self, x: HiddenStates, context: Context) -> tuple[HiddenStates, Routing | None]:
        units = self.options.units or [Unit(range(i, i + 1)) for i in range(self.config.layers)]
        routing = self.no_routing()
        if self.config.scan_layers:
            for cycle in cycles(self.config):
                x, more = self.scan_blocks(x, cycle, units[0].remat, context)
                routing = jax.tree.map(jnp.add, routing, more)
            return x, routing
        blocks = [[self.layers[i] for i in unit.layers] for unit in units]
        for i, unit in enumerate(units):
            if self.options.fsdp:  # the next unit is gathered while this one runs, and no sooner
                x, blocks[i + 1 : i + 2] = lax.optimization_barrier((x, blocks[i + 1 : i + 2]))
            elif unit.remat != "none":
                x, blocks[i] = finish_together((x, blocks[i]))
            x, more = self.run_unit(x, blocks[i], unit.layers.start, unit.remat, context)
            routing = jax.tree.map(jnp.add, routing, more)
        return x, routing

    def scan_blocks(
        self, x: HiddenStates, cycle: Cycle, remat: str, context: Context
    ) -> tuple[HiddenStates, Routing | None]:
        def run(x: HiddenStates, turn: tuple[list[Block], Array]) -> tuple[HiddenStates, Routing | None]:
            blocks, first = turn
            routing = self.no_routing()
            for i, block in enumerate(blocks):
                x, more = self.run_unit(x, [block], first + i, remat, context, in_loop=len(cycle[0]) > 1)
                routing = jax.tree.map(jnp.add, routing, more)
            return x, routing

        stacked = [jax.tree.map(lambda *w: jnp.stack(w), *(self.layers[i] for i in alike)) for alike in cycle]
        x, routings = lax.scan(run, x, (stacked, jnp.array(cycle[0])))
        return x, jax.tree.map(lambda values: values.sum(0), routings)

    def run_unit(
        self,
        x: HiddenStates,
        blocks: Sequence[Block],
        first: Array | int,
        remat: str,
        context: Context,
        in_loop: bool = False,
    ) -> tuple[HiddenStates, Routing | None]:
        """`first` is the number of the unit's first layer."""
        options = self.options

        def run(x: HiddenStates, blocks: Sequence[Block], first: Array | int) -> tuple[HiddenStates, Routing | None]:
            x = checkpoint_name(x, "stream")
            total = self.no_routing()
            for i, block in enumerate(blocks):
                dropout_seed = None if context.dropout_seed is None else fold(context.dropout_seed, first + i)
                routings: list[Routing] = []
                x = gather_sharded(block)(x, context._replace(dropout_seed=dropout_seed, routings=routings))
                for routing in routings:
                    assert total
                    total = total.with_layer(first + i, routing)
            return x, total

        if remat != "none" or options.fsdp or options.sequence_parallel:
            run = jax.checkpoint(run, policy=policy(remat, options.offloads), prevent_cse=not in_loop)
        return run(x, blocks, first)

    def no_routing(self) -> Routing | None:
        return no_routing(self.config)

    def finish(self, x: HiddenStates) -> HiddenStates:
        """The final hidden states, the same on each device of a tensor group."""
        return self.for_head(self.normed(x))

    def normed(self, x: HiddenStates) -> HiddenStates:
        return x if self.final_norm is None else self.final_norm(x)

    def for_head(self, x: HiddenStates) -> HiddenStates:
        config = self.config
        x = x * (config.mup.base_width / config.width) if config.mup.base_width else x
        x = multiplied(x, config.logit_multiplier)  # the head is linear, and these are fewer than the logits
        return gather_tokens(x.astype(self.options.dtype), self.options.sequence_parallel)

    @property
    def head_weight(self) -> Float[Array, "vocab_shard width"]:
        table = self.embedding if self.config.tie_embeddings else self.head
        if table is None:
            raise ConfigError("This model has no head over the vocabulary. Derive its objective from jaxlm.CausalLM.")
        weight = table.weight.get_value()
        return weight.shard if isinstance(weight, SplitWeight) else weight

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        """In fp32, over the whole vocabulary on any mesh."""
        shard = local_logits(hidden.astype(self.options.dtype), self.head_weight, self.config)
        return all_gather(shard, "vocab", dim=shard.ndim - 1)[..., : self.config.vocab_size]

    def log_probs(self, hidden: HiddenStates, targets: Tokens) -> Float[Array, "batch seq"]:
        """Of the targets. One outside the vocabulary gives NaN."""
        found = self.map_logits(lambda logits, target: score_targets(logits, target)[0], hidden, targets)
        return jnp.where((targets >= 0) & (targets < self.config.vocab_size), found, jnp.nan)

    def map_logits(self, function: Callable[..., Array], hidden: HiddenStates, *per_token: Array) -> Array:
        """A number for each token. Only a chunk of the logits exists at a time, and the backward pass remakes it."""
        head = self.head_weight

        @jax.checkpoint
        def of_token(values: list[Array]) -> Array:
            return function(local_logits(values[0], head, self.config), *values[1:])

        tokens = hidden.reshape(-1, hidden.shape[-1]).astype(self.options.dtype)
        chunk = min(self.options.loss_chunk, len(tokens))
        return lax.map(of_token, [tokens, *map(jnp.ravel, per_token)], batch_size=chunk).reshape(hidden.shape[:-1])
