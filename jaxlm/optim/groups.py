"""Parameter groups: which weights train, and each one's multipliers of the learning rate and the weight decay."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import optax

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import Config, Group
from jaxlm.model.params import ParamSpec, Specs, mup_ratio
from jaxlm.optim.hyperparameters import Hyperparameters, RateGroup
from jaxlm.optim.schedule import Progress, decay_schedule, rate_schedule

Mask = dict[str, bool]
Setting = TypeVar("Setting", bound=Hashable)
UNGROUPED = Group("ungrouped", "")


class Multipliers(NamedTuple):
    """From a weight's group, its depth and muP."""

    rate: float
    decay: float
    min_lr: float | None  # None: the schedule's own, multiplied like the rate


def group_of(config: Config, name: str) -> Group:
    return next((group for group in config.optimizer.groups if re.search(group.pattern, name)), UNGROUPED)


def check_groups(config: Config, specs: Specs) -> None:
    for i, group in enumerate(config.optimizer.groups):
        roles = {spec.role for name, spec in specs.items() if re.search(group.pattern, name)}
        if roles == {"balance_bias"}:
            raise ConfigError(
                f"optimizer.groups.{i}.pattern ({group.pattern!r}) matches only balance biases, which no optimizer "
                "moves. Leave the group out, and set model.moe.balance_rate: 0 holds them still."
            )
        if not roles:
            names = [name for name, spec in specs.items() if not spec.layer]
            raise ConfigError(
                f"optimizer.groups.{i}.pattern ({group.pattern!r}) of the group {group.name!r} matches no parameter. "
                f"Their names are {', '.join(names)}, and so on for each layer."
            )


def trainable_names(config: Config, specs: Specs) -> frozenset[str]:
    """The weights that have gradients and optimizer state. The rest are frozen, by their spec or by their group."""
    check_groups(config, specs)

    def trains(name: str, spec: ParamSpec) -> bool:
        group = group_of(config, name)
        return spec.trainable and spec.role != "fp8_scales" and bool(group.lr_multiplier or group.min_lr)

    names = frozenset(name for name, spec in specs.items() if trains(name, spec))
    if not names:
        raise ConfigError(
            "Every weight is frozen, by an lr_multiplier of 0 in optimizer.groups or by the model, so nothing would "
            "train. The first group that matches a weight wins: put one for the weights that train before the others."
        )
    return names


def layers_below_head(spec: ParamSpec, layers: int) -> int:
    if spec.layer is not None:
        return max(layers - spec.layer, 0)  # multi-token prediction's blocks are a part of the head
    return layers + 1 if spec.stage == "embedding" else 0


def multipliers_of(config: Config, name: str, spec: ParamSpec) -> Multipliers:
    group = group_of(config, name)
    by_depth = config.optimizer.layer_lr_decay ** layers_below_head(spec, config.model.layers)
    width_ratio = mup_ratio(config.model, spec)
    return Multipliers(
        rate=group.lr_multiplier * by_depth / width_ratio,
        decay=group.decay_multiplier * width_ratio,
        min_lr=None if group.min_lr is None else group.min_lr / width_ratio,
    )


def partition_by(
    settings: Mapping[str, Setting], make: Callable[[Setting], optax.GradientTransformation]
) -> optax.GradientTransformation:
    """One transform for each set of weights that share a setting."""
    labels = {setting: label for label, setting in enumerate(dict.fromkeys(settings.values()))}
    transforms: dict[Hashable, optax.GradientTransformation] = {label: make(x) for x, label in labels.items()}
    if len(transforms) == 1:
        return transforms[0]
    return optax.partition(transforms, {name: labels[setting] for name, setting in settings.items()})


@dataclass(frozen=True)
class ParamGroups:
    """The weights that train, and the transforms that give each its own learning rate and weight decay in one step."""

    config: Config
    specs: Specs
    multipliers: Mapping[str, Multipliers]
    progress: Progress
    hyperparameters: Hyperparameters

    def mask(self, is_chosen: Callable[[ParamSpec], bool]) -> Mask:
        return {name: is_chosen(spec) for name, spec in self.specs.items()}

    def decay_mask(self) -> Mask:
        may_decay = self.mask(lambda spec: spec.is_matrix or self.config.optimizer.decay_vectors)
        return {name: may_decay[name] and x.decay > 0 for name, x in self.multipliers.items()}

    def add_decayed_weights(self, mask: Mask) -> optax.GradientTransformation:
        weight_decay = decay_schedule(self.config, self.hyperparameters.decays)(self.progress.step)

        def add_decay(multiplier: float) -> optax.GradientTransformation:
            return optax.add_decayed_weights(weight_decay * multiplier, mask)

        return partition_by({name: x.decay for name, x in self.multipliers.items()}, add_decay)

    def scale_by_learning_rate(
        self, learning_rate: optax.Schedule, at_adam_lr: Mask | None = None
    ) -> optax.GradientTransformation:
        """The weights in `at_adam_lr` peak at `optimizer.adam_lr`, if that is set."""
        apart = at_adam_lr if at_adam_lr and self.config.optimizer.adam_lr is not None else {}

        def scale(group: RateGroup) -> optax.GradientTransformation:
            if group.min_lr is None:
                multiplier = self.hyperparameters.multipliers[repr(group)]
                return optax.scale_by_learning_rate(lambda count: learning_rate(count) * multiplier)
            own_schedule = rate_schedule(self.config, self.hyperparameters.own_rates[repr(group)])
            return optax.scale_by_learning_rate(self.progress.adjust(own_schedule))

        groups = {name: RateGroup(x.rate, x.min_lr, apart.get(name, False)) for name, x in self.multipliers.items()}
        return partition_by(groups, scale)

    def scale_by_lr_multiplier(self) -> optax.GradientTransformation:
        """For updates that already have the learning rate in them."""
        return partition_by({name: x.rate for name, x in self.multipliers.items()}, optax.scale)
