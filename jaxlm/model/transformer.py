"""The stack of blocks, from tokens to final hidden states."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.config.model import rotated_size
from jaxlm.config.schema import ModelConfig
from jaxlm.model.layers import Block, Context, Norm, Stream
from jaxlm.model.params import ParamSpec, declare, param_specs
from jaxlm.ops.attention import Kernel, Segments, numbered, reference_attention
from jaxlm.ops.dropout import Noise, dropout, fold
from jaxlm.ops.embedding import embed, look_up
from jaxlm.ops.rotary import rotation

NAMED_RESULTS = jax.checkpoint_policies.save_only_these_names("product", "attention")


def is_costly(primitive: Any, *args: Any, **params: Any) -> Any:
    """What selective recomputation keeps. Naming cuDNN's output is not enough: its backward pass reads another."""
    return primitive.name.startswith("dot_product_attention_fwd") or NAMED_RESULTS(primitive, *args, **params)


SAVED_UNDER = {"selective": is_costly, "full": jax.checkpoint_policies.nothing_saveable}


@jax.custom_vjp
def finish_together(values: Any) -> Any:
    """Makes all of their gradients before any is used.

    XLA would otherwise put off a block's weight gradients, and hold its recomputed activations until then.
    """
    return values


finish_together.defvjp(lambda values: (values, None), lambda _, grads: (lax.optimization_barrier(grads),))


class Table(nnx.Module):
    """A row for each token, or for each position."""

    def __init__(self, config: ModelConfig, **rows: int) -> None:
        self.weight = declare(std=config.init_std, **rows, width=config.width)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel, remat: str = "none") -> None:
        self.config, self.remat = config, remat
        self.embedding = Table(config, vocab=config.vocab_size)
        learned = config.positions == "learned"
        self.position_embedding = nnx.data(Table(config, positions=config.max_positions) if learned else None)
        windows = [config.sliding_window if i >= config.full_attention_layers else None for i in range(config.layers)]
        self.layers = nnx.List([Block(config, kernel, window) for window in windows])
        self.final_norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.head = nnx.data(None if config.tie_embeddings else Table(config, vocab=config.vocab_size))

    @property
    def head_weight(self) -> Float[Array, "vocab width"]:
        return (self.embedding if self.head is None else self.head).weight.get_value()

    def __call__(
        self,
        tokens: Int[Array, "batch seq"],
        positions: Int[Array, "batch seq"] | None,
        segments: Segments,
        noise: Noise = None,
    ) -> Stream:
        config = self.config
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        segments = None if segments is None else numbered(segments)
        x, turn = embed(self.embedding.weight.get_value(), tokens), None
        if self.position_embedding is None:
            turn = rotation(positions, rotated_size(config), config.rope_theta, config.rope_scaling)
        else:
            x += look_up(self.position_embedding.weight.get_value(), positions)
        x = dropout(x, config.embedding_dropout, noise, config.layers)

        def apply(x: Stream, block: Block, number: Array | int) -> Stream:
            return block(x, Context(turn, segments, None if noise is None else fold(noise, number)))

        if self.remat != "none":
            apply = jax.checkpoint(apply, policy=SAVED_UNDER[self.remat], prevent_cse=not config.scan_layers)
        if config.scan_layers:
            stacked = jax.tree.map(lambda *weights: jnp.stack(weights), *self.layers)
            x, _ = lax.scan(lambda x, layer: (apply(x, *layer), None), x, (stacked, jnp.arange(config.layers)))
        else:
            for number, block in enumerate(self.layers):
                x, block = (x, block) if self.remat == "none" else finish_together((x, block))
                x = apply(x, block, number)
        return self.final_norm(x)


@functools.lru_cache(maxsize=8)
def specs_of(model: ModelConfig) -> dict[str, ParamSpec]:
    return param_specs(Transformer(model, reference_attention))
