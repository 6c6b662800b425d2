"""The choice of a grouped matmul."""

from collections.abc import Callable

from jax import Array

from jaxlm.config.schema import Config
from jaxlm.ops.grouped.reference import reference_grouped_matmul

# From rows, a stack of matrices, and each group's number of rows. The groups may end before the rows do.
GroupedMatmul = Callable[[Array, Array, Array], Array]


def make_grouped_matmul(config: Config, platform: str, capability: float) -> GroupedMatmul:
    return reference_grouped_matmul
