"""What a kernel supplies, and how that becomes a function with gradients."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array
from jaxtyping import Float, Int

Rows = Float[Array, "rows in"]
Weights = Float[Array, "groups in out"]
Results = Float[Array, "rows out"]
Sizes = Int[Array, " groups"]


@dataclasses.dataclass(frozen=True)
class GroupedMatmul:
    """Multiplies each group of rows by its own matrix. Sums are in fp32.

    The groups lie one after another from the first row. They may be empty, and may end before the rows do. Rows past
    the last group may hold anything, in an input, a result or a gradient, and affect nothing else.
    """

    forward: Callable[[Rows, Weights, Sizes], Results]
    input_gradient: Callable[[Results, Weights, Sizes], Rows]
    weight_gradient: Callable[[Rows, Results, Sizes], Weights]
    # From FP8 rows and weights, sizes, a factor for the sums, and the result's dtype. None without FP8 tensor cores.
    fp8_forward: Callable[..., Results] | None = None

    def __call__(self, rows: Rows, weights: Weights, sizes: Sizes) -> Results:
        return _grouped_matmul(self, rows, weights.astype(rows.dtype), sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped_matmul(kernel: GroupedMatmul, rows: Rows, weights: Weights, sizes: Sizes) -> Results:
    return kernel.forward(rows, weights, sizes)


def _forward(kernel: GroupedMatmul, rows: Rows, weights: Weights, sizes: Sizes) -> tuple[Results, tuple]:
    return kernel.forward(rows, weights, sizes), (rows, weights, sizes)


def _backward(kernel: GroupedMatmul, saved: tuple, grad: Results) -> tuple[Rows, Weights, None]:
    rows, weights, sizes = saved
    return kernel.input_gradient(grad, weights, sizes), kernel.weight_gradient(rows, grad, sizes), None


_grouped_matmul.defvjp(_forward, _backward)
