"""The rates, the weight decay and the seed, which a compiled step takes as an argument and not as constants.

So runs that differ only in them can share one program. Code that is traced must read them from here, and never from the
config: `without_hyperparameters` names the keys.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxlm.config.schema import Config
from jaxlm.optim.schedule import Decays, Rates, group_rates, stage_decays, stage_rates


class RateGroup(NamedTuple):
    """What the weights with one learning rate have in common."""

    multiplier: float
    min_lr: float | None  # None: the schedule's own, multiplied like the rate
    is_at_adam_lr: bool = False


class Hyperparameters(NamedTuple):
    rates: tuple[Rates, ...]  # for each stage
    decays: tuple[Decays, ...]
    # By a `RateGroup`'s repr, since a tree's keys must sort.
    multipliers: dict[str, ArrayLike]  # of the groups that follow `rates`
    own_rates: dict[str, tuple[Rates, ...]]  # of those with a floor of their own
    seed: ArrayLike  # of dropout


def hyperparameters_of(config: Config, groups: Iterable[RateGroup]) -> Hyperparameters:
    optimizer = config.optimizer
    multipliers: dict[str, ArrayLike] = {}
    own_rates = {}
    for group in groups:
        variants = {group: group.multiplier}
        if optimizer.adam_lr is not None:
            variants[group._replace(is_at_adam_lr=True)] = group.multiplier * (optimizer.adam_lr / optimizer.lr)
        for variant, multiplier in variants.items():
            if variant.min_lr is None:
                multipliers[repr(variant)] = multiplier
            else:
                own_rates[repr(variant)] = group_rates(config, multiplier, variant.min_lr)
    seed = np.uint32(config.train.seed)
    return Hyperparameters(stage_rates(config), stage_decays(config), multipliers, own_rates, seed)


def without_hyperparameters(config: Config) -> Config:
    """With 0 for each key that `Hyperparameters` stands for. Whether `adam_lr` and `min_weight_decay` are set stays."""

    def zero_if_set(value: float | None) -> float | None:
        return None if value is None else 0.0

    optimizer = replace(config.optimizer, lr=0.0, adam_lr=zero_if_set(config.optimizer.adam_lr), weight_decay=0.0)
    min_weight_decay = zero_if_set(config.schedule.min_weight_decay)
    schedule = replace(config.schedule, warmup_from=0.0, min_lr=0.0, min_weight_decay=min_weight_decay)
    stages = tuple(
        replace(stage, lr=0.0, weight_decay=0.0, schedule=replace(stage.schedule, min_lr=0.0))
        for stage in config.stages
    )
    return replace(config, optimizer=optimizer, schedule=schedule, stages=stages, train=replace(config.train, seed=0))
