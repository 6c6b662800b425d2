"""Spells a model's settings in one way, so that two spellings of the same function compare equal."""

import dataclasses
import math
from dataclasses import replace
from typing import Any

from jaxlm.config.attention import value_dim
from jaxlm.config.model import INIT_KEYS, TRAINING_KEYS
from jaxlm.config.moe import MOE_TRAINING_KEYS, expert_width
from jaxlm.config.rotation import attention_factor
from jaxlm.config.schema import ModelConfig, RopeScaling
from jaxlm.hf.conversions.derived import attention_scale
from jaxlm.hf.conversions.experts import sparse_layers
from jaxlm.hf.conversions.layers import rope_letters, rope_pattern, window_letters, window_settings

# An export states these as nearly as it can. It leaves multi-token prediction out where it has no place.
NOT_COMPARED = (*TRAINING_KEYS, *(f"moe.{key}" for key in MOE_TRAINING_KEYS), "image", "next_sentence", "mtp")


def canonical(model: ModelConfig) -> ModelConfig:
    windows = window_settings(model.sliding_window, window_letters(model))
    model = replace(model, **windows, full_attention_layers=0, attention_scale=attention_scale(model))
    if model.positions == "rope":
        model = with_canonical_rotation(model)
    if model.mla.kv_rank:
        model = replace(model, mla=replace(model.mla, value_dim=value_dim(model)))
    return with_canonical_experts(model) if model.moe.experts else model


def with_canonical_rotation(model: ModelConfig) -> ModelConfig:
    theta = model.rope_theta
    scaling = model.rope_scaling
    if scaling.kind in ("yarn", "longrope"):
        scaling = replace(scaling, attention_factor=attention_factor(scaling))
    elif scaling.factor == 1:
        scaling = RopeScaling()
    window_theta = model.window_rope_theta if model.sliding_window else None
    if window_theta and not model.window_pattern:  # every layer has the window
        theta = window_theta
        scaling = RopeScaling()
    if window_theta == theta and scaling == RopeScaling():
        window_theta = None
    pattern = rope_pattern(rope_letters(model))
    return replace(model, rope_theta=theta, rope_scaling=scaling, window_rope_theta=window_theta, rope_pattern=pattern)


def with_canonical_experts(model: ModelConfig) -> ModelConfig:
    sparse = sparse_layers(model)
    every = 1 if len(sparse) == model.layers - sparse[0] else model.moe.every
    dense_layers = sparse[0] if sparse[0] >= every else 0
    return replace(model, moe=replace(model.moe, every=every, dense_layers=dense_layers, mlp_width=expert_width(model)))


def effective_values(model: ModelConfig) -> dict[str, Any]:
    """What decides the logits, by key."""
    values = dict(vars(canonical(model)))
    for section in ("moe", "mla"):
        values |= {f"{section}.{key}": value for key, value in vars(values.pop(section)).items()}
    values["attention_scale"] *= math.sqrt(model.head_dim)  # or another head size would count twice
    if len(sparse_layers(model)) == model.layers:
        values["mlp_width"] = None
    return {key: value for key, value in values.items() if key not in NOT_COMPARED}


def is_same(a: Any, b: Any) -> bool:
    """A float may have been through a square root or an inverse."""
    if dataclasses.is_dataclass(a):
        return all(is_same(value, getattr(b, key)) for key, value in vars(a).items())
    return math.isclose(a, b, rel_tol=1e-9) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def keys_that_change_logits(model: ModelConfig, other: ModelConfig) -> list[str]:
    """Of those that differ. A table of positions is compared by its shape."""
    return [key for key in differing_keys(model, other) if key not in (*INIT_KEYS, "init_std", "max_positions")]


def differing_keys(model: ModelConfig, other: ModelConfig) -> list[str]:
    theirs = effective_values(other)
    return [key for key, value in effective_values(model).items() if not is_same(value, theirs[key])]
