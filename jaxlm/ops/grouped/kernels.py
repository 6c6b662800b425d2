"""The choice of a grouped matmul."""

from jaxlm.config.schema import Config
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul


def make_grouped_matmul(config: Config, platform: str, capability: float) -> GroupedMatmul:
    return reference_grouped_matmul
