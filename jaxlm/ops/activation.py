"""The MLP's activations. SwiGLU has a form of its own: it moves more bytes than anything else between the matmuls."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

CLAMP = 7.0
GELU_SLOPE = 1.702  # with it, a sigmoid is near the normal distribution's CDF


def clamped_gate(x: Array) -> Array:
    x = jnp.where(x > CLAMP, CLAMP, x)  # `minimum` would halve the gradient at 7, which bf16 often hits
    return x * jax.nn.sigmoid(GELU_SLOPE * x)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jax.nn.relu(x) ** 2,
    "clamped_swiglu": clamped_gate,  # where there is no second branch, as in BERT's head
}


def activate(name: str, x: Array, gated: Array | None = None) -> Array:
    """Works in fp32, and keeps only its inputs for the backward pass."""
    if name == "silu" and gated is not None:
        return swiglu(x, gated)

    @jax.checkpoint
    def apply(x: Array, gated: Array | None) -> Array:
        if name == "clamped_swiglu" and gated is not None:
            return clamped_swiglu(x.astype(jnp.float32), gated.astype(jnp.float32)).astype(x.dtype)
        y = FUNCTIONS[name](x.astype(jnp.float32))
        return (y if gated is None else y * gated).astype(x.dtype)

    return apply(x, gated)


def clamped_swiglu(gate: Array, up: Array) -> Array:
    up = jnp.where(jnp.abs(up) > CLAMP, CLAMP * jnp.sign(up), up)
    return clamped_gate(gate) * (up + 1)


def reference_swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


@jax.custom_vjp
def swiglu(gate: Array, up: Array) -> Array:
    """Keeps only its inputs for the backward pass, and each pass is one kernel."""
    gate32 = gate.astype(jnp.float32)
    return (gate32 * jax.nn.sigmoid(gate32) * up).astype(gate.dtype)


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    # Without the barrier XLA would store the forward pass's sigmoid, to spare itself the arithmetic.
    gate, up, grad32 = (x.astype(jnp.float32) for x in lax.optimization_barrier((*saved, grad)))
    sigmoid = jax.nn.sigmoid(gate)
    d_gate = grad32 * up * sigmoid * (1 + gate * (1 - sigmoid))
    return d_gate.astype(grad.dtype), (grad32 * gate * sigmoid).astype(grad.dtype)


swiglu.defvjp(lambda gate, up: (swiglu(gate, up), (gate, up)), _backward)
