"""The grouped matmul on Hopper's tensor cores.

JAX ships kernels for it, but they search every group for every tile, multiply a whole tile for each group that touches
it, and let a NaN past the last group into the weights' gradient.
"""

import functools
from typing import Any

from jax import Array

from jaxlm.ops.grouped.mosaic.rows import multiply_rows
from jaxlm.ops.grouped.mosaic.weights import weight_gradient
from jaxlm.ops.grouped.products import GroupedMatmul, Results, Rows, Sizes, Weights
from jaxlm.ops.grouped.tiles import Tiling


def with_tiling(tiling: Tiling) -> GroupedMatmul:
    def fp8_forward(rows: Rows, weights: Weights, sizes: Sizes, factor: Array, dtype: Any) -> Results:
        """FP8 tensor cores need both operands to be contiguous along the sum."""
        return multiply_rows(rows, weights.mT, sizes, factor, tiling=tiling, transposed=True, dtype=dtype)

    return GroupedMatmul(
        forward=functools.partial(multiply_rows, tiling=tiling),
        input_gradient=functools.partial(multiply_rows, tiling=tiling, transposed=True),
        weight_gradient=functools.partial(weight_gradient, tiling=tiling),
        fp8_forward=fp8_forward,
    )


mosaic_grouped_matmul = with_tiling(Tiling())
