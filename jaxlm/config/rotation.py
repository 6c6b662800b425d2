"""Checks the settings of rotary positions."""

from jaxlm.base.errors import ConfigError, nearest_multiples
from jaxlm.config.schema import ModelConfig
from jaxlm.config.schema.keys import names_where

ROTARY_KEYS = names_where(ModelConfig, tag="rotary")


def rotated_size(model: ModelConfig) -> int:
    return model.mla.rope_dim if model.mla.kv_rank else int(model.head_dim * model.rotary_fraction)


def check_rotation(model: ModelConfig) -> None:
    if model.positions != "rope":
        for key in ROTARY_KEYS:
            if getattr(model, key) != getattr(ModelConfig, key):
                raise ConfigError(f"model.{key} is set, and {model.positions} positions rotate nothing. Leave it out.")
        return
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
    scaling = model.rope_scaling
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise ConfigError(
            f"model.rope_scaling.high_freq_factor ({scaling.high_freq_factor}) must be more than "
            f"model.rope_scaling.low_freq_factor ({scaling.low_freq_factor}). Llama 3 has 4 and 1."
        )
