"""`schedule.kind=cooldown`: a branch's rate falls from its parent's at the fork to the floor at the new end."""

import logging
import operator
from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config

REPLACED = ("optimizer.lr", "schedule.decay_until", "schedule.decay_steps", "schedule.hold_share")

log = logging.getLogger("jaxlm")


def with_cooldown(config: Config, fork: int, rate: float) -> Config:
    """States it as the WSD schedule that it is, which is all that the step and the stored config know."""
    if config.schedule.kind != "cooldown":
        return config
    if rate <= config.schedule.min_lr:
        raise ConfigError(
            f"At step {fork:,} the parent's rate is {rate:g}, which is not above schedule.min_lr "
            f"({config.schedule.min_lr:g}), so there is nothing to cool down. Lower that key, or set "
            "train.branch_from to a checkpoint from before the parent's decay."
        )
    schedule = replace(
        config.schedule,
        kind="wsd",
        unit="steps",
        warmup_steps=0,
        warmup_share=None,
        hold_share=0.0,
        decay_until=None,
        decay_steps=max(config.train.steps - fork, 1),
    )
    optimizer = config.optimizer
    adam_lr = optimizer.adam_lr and optimizer.adam_lr * (rate / optimizer.lr)
    return resolve(replace(config, schedule=schedule, optimizer=replace(optimizer, lr=rate, adam_lr=adam_lr)))


def warn_of_replaced_keys(config: Config, parents: Config) -> None:
    """Those that the parent had too are only what its config file says."""
    if config.schedule.kind != "cooldown":
        return
    for key in REPLACED:
        value_of = operator.attrgetter(key)
        if value_of(config) not in (value_of(parents), None):
            log.warning(
                f"{key} ({value_of(config)}) has no effect: a cool-down falls from the parent's rate at the fork "
                "until train.steps. For another course, set schedule.kind to wsd."
            )
