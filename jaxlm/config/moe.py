"""Checks the experts' settings, and says what follows from them."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError, divisors, either
from jaxlm.config.layer_kinds import block_count, is_sparse
from jaxlm.config.schema import Config, ModelConfig, MoeConfig
from jaxlm.config.schema.keys import names_where

MOE_TRAINING_KEYS = (*names_where(MoeConfig, resume="alters"), *names_where(MoeConfig, resume="harmless"))


def expert_width(model: ModelConfig) -> int:
    return model.moe.mlp_width or model.mlp_width


def is_dropless(model: ModelConfig) -> bool:
    return bool(model.moe.experts) and model.moe.capacity_factor is None


def sparse_blocks(model: ModelConfig) -> list[int]:
    return [block for block in range(block_count(model)) if is_sparse(model, block)]


def for_any_compile(config: Config) -> Config:
    """For a step that its caller compiles, perhaps without the options that the ragged all-to-all needs."""
    moe = config.model.moe
    if not moe.experts or moe.exchange != "auto":
        return config
    return replace(config, model=replace(config.model, moe=replace(moe, exchange="all_gather")))


def resolve_moe(model: ModelConfig) -> MoeConfig:
    moe = model.moe
    if not moe.experts:
        if keys := [key for key, value in vars(moe).items() if key != "experts" and value != getattr(MoeConfig, key)]:
            raise ConfigError(f"model.moe.{keys[0]} does nothing without model.moe.experts. Set that too, or neither.")
        return MoeConfig()
    for key, most, of in (("top_k", moe.experts, "model.moe.experts"), ("every", model.layers, "model.layers")):
        if getattr(moe, key) > most:
            raise ConfigError(f"model.moe.{key} ({getattr(moe, key)}) is more than {of} ({most}). Lower it.")
    if not sparse_blocks(model):
        last = model.layers - model.layers % moe.every
        raise ConfigError(
            f"model.moe.dense_layers ({moe.dense_layers}) leaves no sparse layer among model.layers ({model.layers}), "
            f"with model.moe.every ({moe.every}). Set it below {last}, or leave out model.moe."
        )
    check_groups(moe)
    check_balance(moe)
    if moe.capacity_factor is None and (moe.reserved_expert or moe.overflow != "causal"):
        raise ConfigError(
            "model.moe.overflow and model.moe.reserved_expert do nothing while no token is dropped. "
            "Set model.moe.capacity_factor too, such as to 1.25."
        )
    return replace(moe, normalize=moe.top_k > 1 if moe.normalize is None else moe.normalize)


def check_groups(moe: MoeConfig) -> None:
    if moe.top_groups > moe.groups:
        raise ConfigError(
            f"model.moe.top_groups ({moe.top_groups}) is more than model.moe.groups ({moe.groups}). Lower it."
        )
    if moe.groups == 1:
        return
    usable = [groups for groups in divisors(moe.experts) if groups == 1 or groups < moe.experts]
    if moe.groups not in usable:
        raise ConfigError(
            f"model.moe.groups ({moe.groups}) must divide model.moe.experts ({moe.experts}) into equal groups of two "
            f"or more, since a group is rated by its two best. Set it to {either(usable)}."
        )
    if moe.top_groups == moe.groups:
        raise ConfigError(
            f"model.moe.groups ({moe.groups}) does nothing while model.moe.top_groups ({moe.top_groups}) keeps them "
            "all. Lower that, or set both to 1, which routes alike."
        )
    within_reach = moe.top_groups * moe.experts // moe.groups
    if moe.top_k > within_reach:
        raise ConfigError(
            f"model.moe.top_k ({moe.top_k}) is more than the {within_reach} experts in model.moe.top_groups "
            f"({moe.top_groups}) of model.moe.groups ({moe.groups}). Lower it, or keep more groups."
        )


def check_balance(moe: MoeConfig) -> None:
    if not moe.balance_bias and moe.balance_rate != MoeConfig.balance_rate:
        raise ConfigError(
            f"model.moe.balance_rate ({moe.balance_rate}) does nothing without model.moe.balance_bias. "
            "Set that too, or neither."
        )
    if moe.balance_bias and moe.top_k == moe.experts:
        raise ConfigError(
            f"model.moe.balance_bias does nothing while model.moe.top_k ({moe.top_k}) takes all of model.moe.experts "
            f"({moe.experts}). Lower model.moe.top_k, or leave out the bias."
        )
