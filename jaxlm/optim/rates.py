"""What a schedule's rates come to, on the host: for plans, and for warnings before a run starts."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.resolve import Phase, phases, warmup_of
from jaxlm.config.schema import Config
from jaxlm.optim.schedule import rate_schedule

DEAD_SHARE = 0.01  # of the peak: steps at a lower rate are wasted


def rates_at(config: Config, *steps: int) -> list[float]:
    """After so many steps. Rounded to the digits that fp32 gets right."""
    rates = jax.jit(rate_schedule(config))(np.array(steps, np.int32))
    return [float(f"{rate:.6g}") for rate in rates.tolist()]


def rate_reached(config: Config, step: int) -> float:
    """The rate after `step` steps. Where one stage ends and another begins, it is the first one's."""
    begun = sum(phase.start < step for phase in phases(config))
    return rates_at(replace(config, stages=config.stages[: max(begun, 1)]), step)[0]


def first_and_last_rates(config: Config, start: int = 0) -> list[dict[str, Any]]:
    """Of each stage, without the run's first `start` steps."""
    rows = []
    for phase in phases(config):
        first = max(phase.start, start)
        end = phase.start + phase.steps
        if first < end:
            first_lr, last_lr = rates_at(config, first, end - 1)
            rows.append(dict(name=phase.name, first_step=first + 1, last_step=end, first_lr=first_lr, last_lr=last_lr))
    return rows


def length_in_unit(config: Config, phase: Phase) -> int:
    if phase.schedule.unit == "steps":
        return phase.steps
    sizes = batch_sizes(config.train)
    return sizes.samples_before(phase.start + phase.steps) - sizes.samples_before(phase.start)


def decay_end(config: Config, phase: Phase) -> int | None:
    """The steps of the run after which that stage's rate is at its floor. None if it never gets there."""
    schedule = phase.schedule
    if schedule.kind == "constant" or (schedule.kind == "inverse_sqrt" and not schedule.decay_until):
        return None
    if not schedule.decay_until:
        return phase.start + phase.steps
    end = max(schedule.decay_until, schedule.warmup_steps)
    if schedule.unit == "steps":
        return phase.start + end
    sizes = batch_sizes(config.train)
    return sizes.steps_for(sizes.samples_before(phase.start) + end)


def floor_steps(config: Config, phase: Phase, start: int) -> range:
    """The stage's steps after the run's first `start` that come after its decay, as `metrics.jsonl` numbers them."""
    end = decay_end(config, phase)
    return range(0) if end is None else range(max(end, start) + 1, phase.start + phase.steps + 1)


def has_dead_floor(phase: Phase) -> bool:
    return phase.schedule.min_lr < DEAD_SHARE * phase.lr


def describe_floor_steps(phase: Phase, steps: range) -> str:
    return f"steps {steps[0]:,} to {steps[-1]:,} would train at a rate of {phase.schedule.min_lr:g}"


def schedule_key(config: Config, index: int, name: str) -> str:
    """The key that gives stage `index` that setting."""
    is_own = config.stages and getattr(config.stages[index].schedule, name, None) is not None
    return f"stages.{index}.schedule.{name}" if is_own else f"schedule.{name}"


def warmup_warning(config: Config, index: int, phase: Phase) -> str | None:
    schedule = phase.schedule
    length = length_in_unit(config, phase)
    warmup = warmup_of(schedule, schedule.decay_until or length)
    key = schedule_key(config, index, "warmup_share" if schedule.warmup_share else "warmup_steps")
    if index and warmup and key.startswith("schedule."):
        return (
            f"Stage {phase.name} inherits {key}, so at step {phase.start + 1:,} the rate drops to "
            f"{schedule.warmup_from:g} and warms up again, for {warmup:,} {schedule.unit}. For a cool-down, set "
            f"stages.{index}.schedule.warmup_steps to 0. To keep the warm-up, set it to {warmup}."
        )
    if warmup >= length:
        whole = f"stage {phase.name}" if config.stages else "the run"
        return (
            f"The warm-up ({warmup:,} {schedule.unit}) takes all of {whole} ({length:,}), so the rate never reaches "
            f"its peak of {phase.lr:g}. Lower {key}."
        )
    return None


def schedule_warnings(config: Config, start: int = 0) -> list[str]:
    """Of what is seldom meant, in the steps after the first `start`."""
    warnings = []
    for index, phase in enumerate(phases(config)):
        if phase.start + phase.steps <= start:
            continue
        warmup = warmup_warning(config, index, phase)
        if warmup:
            warnings.append(warmup)
        idle = floor_steps(config, phase, start)
        if idle and has_dead_floor(phase):
            key = schedule_key(config, index, "decay_until")
            warnings.append(
                f"The decay ends at {key} ({phase.schedule.decay_until:,}), so {describe_floor_steps(phase, idle)}."
            )
    return warnings
