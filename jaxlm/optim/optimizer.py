"""The optax chain: clip, find a direction, then decay and step along it."""

from collections.abc import Callable, Mapping
from typing import Any

import optax
from jax import Array

from jaxlm.config.schema import Config, OptimizerConfig
from jaxlm.optim.groups import Multipliers
from jaxlm.optim.schedule import decay_schedule, rate_schedule

DIRECTIONS: dict[str, Callable[[OptimizerConfig], optax.GradientTransformation]] = {
    "adamw": lambda config: optax.scale_by_adam(config.beta1, config.beta2, config.eps),
    "sgd": lambda config: optax.identity(),
}


def descend(config: Config, scales: Mapping[str, Multipliers]) -> optax.GradientTransformationExtraArgs:
    """Turns directions into updates. It takes the run's `step` and counts none itself, so a skip cannot delay it."""

    def update(
        directions: Any, state: Any, params: Any, *, step: Array, rate_factor: Any = 1, **_: Any
    ) -> tuple[Any, Any]:
        rate, decay = rate_schedule(config)(step) * rate_factor, decay_schedule(config)(step)
        return {
            name: -rate * scale.rate * (directions[name] + decay * scale.decay * params[name])
            for name, scale in scales.items()
        }, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def make_optimizer(config: Config, scales: Mapping[str, Multipliers]) -> optax.GradientTransformationExtraArgs:
    clip_norm = config.optimizer.clip_norm
    # The names are part of the checkpoint format.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()),
        ("direction", DIRECTIONS[config.optimizer.name](config.optimizer)),
        ("descend", descend(config, scales)),
    )
