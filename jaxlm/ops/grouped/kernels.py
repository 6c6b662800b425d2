"""The choice of a grouped matmul."""

import jax

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import Config
from jaxlm.ops.attention.kernels import HOPPER
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul

OLDEST_JAX = (0, 11, 2)  # on which the kernel has been compiled and interpreted


def mosaic_obstacle(compute: str, platform: str, capability: float = HOPPER) -> str | None:
    """Why the Mosaic GPU kernel cannot run. It takes every shape."""
    if platform != "gpu":
        return f"it needs a GPU, and the target is a {platform.upper()}"
    if capability != HOPPER:
        return f"it needs a GPU of compute capability {HOPPER}, such as an H100, and this one's is {capability}"
    if compute == "float32":
        return "it needs precision.compute to be bfloat16 or float16"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))} or later, and this is {jax.__version__}"
    return None


def choose_grouped_matmul(config: Config, platform: str, capability: float = HOPPER) -> str:
    moe = config.model.moe
    obstacle = mosaic_obstacle(config.precision.compute, platform, capability)
    if moe.kernel == "mosaic" and obstacle:
        raise ConfigError(f"model.moe.kernel is mosaic, but {obstacle}. Set model.moe.kernel to auto.")
    if moe.kernel == "auto":
        return "mosaic" if moe.experts and not obstacle else "reference"
    return moe.kernel


def describe_grouped_matmul(config: Config, platform: str, capability: float = HOPPER) -> str:
    """A sentence that says which kernel is used, and why."""
    kernel = choose_grouped_matmul(config, platform, capability)
    obstacle = mosaic_obstacle(config.precision.compute, platform, capability)
    if config.model.moe.kernel != "auto":
        why = "as model.moe.kernel asks"
    else:
        why = f"and not mosaic: {obstacle}" if obstacle else "which is written for this GPU"
    return f"Dropless experts use the {kernel} kernel, {why}."


def make_grouped_matmul(config: Config, platform: str, capability: float) -> GroupedMatmul:
    if choose_grouped_matmul(config, platform, capability) == "reference":
        return reference_grouped_matmul
    from jaxlm.ops.grouped.mosaic import mosaic_grouped_matmul  # only a JAX that is new enough can import it

    return mosaic_grouped_matmul
