"""The arrays that never change, and that no checkpoint holds: LoRA's base, a reference model and a teacher."""

from typing import NamedTuple

from jaxlm.config.objectives import objective_spec
from jaxlm.config.origins import BASE
from jaxlm.config.schema import Config
from jaxlm.model.params import Specs

REFERENCE = "reference."  # and the name of the parameter whose first value it keeps


class Frozen(NamedTuple):
    origin: str  # the key that names the saved model which it is read from
    parameter: str  # the model's parameter whose shape and layout it has


def frozen_arrays(config: Config, specs: Specs) -> dict[str, Frozen]:
    """A reference shares what is frozen already. So under LoRA it needs no copy."""
    frozen = {name: Frozen(spec.origin, name) for name, spec in specs.items() if spec.origin}
    if objective_spec(config).has_reference:
        copied = [name for name, spec in specs.items() if not (spec.origin or spec.adapts)]
        frozen |= {REFERENCE + name: Frozen(BASE, name) for name in copied}
    return frozen
