"""What becomes of the learning rate when a run goes on from a checkpoint under another schedule or length."""

import math
from dataclasses import replace
from pathlib import Path

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.integrity import Damaged, has_optimizer, read_manifest, steps_in
from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.resolve import Phase, phases
from jaxlm.config.schema import Config
from jaxlm.optim.rates import (
    decay_end,
    describe_floor_steps,
    floor_steps,
    has_dead_floor,
    rate_reached,
    rates_at,
    schedule_key,
)

SMALLEST_JUMP = 1e-3  # as a share of the rate


def rate_jump(old: Config, new: Config, step: int) -> str | None:
    """In words, if the new schedule does not go on from the rate that the old one has reached after `step` steps."""

    def course(config: Config) -> Phase:
        return next(replace(phase, sources=()) for phase in reversed(phases(config)) if phase.start <= step)

    if course(old) == course(new) and batch_sizes(old.train) == batch_sizes(new.train):
        return None
    before = rate_reached(old, step)
    (after,) = rates_at(new, step)
    if math.isclose(before, after, rel_tol=SMALLEST_JUMP):
        return None
    return f"At step {step + 1:,} the learning rate jumps from {before:.4g} to {after:.4g}."


def has_decayed(config: Config, step: int) -> bool:
    """Whether the run has finished, at the floor of a decay."""
    end = decay_end(config, phases(config)[-1])
    return end is not None and step >= max(end, config.train.steps)


def wasted_steps(old: Config, new: Config, step: int) -> str | None:
    """In words, if a run that has been made longer would spend the added steps at the floor of its decay.

    A cosine or a line may go on at a floor that still trains. Under WSD the way on is from before the decay.
    """
    last = phases(new)[-1]
    idle = floor_steps(new, last, step)
    is_wasted = has_dead_floor(last) or (last.schedule.kind == "wsd" and has_decayed(old, step))
    if not (idle and is_wasted and new.train.steps > old.train.steps):
        return None
    return f"The decay ends at step {decay_end(new, last):,}, so {describe_floor_steps(last, idle)}"


def way_to_move_the_decay(asked: Config) -> str:
    index = len(phases(asked)) - 1
    if phases(asked)[index].schedule.decay_until:
        return f"--config.{schedule_key(asked, index, 'decay_until')}=None "
    return ""


def last_at_full_rate(config: Config, folder: Path) -> int | None:
    """Of the checkpoints that a branch can take, the newest among those with the highest rate."""
    rates = {}
    for step in steps_in(folder):
        try:
            if has_optimizer(read_manifest(folder / str(step))):
                rates[step] = rate_reached(config, step)
        except Damaged:
            continue
    return max(reversed(rates), key=rates.__getitem__, default=None)


def refuse_longer_run(reason: str, old: Config, asked: Config, workdir: Path) -> ConfigError:
    folder = workdir / "checkpoints"
    step = last_at_full_rate(old, folder)
    moved = way_to_move_the_decay(asked)
    return ConfigError(
        f"{reason}, and their checkpoints would replace the earlier ones. Nothing was changed. Choose one:\n"
        f"  Branch, and keep this run as it is: add {moved}--config.train.branch_from="
        f"{folder / str('STEP' if step is None else step)} with another --workdir.\n"
        f"  Follow a schedule of the new length, whose rate may jump: add {moved}--config.resume.schedule=new.\n"
        "  Train at that floor: add --config.resume.schedule=stored."
    )
