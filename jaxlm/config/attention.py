"""Checks attention's settings, and says what follows from them."""

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import ModelConfig

BIASED_POSITIONS = ("alibi", "relative_one_q", "relative_one_q_no_proj")  # each adds a term to attention's scores


def resolve_attention(model: ModelConfig) -> ModelConfig:
    letters = model.attention_norms or ""
    if set(letters) - set("QKP"):
        raise ConfigError(f"model.attention_norms ({letters}) may hold only the letters Q, K and P.")
    if model.qk_norm and set(letters) & set("QK"):
        raise ConfigError("model.qk_norm and model.attention_norms both normalise queries and keys. Keep one.")
    return model


def value_dim(model: ModelConfig) -> int:
    if model.mla.kv_rank:
        return model.mla.value_dim or model.head_dim - model.mla.rope_dim
    return model.head_dim
