"""Compares the Mosaic GPU kernel with the reference before it is used, since no GPU has confirmed it yet."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.base.errors import ConfigError
from jaxlm.cluster.peers import Peers
from jaxlm.config.moe import expert_width
from jaxlm.config.schema import Config
from jaxlm.ops.grouped.kernels import choose_grouped_matmul, make_grouped_matmul
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul

# Empty and tiny groups, edges inside a block, and one so large that each core takes several tiles.
SIZES = (0, 1, 9001, 0, 67, 700)
SPARE_ROWS = 151  # after the last group
PRODUCTS = ("forward product", "input gradient", "weight gradient", "FP8 forward product")
LONGEST_CAUSE = 300


def check_grouped_matmul(
    config: Config, platform: str, capability: float, peers: Peers | None = None, gradients: bool = True
) -> None:
    """Raises if the config chooses the kernel and it fails on any process's first device. Every process calls it."""
    if choose_grouped_matmul(config, platform, capability) != "mosaic":
        return
    try:
        fault = find_fault(make_grouped_matmul(config, platform, capability), config, gradients)
    except Exception as error:  # the import, the compiler and the device each have their own
        fault = f"it could not be compiled or run: {' '.join(repr(error).split())[:LONGEST_CAUSE]}"
    faults = peers.all_gather(fault) if peers else [fault]
    for process, found in enumerate(faults):
        if found:
            where = f" on process {process}" if len(faults) > 1 else ""
            raise ConfigError(
                f"The experts' mosaic kernel failed its check{where}: {found}. "
                "Set model.moe.kernel=reference, which is slower."
            )


def find_fault(kernel: GroupedMatmul, config: Config, gradients: bool) -> str | None:
    dtype = config.precision.compute
    widths = config.model.width, expert_width(config.model) // config.mesh.tensor
    products = (*PRODUCTS[: 3 if gradients else 1], *PRODUCTS[3:] * config.precision.fp8)
    for inputs, outputs in (widths, widths[::-1]):
        for product, wrong in count_wrong(kernel, products, inputs, outputs, dtype, SIZES, SPARE_ROWS).items():
            if wrong:
                return f"{wrong:,} values of its {product} are wrong, for {inputs} x {outputs} matrices in {dtype}"
    return None


def count_wrong(
    kernel: GroupedMatmul,
    products: Sequence[str],
    inputs: int,
    outputs: int,
    dtype: Any,
    sizes: Sequence[int],
    spare_rows: int,
) -> dict[str, int]:
    """The values of each product that differ from the reference's by more than their last rounding.

    The operands are small whole numbers, whose sums are exact in any order. So one lost term shows.
    """
    rows = sum(sizes) + spare_rows
    counts = _count_wrong(kernel, tuple(products), rows, inputs, outputs, dtype, jnp.array(sizes), jax.random.key(0))
    return {product: int(count) for product, count in zip(products, counts, strict=True)}


@functools.partial(jax.jit, static_argnums=range(6))
def _count_wrong(
    kernel: GroupedMatmul,
    products: Sequence[str],
    rows: int,
    inputs: int,
    outputs: int,
    dtype: Any,
    sizes: Array,
    key: Array,
) -> list[Array]:
    def draw(number: int, *shape: int) -> Array:
        return (jax.random.bits(jax.random.fold_in(key, number), shape, jnp.uint8) % 5).astype(jnp.float32) - 2

    is_used = jnp.arange(rows)[:, None] < sizes.sum()
    x = jnp.where(is_used, draw(0, rows, inputs), jnp.nan)
    grad = jnp.where(is_used, draw(1, rows, outputs), jnp.nan)
    weights = draw(2, len(sizes), inputs, outputs)

    def fp8_forward(x: Array, weights: Array, sizes: Array) -> Array:
        assert kernel.fp8_forward
        doubled = (2 * x).astype(jnp.float8_e4m3fn)
        return kernel.fp8_forward(doubled, weights.astype(doubled.dtype), sizes, jnp.float32(0.5), dtype)

    reference = reference_grouped_matmul
    cases = (
        (kernel.forward, reference.forward, x, weights, is_used),
        (kernel.input_gradient, reference.input_gradient, grad, weights, is_used),
        (kernel.weight_gradient, reference.weight_gradient, x, grad, True),
        (fp8_forward, reference.forward, x, weights, is_used),
    )

    def count(product: str) -> Array:
        function, exact_function, left, right, matters = cases[PRODUCTS.index(product)]
        found = function(left.astype(dtype), right.astype(dtype), sizes).astype(jnp.float32)
        exact = exact_function(left, right, sizes)
        is_right = jnp.abs(found - exact) <= float(jnp.finfo(dtype).eps) * jnp.abs(exact)
        return (~is_right & matters).sum()

    return [count(product) for product in products]
