"""The learning rate and the weight decay as functions of the steps taken."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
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


class Progress(NamedTuple):
    """Where a run stands at one step."""

    step: ArrayLike = 0  # steps taken
    skipped: ArrayLike = 0  # those of them whose update the guards threw away
    rate_factor: ArrayLike = 1.0  # what the guards have cut the learning rate to

    def adjust(self, schedule: Schedule, configured: Schedule | None = None) -> Schedule:
        """The schedule as an optax transform must see it.

        A transform's count is thrown away with a skipped update, while the data moves on, so the skipped steps are
        added back. A plain number is no such count: it asks for the configured rate at that step. That comes from
        `configured`, if the numbers of `schedule` are traced.
        """

        def learning_rate(count: ArrayLike) -> Array:
            if isinstance(count, jax.Array):
                return schedule(count + self.skipped) * self.rate_factor
            with jax.ensure_compile_time_eval():
                return (configured or schedule)(count)

        return learning_rate


class Rates(NamedTuple):
    """The levels of one stage's learning rate. The differences are taken before anything is rounded to fp32."""

    first: ArrayLike
    rise: ArrayLike
    peak: ArrayLike
    fall: ArrayLike
    floor: ArrayLike


class Decays(NamedTuple):
    """The levels of one stage's weight decay."""

    floor: ArrayLike
    fall: ArrayLike | None  # None: it is constant


class Position(NamedTuple):
    """Within a stage. The first two are in the schedule's unit."""

    taken: Array
    warmup: float
    decay_factor: Array  # from 1 to 0


def samples_between(sizes: BatchSizes, start: int, step: Array) -> Array:
    """The sequences that the steps from `start` up to `step` take. In fp32, since a run may take more than 2^31."""
    ends = [stretch.step for stretch in sizes.stretches[1:]] + [MAX_STEPS]
    firsts = np.maximum([stretch.step for stretch in sizes.stretches], start)
    taken = jnp.maximum(jnp.minimum(step[..., None], np.array(ends)) - firsts, 0)
    return (taken * np.array([stretch.size for stretch in sizes.stretches], np.float32)).sum(-1)


def position_in(config: Config, phase: Phase, step: Array) -> Position:
    """Here and below, `step` counts from the stage's start."""
    schedule = phase.schedule
    if schedule.unit == "samples":
        sizes = batch_sizes(config.train)
        taken = samples_between(sizes, phase.start, phase.start + step)
        total = sizes.samples_before(phase.start + phase.steps) - sizes.samples_before(phase.start)
        if config.train.samples and not config.stages:
            total = config.train.samples
    else:
        taken = step
        total = phase.steps
    end = schedule.decay_until or total
    warmup = warmup_of(schedule, end)
    length = end - max(warmup, int(round(schedule.hold_share * total, 6)))
    if schedule.kind == "wsd":
        length = min(length, schedule.decay_steps or end // 5)
    left = float(end) - taken if schedule.unit == "samples" else min(end, MAX_STEPS) - taken
    ahead = jnp.clip(left / float(max(length, 1)), 0, 1)
    return Position(taken, float(warmup), SHAPES[schedule.kind](ahead))


def rates_of(phase: Phase, peak: float, floor: float) -> Rates:
    first = phase.schedule.warmup_from
    rates = Rates(first, peak - first, peak, peak - floor, floor)
    if phase.schedule.kind == "constant":  # added in the step, it would change how the warm-up's own sum is rounded
        return rates._replace(peak=float(np.float32(floor) + np.float32(peak - floor)))
    return rates


def stage_rates(config: Config) -> tuple[Rates, ...]:
    return tuple(rates_of(phase, phase.lr, phase.schedule.min_lr) for phase in phases(config))


def group_rates(config: Config, multiplier: float, min_lr: float) -> tuple[Rates, ...]:
    """For a group with a floor of its own."""
    return tuple(rates_of(phase, phase.lr * multiplier, min_lr) for phase in phases(config))


def stage_decays(config: Config) -> tuple[Decays, ...]:
    floor = config.schedule.min_weight_decay
    peaks = [phase.weight_decay for phase in phases(config)]
    return tuple(Decays(peak, None) if floor is None else Decays(floor, peak - floor) for peak in peaks)


@functools.cache
def xla_joins_constant_factors() -> bool:
    """Whether this version, on this kind of device, computes `3 * (x / 7)` as `(3 / 7) * x`."""
    probe = jax.jit(lambda x: 3 * (x / 7)).lower(jax.ShapeDtypeStruct((), jnp.float32))
    return (probe.compile().as_text() or "").count(" multiply(") == 1


def warmup_rate(shape: str, rates: Rates, taken: Array, warmup: float) -> ArrayLike:
    done = taken if shape == "linear" else jnp.log1p(taken)
    whole = max(warmup, 1) if shape == "linear" else np.log(max(warmup, 2))
    # A rate must have the same bits whether its levels are a step's arguments or its constants.
    if isinstance(rates.rise, jax.Array) and xla_joins_constant_factors():
        return rates.first + (rates.rise / whole) * done
    return rates.first + rates.rise * (done / whole)


def phase_rate(config: Config, phase: Phase, rates: Rates, step: Array) -> Array:
    schedule = phase.schedule
    taken, warmup, factor = position_in(config, phase, step)
    if schedule.kind == "inverse_sqrt":
        has_not_ended = taken <= float(schedule.decay_until or math.inf)
        factor = jnp.sqrt(max(warmup, 1) / jnp.maximum(taken, 1)) * has_not_ended
    elif schedule.exponent != 1:
        factor = factor**schedule.exponent
    decayed: ArrayLike
    if schedule.kind in ("inverse_sqrt", "linear_floored"):
        decayed = jnp.maximum(rates.peak * factor, rates.floor)
    elif schedule.kind == "constant":
        decayed = rates.peak * factor
    else:
        decayed = rates.floor + rates.fall * factor
    return jnp.where(taken < warmup, warmup_rate(schedule.warmup_shape, rates, taken, warmup), decayed)


def phase_decay(config: Config, phase: Phase, decays: Decays, step: Array) -> ArrayLike:
    if decays.fall is None:
        return decays.floor
    factor = position_in(config, phase, step).decay_factor ** phase.schedule.weight_decay_exponent
    return decays.floor + decays.fall * factor


def join_phases(config: Config, levels: Sequence[Any], value: Callable[..., ArrayLike]) -> Schedule:
    parts = phases(config)
    joined = optax.join_schedules(
        schedules=[functools.partial(value, config, phase, own) for phase, own in zip(parts, levels, strict=True)],
        boundaries=[phase.start for phase in parts[1:]],
    )
    return lambda step: jnp.asarray(joined(jnp.asarray(step)), jnp.float32)


def rate_schedule(config: Config, rates: Sequence[Rates] | None = None) -> Schedule:
    """The config gives its shape, and its levels too unless `rates` do."""
    return join_phases(config, rates or stage_rates(config), phase_rate)


def decay_schedule(config: Config, decays: Sequence[Decays] | None = None) -> Schedule:
    return join_phases(config, decays or stage_decays(config), phase_decay)
