"""The scale on the loss that keeps fp16 gradients from vanishing, and the count of overflows in any precision."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlm.config.schema import PrecisionConfig


class Scaler(NamedTuple):
    scale: Array
    good_steps: Array
    hysteresis: Array
    overflows: Array  # updates skipped so far because they were not finite


def init_scaler(config: PrecisionConfig) -> Scaler:
    scaling = config.loss_scale
    return Scaler(jnp.float32(scaling.initial), jnp.int32(0), jnp.int32(scaling.hysteresis), jnp.int32(0))


def current_scale(config: PrecisionConfig, scaler: Scaler) -> Array:
    if config.compute != "float16":
        return jnp.float32(1)
    return scaler.scale if config.loss_scale.window else jnp.float32(config.loss_scale.initial)


def can_back_off(config: PrecisionConfig, scaler: Scaler) -> Array:
    is_dynamic = config.compute == "float16" and config.loss_scale.window > 0
    return is_dynamic & (scaler.scale > config.loss_scale.floor)


def update_scaler(config: PrecisionConfig, scaler: Scaler, finite: Array) -> Scaler:
    scaling, overflows = config.loss_scale, scaler.overflows + ~finite
    if config.compute != "float16" or not scaling.window:
        return scaler._replace(overflows=overflows)
    good_steps = jnp.where(finite, scaler.good_steps + 1, 0)
    hysteresis = jnp.maximum(scaler.hysteresis - ~finite, 0)
    grow, back_off = good_steps >= scaling.window, ~finite & (hysteresis == 0)
    scale = jnp.where(back_off, jnp.maximum(scaler.scale * scaling.backoff, scaling.floor), scaler.scale)
    grown = scale * scaling.growth
    return Scaler(
        scale=jnp.where(grow & jnp.isfinite(grown), grown, scale),
        good_steps=jnp.where(grow, 0, good_steps),
        hysteresis=jnp.where(grow, scaling.hysteresis, hysteresis),
        overflows=overflows,
    )
