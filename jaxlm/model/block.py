"""A block: attention and an MLP, each with its norms and its residual sum."""

from typing import Any

import jax
from flax import nnx

from jaxlm.config.layer_kinds import kind_of
from jaxlm.config.schema import ModelConfig
from jaxlm.model.attention import Attention
from jaxlm.model.latent_attention import LatentAttention
from jaxlm.model.layers import MLP, Context, HiddenStates, Norm
from jaxlm.model.moe import SparseMLP
from jaxlm.ops.dropout import dropout
from jaxlm.ops.scaling import multiplied

ATTENTION_SITE, MLP_SITE = 1, 2  # each has a dropout mask of its own


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        def norm(is_there: bool) -> Any:
            return nnx.data(Norm(config.norm, config.norm_eps, width=config.width) if is_there else None)

        kind = kind_of(config, layer)
        attention = LatentAttention if config.mla.kv_rank else Attention
        self.config = config
        self.rotation_kind = kind.rotation
        self.attention_norm = norm(kind.attends and config.pre_norm)
        self.attention = nnx.data(attention(config, kind.window) if kind.attends else None)
        self.attention_branch_norm = norm(kind.attends and config.branch_norm)
        self.mlp_norm = norm(config.pre_norm)
        self.mlp = (SparseMLP if kind.is_sparse else MLP)(config)
        self.mlp_branch_norm = norm(config.branch_norm)

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        config = self.config
        rotations = {"usual": context.rotation, "window": context.window_rotation, "none": None}
        context = context._replace(rotation=rotations[self.rotation_kind])

        def residual(
            x: HiddenStates, source: HiddenStates, layer: Any, norm: Norm, branch_norm: Norm | None, site: int
        ) -> HiddenStates:
            """Adds to `x` what the layer makes of `source`."""
            normed = norm(source) if config.pre_norm and not config.post_norm else source
            branch = layer(normed, context)
            if branch.shape != x.shape:  # which a user's layer could otherwise hide by broadcasting
                raise TypeError(f"{type(layer).__name__} must return the shape {x.shape}, not {branch.shape}")
            branch = branch if branch_norm is None else branch_norm(branch)
            branch = dropout(branch, config.residual_dropout, context.dropout_seed, site, context.start)
            branch = multiplied(branch.astype(x.dtype), config.residual_multiplier)
            total = (normed if config.residual_after_norm else x) + branch
            return norm(total) if config.post_norm else total

        y = x
        if self.attention is not None:
            with jax.named_scope("attention"):
                y = residual(x, x, self.attention, self.attention_norm, self.attention_branch_norm, ATTENTION_SITE)
        with jax.named_scope("mlp"):
            source = x if config.parallel_residual else y
            return residual(y, source, self.mlp, self.mlp_norm, self.mlp_branch_norm, MLP_SITE)
