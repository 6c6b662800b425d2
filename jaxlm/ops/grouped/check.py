"""Compares the Mosaic GPU kernel with the reference before it is used, since no GPU has confirmed it yet."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxlm.base.errors import ConfigError
from jaxlm.base.log import warn_once
from jaxlm.cluster.peers import Peers
from jaxlm.config.distill import teacher_config
from jaxlm.config.moe import expert_width, is_dropless
from jaxlm.config.schema import Config
from jaxlm.ops.grouped.kernels import choose_grouped_matmul, make_grouped_matmul
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul
from jaxlm.parallel.mesh import compute_capability, target_platform

# Empty and tiny groups, edges inside a block, and one so large that each core takes several tiles.
SIZES = (0, 1, 9001, 0, 67, 700)
SPARE_ROWS = 151  # after the last group
PRODUCTS = ("forward product", "input gradient", "weight gradient", "FP8 forward product")
LONGEST_CAUSE = 300


def check_grouped_matmul(config: Config, mesh: Mesh, peers: Peers | None = None) -> None:
    """Raises if training uses the kernel and it fails on any process's first device. Every process calls it."""
    if config.teacher:
        check_grouped_matmul(teacher_config(config), mesh, peers)
    if not uses_mosaic(config, mesh):
        return
    fault = find_fault(config, mesh, gradients=True)
    faults = peers.all_gather(fault) if peers else [fault]
    for process, found in enumerate(faults):
        if found:
            where = f" on process {process}" if len(faults) > 1 else ""
            raise ConfigError(
                f"The experts' mosaic kernel failed its check{where}: {found}. "
                "Set model.moe.kernel=reference, which is slower."
            )


def with_checked_kernel(config: Config, mesh: Mesh) -> Config:
    """For inference, whose user cannot set the key. The reference takes over wherever the kernel cannot serve."""
    if config.model.moe.kernel == "mosaic":
        config = with_kernel(config, "auto")
    fault = find_fault(config, mesh, gradients=False) if uses_mosaic(config, mesh) else None
    if not fault:
        return config
    warn_once(f"The experts' mosaic kernel failed its check, so the slower reference is used: {fault}.")
    return with_kernel(config, "reference")


def with_kernel(config: Config, kernel: Any) -> Config:
    return replace(config, model=replace(config.model, moe=replace(config.model.moe, kernel=kernel)))


def uses_mosaic(config: Config, mesh: Mesh) -> bool:
    """Devices that are only described run nothing."""
    platform = target_platform(mesh)
    if not is_dropless(config.model) or platform != jax.default_backend():
        return False
    return choose_grouped_matmul(config, platform, compute_capability(mesh)) == "mosaic"


def find_fault(config: Config, mesh: Mesh, gradients: bool) -> str | None:
    dtype = config.precision.compute
    widths = config.model.width, expert_width(config.model) // config.mesh.tensor
    shapes = widths, widths[::-1]
    products = (*PRODUCTS[: 3 if gradients else 1], *PRODUCTS[3:] * config.precision.fp8)
    try:
        kernel = make_grouped_matmul(config, target_platform(mesh), compute_capability(mesh))
        counts = {shape: count_wrong(kernel, products, *shape, dtype, SIZES, SPARE_ROWS) for shape in shapes}
    except Exception as error:  # the import, the compiler and the device each have their own
        return f"it could not be compiled or run: {' '.join(repr(error).split())[:LONGEST_CAUSE]}"
    for (inputs, outputs), by_product in counts.items():
        for product, wrong in by_product.items():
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
