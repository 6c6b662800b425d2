"""The learning rate and the weight decay as functions of the steps taken. Stages are branches of one function."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlm.config.batch_sizes import BatchSizes, batch_sizes
from jaxlm.config.resolve import MAX_STEPS, Phase, phases, warmup_of
from jaxlm.config.schema import Config

Schedule = Callable[[ArrayLike], Array]

# From the share of the decay that is still ahead to the height between floor and peak.
# The sine is (1 + cos) / 2 in a form that keeps its precision near the floor.
SHAPES: dict[str, Callable[[Array], Array]] = {
    "cosine": lambda ahead: jnp.sin(jnp.pi / 2 * ahead) ** 2,
    "linear": lambda ahead: ahead,
    "linear_floored": lambda ahead: ahead,
    "wsd": lambda ahead: ahead,
    "constant": jnp.ones_like,
    "inverse_sqrt": jnp.ones_like,
}


def samples_between(sizes: BatchSizes, start: int, step: Array) -> Array:
    """The sequences that the steps from `start` up to `step` take. In fp32, since a run may take more than 2^31."""
    ends = [stretch.step for stretch in sizes.stretches[1:]] + [MAX_STEPS]
    firsts = np.maximum([stretch.step for stretch in sizes.stretches], start)
    taken = jnp.maximum(jnp.minimum(step[..., None], np.array(ends)) - firsts, 0)
    return (taken * np.array([stretch.size for stretch in sizes.stretches], np.float32)).sum(-1)


def progress(config: Config, phase: Phase, step: Array) -> tuple[Array, float, Array]:
    """In the schedule's unit, what is behind and the warm-up's length. Then the decay's factor, from 1 to 0."""
    schedule, taken, total = phase.schedule, step - phase.start, phase.steps
    if schedule.unit == "samples":
        sizes = batch_sizes(config.train)
        taken = samples_between(sizes, phase.start, step)
        total = sizes.samples_before(phase.start + phase.steps) - sizes.samples_before(phase.start)
        total = total if config.stages else config.train.samples or total
    end = schedule.decay_until or total
    warmup = warmup_of(schedule, end)
    length = end - max(warmup, int(round(schedule.hold_share * total, 6)))
    if schedule.kind == "wsd":
        length = min(length, schedule.decay_steps or end // 5)
    left = float(end) - taken if schedule.unit == "samples" else min(end, MAX_STEPS) - taken
    return taken, float(warmup), SHAPES[schedule.kind](jnp.clip(left / float(max(length, 1)), 0, 1))


def phase_rate(config: Config, phase: Phase, step: Array) -> Array:
    schedule, (taken, warmup, factor) = phase.schedule, progress(config, phase, step)
    factor = factor if schedule.exponent == 1 else factor**schedule.exponent
    if schedule.kind == "inverse_sqrt":
        factor = jnp.sqrt(max(warmup, 1) / jnp.maximum(taken, 1)) * (taken <= float(schedule.decay_until or "inf"))
    if schedule.kind in ("inverse_sqrt", "linear_floored"):
        decayed = jnp.maximum(phase.lr * factor, schedule.min_lr)
    else:
        decayed = schedule.min_lr + (phase.lr - schedule.min_lr) * factor
    risen = taken / max(warmup, 1) if schedule.warmup_shape == "linear" else jnp.log1p(taken) / np.log(max(warmup, 2))
    return jnp.where(taken < warmup, schedule.warmup_from + (phase.lr - schedule.warmup_from) * risen, decayed)


def phase_decay(config: Config, phase: Phase, step: Array) -> ArrayLike:
    if (floor := phase.schedule.min_weight_decay) is None:
        return phase.weight_decay
    return (
        floor + (phase.weight_decay - floor) * progress(config, phase, step)[2] ** phase.schedule.weight_decay_exponent
    )


def by_phase(phases: Sequence[Phase], value: Callable[[Phase, Array], ArrayLike]) -> Schedule:
    def schedule(step: ArrayLike) -> Array:
        step = jnp.asarray(step)
        result = jnp.asarray(value(phases[0], step), jnp.float32)
        for phase in phases[1:]:
            result = jnp.where(step >= phase.start, value(phase, step), result)
        return result

    return schedule


def rate_schedule(config: Config) -> Schedule:
    return by_phase(phases(config), functools.partial(phase_rate, config))


def decay_schedule(config: Config) -> Schedule:
    return by_phase(phases(config), functools.partial(phase_decay, config))


def group_schedule(config: Config, multiplier: float, floor: float) -> Schedule:
    """For a group with a floor of its own."""
    own = [replace(p, lr=p.lr * multiplier, schedule=replace(p.schedule, min_lr=floor)) for p in phases(config)]
    return by_phase(own, functools.partial(phase_rate, config))
