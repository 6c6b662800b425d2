"""Checks the settings of rotary positions."""

import math

from jaxlm.base.errors import ConfigError, either, nearest_multiples
from jaxlm.config.schema import ModelConfig, RopeScaling
from jaxlm.config.schema.keys import names_where

ROTARY_KEYS = names_where(ModelConfig, tag="rotary")
SCALING_KEYS = {  # that each kind reads, beside `factor`
    "llama3": ("original_length", "low_freq_factor", "high_freq_factor"),
    "linear": (),
    "yarn": ("original_length", "beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": ("original_length", "short_factors", "long_factors", "attention_factor"),
}


def rotated_size(model: ModelConfig) -> int:
    return model.mla.rope_dim if model.mla.kv_rank else int(model.head_dim * model.rotary_fraction)


def attention_factor(scaling: RopeScaling) -> float:
    """Attention flattens over a longer context, and this sharpens it again."""
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.kind == "yarn":
        return 1 + 0.1 * math.log(scaling.factor)
    if scaling.kind == "longrope":
        return math.sqrt(1 + math.log(scaling.factor, max(scaling.original_length, 2)))
    return 1.0


def check_rotation(model: ModelConfig) -> None:
    if model.positions != "rope":
        for key in (*ROTARY_KEYS, "rope_pattern"):
            if getattr(model, key) != getattr(ModelConfig, key):
                raise ConfigError(f"model.{key} is set, and {model.positions} positions rotate nothing. Leave it out.")
        return
    check_scaling(model)


def check_rotation_fits(model: ModelConfig) -> None:
    """Against the heads and the window. A run may set the rotation of a saved model, and take those from it."""
    if model.positions != "rope":
        return
    if not model.mla.kv_rank:  # which says for itself what is rotated
        check_rotated_size(model)
    if model.window_rope_theta and not model.sliding_window:
        raise ConfigError(
            "model.window_rope_theta does nothing without model.sliding_window. Set that too, or neither."
        )
    scaling = model.rope_scaling
    pairs = rotated_size(model) // 2
    for key in ("short_factors", "long_factors") if scaling.kind == "longrope" else ():
        if len(getattr(scaling, key)) != pairs:
            raise ConfigError(
                f"model.rope_scaling.{key} has {len(getattr(scaling, key))} numbers. "
                f"Give it one for each of the {pairs} pairs that are rotated in a head."
            )


def check_rotated_size(model: ModelConfig) -> None:
    if model.head_dim % 2:
        raise ConfigError(
            f"model.head_dim ({model.head_dim}) must be even, since the rotation turns pairs. "
            f"Set it to {nearest_multiples(model.head_dim, 2)}."
        )
    if model.rotary_fraction > 1 or rotated_size(model) not in range(2, model.head_dim + 1, 2):
        raise ConfigError(
            f"model.rotary_fraction ({model.rotary_fraction}) of model.head_dim ({model.head_dim}) must be an even "
            f"number from 2 to {model.head_dim}. Set it to a multiple of {2 / model.head_dim:g}, at most 1."
        )


def check_scaling(model: ModelConfig) -> None:
    scaling = model.rope_scaling
    for key, value in vars(scaling).items():
        readers = [kind for kind, keys in SCALING_KEYS.items() if key in keys]
        if readers and scaling.kind not in readers and value != getattr(RopeScaling, key):
            raise ConfigError(
                f"model.rope_scaling.{key} does nothing while model.rope_scaling.kind is {scaling.kind}. "
                f"Set that to {either(readers)}, or leave the key out."
            )
    if scaling.beta_fast < scaling.beta_slow:
        raise ConfigError(
            f"model.rope_scaling.beta_fast ({scaling.beta_fast}) is less than model.rope_scaling.beta_slow "
            f"({scaling.beta_slow}). YaRN has 32 and 1."
        )
    if scaling.kind == "yarn" and model.rope_theta <= 1:
        raise ConfigError(f"YaRN needs model.rope_theta ({model.rope_theta}) to be more than 1. Raise it.")
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise ConfigError(
            f"model.rope_scaling.high_freq_factor ({scaling.high_freq_factor}) must be more than "
            f"model.rope_scaling.low_freq_factor ({scaling.low_freq_factor}). Llama 3 has 4 and 1."
        )
