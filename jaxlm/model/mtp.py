"""One depth of multi-token prediction (MTP), as in DeepSeek-V3."""

import jax.numpy as jnp
from flax import nnx

from jaxlm.config.schema import ModelConfig
from jaxlm.model.block import Block
from jaxlm.model.layers import Context, HiddenStates, Linear, Norm


class MtpLayer(nnx.Module):
    """Its block reads the previous depth's hidden states, joined with the embedding of the token that they predict."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        self.embedding_norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.hidden_norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.projection = Linear(False, latent=2 * config.width, width=config.width)
        self.block = Block(config, layer)
        self.final_norm = Norm(config.norm, config.norm_eps, width=config.width)

    def join(self, embedded: HiddenStates, hidden: HiddenStates, context: Context) -> HiddenStates:
        both = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        return self.projection(both.astype(context.dtype)).astype(hidden.dtype)
