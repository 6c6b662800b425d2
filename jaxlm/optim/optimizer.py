"""The optax chain: clip, find a direction, then decay and step along it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config.schema import Config, OptimizerConfig
from jaxlm.optim.groups import Multipliers
from jaxlm.optim.schedule import decay_schedule, rate_schedule


def adam(config: OptimizerConfig) -> optax.GradientTransformation:
    """A first moment in bf16 is only stored so. Optax would decay it in bf16 too, where 0.9 is 0.898."""
    inner = optax.scale_by_adam(config.beta1, config.beta2, config.eps, mu_dtype=config.first_moment)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return inner.update(grads, state._replace(mu=optax.tree.cast(state.mu, jnp.float32)), params)

    return optax.GradientTransformation(inner.init, update)


DIRECTIONS: dict[str, Callable[[OptimizerConfig], optax.GradientTransformation]] = {
    "adamw": adam,
    "lamb": adam,
    "sgd": lambda config: optax.identity(),
}


def norm(x: Array) -> Array:
    """Of a vector, or of each matrix in a stack."""
    return jnp.sqrt(jnp.sum(x * x, axis=tuple(range(x.ndim))[-2:], keepdims=True))


def trust_ratio(weight: Array, update: Array) -> Array:
    size, step = norm(weight), norm(update)
    return jnp.where((size == 0) | (step == 0), 1, size / step)


def descend(config: Config, scales: Mapping[str, Multipliers]) -> optax.GradientTransformationExtraArgs:
    """Turns directions into updates. It takes the run's `step` and counts none itself, so a skip cannot delay it."""

    def update(
        directions: Any, state: Any, params: Any, *, step: Array, rate_factor: Any = 1, **_: Any
    ) -> tuple[Any, Any]:
        rate, decay = rate_schedule(config)(step) * rate_factor, decay_schedule(config)(step)

        def one(name: str, scale: Multipliers) -> Array:
            direction = directions[name] + decay * scale.decay * params[name]
            if config.optimizer.name == "lamb" and not name.endswith(".bias"):
                direction *= trust_ratio(params[name], direction)
            return -rate * scale.rate * direction

        return {name: one(name, scale) for name, scale in scales.items()}, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def make_optimizer(config: Config, scales: Mapping[str, Multipliers]) -> optax.GradientTransformationExtraArgs:
    clip_norm = config.optimizer.clip_norm
    # The names are part of the checkpoint format.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()),
        ("direction", DIRECTIONS[config.optimizer.name](config.optimizer)),
        ("descend", descend(config, scales)),
    )
