"""Logits and their softmax, where each device may have one shard of the vocabulary."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxlm.config.schema import ModelConfig
from jaxlm.ops.scaling import soft_capped
from jaxlm.parallel.collectives import pmax, psum, shard_start

Logits = Float[Array, "... vocab_shard"]


def token_ids(logits: Logits) -> Int[Array, " vocab_shard"]:
    size = logits.shape[-1]
    return shard_start("vocab", size) + jnp.arange(size)


def without_padding(logits: Logits, vocab_size: int) -> Logits:
    return jnp.where(token_ids(logits) < vocab_size, logits, -jnp.inf)


def local_logits(
    hidden: Float[Array, "... width"], head: Float[Array, "vocab_shard width"], model: ModelConfig
) -> Logits:
    logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=jnp.float32)
    return without_padding(soft_capped(logits, model.logit_softcap), model.vocab_size)


def log_sum_exp(logits: Logits) -> Float[Array, "..."]:
    top = pmax(logits.max(-1), "vocab")
    return top + jnp.log(psum(jnp.exp(logits - top[..., None]).sum(-1), "vocab"))


def score_targets(logits: Logits, targets: Int[Array, "..."]) -> tuple[Float[Array, "..."], Bool[Array, "..."]]:
    """Each target's log-probability, and whether it is the likeliest token."""
    is_target = token_ids(logits) == targets[..., None]
    picked = psum(jnp.where(is_target, logits, 0).sum(-1), "vocab")
    top = pmax(logits.max(-1), "vocab")
    total = psum(jnp.exp(logits - top[..., None]).sum(-1), "vocab")
    return picked - top - jnp.log(total), picked >= top
