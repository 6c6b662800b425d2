"""The learning rate and the weight decay as functions of the steps taken. Stages are branches of one function."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlm.config.resolve import Phase

Schedule = Callable[[ArrayLike], Array]

# From the share of the decay that is still ahead to the height between floor and peak.
# The sine is (1 + cos) / 2 in a form that keeps its precision near the floor.
SHAPES: dict[str, Callable[[Array], Array]] = {
    "cosine": lambda ahead: jnp.sin(jnp.pi / 2 * ahead) ** 2,
    "linear": lambda ahead: ahead,
    "wsd": lambda ahead: ahead,
    "constant": jnp.ones_like,
}


def phase_rate(phase: Phase, step: Array) -> Array:
    schedule, taken = phase.schedule, step - phase.start
    warmup, end = schedule.warmup_steps, schedule.decay_until or phase.steps
    length = end - warmup
    if schedule.kind == "wsd":
        length = min(length, schedule.decay_steps or end // 5)
    ahead = jnp.clip((end - taken) / max(length, 1), 0, 1)
    decayed = schedule.min_lr + (phase.lr - schedule.min_lr) * SHAPES[schedule.kind](ahead)
    return jnp.where(taken < warmup, phase.lr * (taken / max(warmup, 1)), decayed)


def by_phase(phases: Sequence[Phase], value: Callable[[Phase, Array], ArrayLike]) -> Schedule:
    def schedule(step: ArrayLike) -> Array:
        step = jnp.asarray(step)
        result = jnp.asarray(value(phases[0], step), jnp.float32)
        for phase in phases[1:]:
            result = jnp.where(step >= phase.start, value(phase, step), result)
        return result

    return schedule


def rate_schedule(phases: Sequence[Phase]) -> Schedule:
    return by_phase(phases, phase_rate)


def decay_schedule(phases: Sequence[Phase]) -> Schedule:
    return by_phase(phases, lambda phase, _: phase.weight_decay)
