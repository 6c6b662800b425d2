"""AdamW and Adam, and the moments that LAMB, AdamH and Muon build on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config.schema import Config, OptimizerConfig
from jaxlm.optim.groups import Mask, ParamGroups


def adamw(
    config: Config, groups: ParamGroups, learning_rate: optax.Schedule, decay_mask: Mask
) -> optax.GradientTransformation:
    return optax.chain(
        scale_by_adam(config.optimizer),
        groups.add_decayed_weights(decay_mask),
        groups.scale_by_learning_rate(learning_rate),
    )


def adam(
    config: Config, groups: ParamGroups, learning_rate: optax.Schedule, decay_mask: Mask
) -> optax.GradientTransformation:
    """As `torch.optim.Adam`: the decay is an L2 penalty, which goes into the moments."""
    return optax.chain(
        groups.add_decayed_weights(decay_mask),
        scale_by_adam(config.optimizer),
        groups.scale_by_learning_rate(learning_rate),
    )


def scale_by_adam(config: OptimizerConfig) -> optax.GradientTransformation:
    if config.amsgrad or not config.bias_correction or config.first_moment != "float32":
        return scale_by_adam_variant(config)
    return optax.scale_by_adam(config.beta1, config.beta2, config.eps)


class AdamVariantState(NamedTuple):
    count: Any
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates | None


def scale_by_adam_variant(config: OptimizerConfig) -> optax.GradientTransformation:
    """What optax lacks.

    AMSGrad takes its maximum before the bias correction, as in PyTorch. The correction may be left out. A first moment
    in bf16 is only stored so: in that type a decay of 0.9 would be 0.898.
    """
    stored_dtype = jnp.dtype(config.first_moment)

    def init(params: optax.Params) -> AdamVariantState:
        return AdamVariantState(
            count=jnp.int32(0),
            mu=optax.tree.zeros_like(params, stored_dtype),
            nu=optax.tree.zeros_like(params),
            nu_max=optax.tree.zeros_like(params) if config.amsgrad else None,
        )

    def direction(first: Array, second: Array) -> Array:
        return first / (jnp.sqrt(second) + config.eps)

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, AdamVariantState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, optax.tree.cast(state.mu, jnp.float32), config.beta1, 1)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, config.beta2, 2)
        nu_max = jax.tree.map(jnp.maximum, state.nu_max, nu) if config.amsgrad else None
        first = mu
        second = nu_max if config.amsgrad else nu
        if config.bias_correction:
            first = optax.tree.bias_correction(first, config.beta1, count)
            second = optax.tree.bias_correction(second, config.beta2, count)
        new_state = AdamVariantState(count, optax.tree.cast(mu, stored_dtype), nu, nu_max)
        return jax.tree.map(direction, first, second), new_state

    return optax.GradientTransformation(init, update)
