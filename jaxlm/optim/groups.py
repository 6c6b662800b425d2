"""Each parameter's multipliers of the rate and the weight decay: from its group, its depth and its kind."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxlm.config.errors import ConfigError
from jaxlm.config.schema import Group, OptimizerConfig

UNGROUPED = Group("ungrouped", "")


class Multipliers(NamedTuple):
    rate: float
    decay: float


def steps_below_head(name: str, layers: int) -> int:
    if block := re.search(r"layers\.(\d+)\.", name):
        return layers - int(block[1])
    return layers + 1 if "embedding" in name else 0


def multipliers(config: OptimizerConfig, params: Collection[str], layers: int) -> dict[str, Multipliers]:
    for i, group in enumerate(config.groups):
        if not any(re.search(group.pattern, name) for name in params):
            names = dict.fromkeys(re.sub(r"^layers\.\d+", "layers.0", name) for name in params)
            raise ConfigError(
                f"optimizer.groups.{i}.pattern ({group.pattern!r}) of the group {group.name!r} matches no parameter. "
                f"Their names are {', '.join(names)}, and so on for each layer."
            )
    result = {}
    for name in params:
        group = next((group for group in config.groups if re.search(group.pattern, name)), UNGROUPED)
        rate = group.lr_multiplier * config.layer_lr_decay ** steps_below_head(name, layers)
        result[name] = Multipliers(
            rate, group.decay_multiplier if name.endswith(".weight") or config.decay_vectors else 0.0
        )
    return result
