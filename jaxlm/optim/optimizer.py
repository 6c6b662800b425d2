"""The optax chain: clip, find a direction with the decay in it, and step along that.

The parts take the run's `step` and count none themselves, so a skipped update cannot delay a schedule.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config.schema import Config, OptimizerConfig
from jaxlm.optim.directions import Arrays, find_directions, norm
from jaxlm.optim.groups import Multipliers, is_special
from jaxlm.optim.schedule import decay_schedule, group_schedule, rate_schedule


def clip(config: OptimizerConfig) -> optax.GradientTransformation:
    """AdamH clips its matrices and the rest each by itself."""
    whole = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()

    def in_two(grads: Any, params: Any) -> Any:
        own, rest = ({n: x for n, x in grads.items() if is_special("adamh", n) == side} for side in (True, False))
        return {name: x for part in (own, rest) for name, x in whole.update(part, optax.EmptyState())[0].items()}

    return optax.stateless(in_two) if config.name == "adamh" else whole


def moved(optimizer: str, name: str, weight: Array, direction: Array, rate: Array) -> Array:
    """The change in one parameter."""
    if optimizer == "lamb" and not name.endswith(".bias"):
        size, length = norm(weight), norm(direction)
        return -rate * jnp.where((size == 0) | (length == 0), 1, size / length) * direction
    if optimizer == "adamh" and is_special(optimizer, name):  # it stays on its sphere
        ahead = weight - rate * direction * norm(weight) / jnp.maximum(norm(direction), 1e-10)
        return ahead * (norm(weight) / jnp.maximum(norm(ahead), 1e-10)) - weight
    return -rate * direction


def make_optimizer(config: Config, scales: Mapping[str, Multipliers]) -> optax.GradientTransformationExtraArgs:
    kind = config.optimizer.name

    def decayed(directions: Arrays, params: Arrays, step: Array) -> Arrays:
        decay, exempt = decay_schedule(config)(step), [n for n in scales if kind == "adamh" and is_special(kind, n)]
        return directions | {
            n: directions[n] + decay * x.decay * params[n] for n, x in scales.items() if n not in exempt
        }

    def descend(directions: Any, state: Any, params: Any, *, step: Array, rate_factor: Any = 1, **_: Any) -> Any:
        common = rate_schedule(config)(step) * rate_factor
        rates = {
            x: common * x.rate if x.floor is None else group_schedule(config, x.rate, x.floor)(step) * rate_factor
            for x in dict.fromkeys(scales.values())
        }
        return {name: moved(kind, name, params[name], directions[name], rates[x]) for name, x in scales.items()}, state

    # The names are part of the checkpoint format.
    return optax.named_chain(
        ("clip", clip(config.optimizer)),
        ("direction", find_directions(config, decayed)),
        ("descend", optax.GradientTransformationExtraArgs(optax.init_empty_state, descend)),
    )
