"""Checks attention's settings, and says what follows from them."""

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import ModelConfig
from jaxlm.config.schema.mla import Mla

BIASED_POSITIONS = ("alibi", "relative_one_q", "relative_one_q_no_proj")  # each adds a term to attention's scores


def resolve_attention(model: ModelConfig) -> ModelConfig:
    letters = model.attention_norms or ""
    if set(letters) - set("QKP"):
        raise ConfigError(f"model.attention_norms ({letters}) may hold only the letters Q, K and P.")
    if model.qk_norm and set(letters) & set("QK"):
        raise ConfigError("model.qk_norm and model.attention_norms both normalise queries and keys. Keep one.")
    if model.qk_norm_across_heads and not model.qk_norm:
        raise ConfigError("model.qk_norm_across_heads does nothing without model.qk_norm. Set that too, or neither.")
    if model.attention_scale and model.mup.base_head_dim:
        raise ConfigError(
            f"model.attention_scale ({model.attention_scale}) and model.mup.base_head_dim "
            f"({model.mup.base_head_dim}) both set the scale of attention's scores. Keep one."
        )
    if model.mla.kv_rank:
        check_mla(model)
    elif model.mla != Mla():
        raise ConfigError("model.mla does nothing without model.mla.kv_rank. Set that too, or none of it.")
    return model


def check_mla(model: ModelConfig) -> None:
    rope_dim = model.mla.rope_dim
    if rope_dim % 2 or rope_dim >= model.head_dim:
        raise ConfigError(
            f"model.mla.rope_dim ({rope_dim}) must be even, and less than model.head_dim ({model.head_dim}), of which "
            "it is a part. DeepSeek-V3 has 64 and 192."
        )
    if model.kv_heads != model.heads:
        raise ConfigError(
            f"model.mla gives each head a key and a value of its own, so model.kv_heads ({model.kv_heads}) must be "
            f"model.heads ({model.heads}). Leave model.kv_heads out."
        )
    keys_unmade = "generation never makes a head's key"
    conflicts = {
        "qk_norm": (model.qk_norm, keys_unmade),
        "attention_norms": (set(model.attention_norms or "") & set("QK"), keys_unmade),
        "positions": (model.positions.startswith("relative"), keys_unmade),
        "rotary_fraction": (model.rotary_fraction != 1, "model.mla.rope_dim says what is rotated"),
        "mup": (model.mup.base_width, "muP has no base size for the latent vectors"),
    }
    for key, (is_set, reason) in conflicts.items():
        if is_set:
            value = "" if key == "mup" else f" ({getattr(model, key)})"
            raise ConfigError(f"model.mla with model.{key}{value} is not supported: {reason}. Leave one out.")


def keys_of_the_kernel(model: ModelConfig) -> list[str]:
    """Those that are set, of the keys that act between the scores and the weighted sum."""
    keys = [key for key in ("attention_dropout", "attention_softcap", "attention_sinks") if getattr(model, key)]
    return [f"model.{key}" for key in keys + ["positions"] * (model.positions in BIASED_POSITIONS)]


def value_dim(model: ModelConfig) -> int:
    if model.mla.kv_rank:
        return model.mla.value_dim or model.head_dim - model.mla.rope_dim
    return model.head_dim
