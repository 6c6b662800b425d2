"""Checks the experts' settings, and says what follows from them."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import ModelConfig, MoeConfig
from jaxlm.config.schema.keys import names_where

MOE_TRAINING_KEYS = (*names_where(MoeConfig, resume="alters"), *names_where(MoeConfig, resume="harmless"))


def expert_width(model: ModelConfig) -> int:
    return model.moe.mlp_width or model.mlp_width


def resolve_moe(model: ModelConfig) -> MoeConfig:
    moe = model.moe
    if not moe.experts:
        if keys := [key for key, value in vars(moe).items() if key != "experts" and value != getattr(MoeConfig, key)]:
            raise ConfigError(f"model.moe.{keys[0]} does nothing without model.moe.experts. Set that too, or neither.")
        return MoeConfig()
    for key, most, of in (("top_k", moe.experts, "model.moe.experts"), ("every", model.layers, "model.layers")):
        if getattr(moe, key) > most:
            raise ConfigError(f"model.moe.{key} ({getattr(moe, key)}) is more than {of} ({most}). Lower it.")
    if moe.capacity_factor is None and (moe.reserved_expert or moe.overflow != "causal"):
        raise ConfigError(
            "model.moe.overflow and model.moe.reserved_expert do nothing while no token is dropped. "
            "Set model.moe.capacity_factor too, such as to 1.25."
        )
    return replace(moe, normalize=moe.top_k > 1 if moe.normalize is None else moe.normalize)
