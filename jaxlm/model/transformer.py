"""The stack of blocks, from tokens to final hidden states."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jaxlm.config.schema import ModelConfig
from jaxlm.model.layers import Block, Context, RMSNorm, Stream
from jaxlm.model.params import declare
from jaxlm.ops.attention import Kernel, Segments, numbered
from jaxlm.ops.embedding import embed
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
    """A row for each token."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = declare(std=config.init_std, vocab=config.vocab_size, width=config.width)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel, remat: str = "none") -> None:
        self.config, self.remat = config, remat
        self.embedding = Table(config)
        self.layers = nnx.List([Block(config, kernel) for _ in range(config.layers)])
        self.final_norm = RMSNorm(config.norm_eps, width=config.width)
        self.head = nnx.data(None if config.tie_embeddings else Table(config))

    @property
    def head_weight(self) -> Float[Array, "vocab width"]:
        return (self.embedding if self.head is None else self.head).weight.get_value()

    def __call__(
        self, tokens: Int[Array, "batch seq"], positions: Int[Array, "batch seq"] | None, segments: Segments
    ) -> Stream:
        config = self.config
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        segments = None if segments is None else numbered(segments)
        context = Context(rotation(positions, config.head_dim, config.rope_theta, config.rope_scaling), segments)
        x = embed(self.embedding.weight.get_value(), tokens)

        def apply(x: Stream, block: Block) -> Stream:
            return block(x, context)

        if self.remat != "none":
            apply = jax.checkpoint(apply, policy=SAVED_UNDER[self.remat], prevent_cse=not config.scan_layers)
        if config.scan_layers:
            stacked = jax.tree.map(lambda *weights: jnp.stack(weights), *self.layers)
            x, _ = lax.scan(lambda x, block: (apply(x, block), None), x, stacked)
        else:
            for block in self.layers:
                x = apply(x, block) if self.remat == "none" else apply(*finish_together((x, block)))
        return self.final_norm(x)
