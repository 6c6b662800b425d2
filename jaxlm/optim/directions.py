"""From gradients to the directions of a step: Adam's, SGD's and Muon's. Moments are kept by parameter name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxlm.config.schema import Config, OptimizerConfig
from jaxlm.optim.groups import is_special

Arrays = dict[str, Array]
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


class Moments(NamedTuple):
    """Each holds only the parameters that need it."""

    updates: Array  # that were not skipped
    mu: Arrays
    nu: Arrays
    nu_max: Arrays
    momentum: Arrays


def norm(x: Array) -> Array:
    """Of a vector, or of each matrix in a stack."""
    return jnp.sqrt(jnp.sum(x * x, axis=tuple(range(x.ndim))[-2:], keepdims=True))


def orthogonalised(x: Array, is_exact: bool) -> Array:
    """Brings the singular values near 1, then scales the result to the size of an Adam step."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalised(x.mT, is_exact).mT
    (a, b, c), x = NEWTON_SCHULZ, (x / jnp.maximum(norm(x), 1e-7)).astype(jnp.float32 if is_exact else jnp.bfloat16)
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.astype(jnp.float32) * 0.2 * x.shape[-1] ** 0.5


def adam(config: OptimizerConfig, grads: Arrays, state: Moments) -> tuple[Arrays, Moments]:
    """A first moment in bf16 is only stored so: in that type a decay of 0.9 would be 0.898."""
    grads = {name: grads[name] for name in state.mu}
    mu = optax.tree.update_moment(grads, optax.tree.cast(state.mu, jnp.float32), config.beta1, 1)
    nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, config.beta2, 2)
    nu_max = {name: jnp.maximum(x, nu[name]) for name, x in state.nu_max.items()}
    first, second = mu, nu_max or nu
    if config.bias_correction:
        first = optax.tree.bias_correction(first, config.beta1, state.updates)
        second = optax.tree.bias_correction(second, config.beta2, state.updates)
    directions = {name: first[name] / (jnp.sqrt(second[name]) + config.eps) for name in mu}
    return directions, state._replace(mu=optax.tree.cast(mu, jnp.dtype(config.first_moment)), nu=nu, nu_max=nu_max)


def find_directions(config: Config, decayed: Callable[..., Arrays]) -> optax.GradientTransformationExtraArgs:
    """`decayed` adds the weight decay: for SGD before the momentum, as in PyTorch, and for the rest at the end."""
    optimizer, is_sgd = config.optimizer, config.optimizer.name == "sgd"

    def init(params: Arrays) -> Moments:
        own = {n: x for n, x in params.items() if is_sgd or (optimizer.name == "muon" and is_special("muon", n))}
        rest, zeros = {name: x for name, x in params.items() if name not in own}, optax.tree.zeros_like
        nu_max, momentum = (
            zeros(rest) if optimizer.amsgrad else {},
            zeros(own) if optimizer.momentum or not is_sgd else {},
        )
        return Moments(jnp.int32(0), zeros(rest, jnp.dtype(optimizer.first_moment)), zeros(rest), nu_max, momentum)

    def update(grads: Any, state: Any, params: Any, *, step: Array, **_: Any) -> tuple[Any, Any]:
        grads = decayed(grads, params, step) if is_sgd else grads
        momentum = {name: optimizer.momentum * x + grads[name] for name, x in state.momentum.items()}
        directions, state = adam(optimizer, grads, state._replace(updates=state.updates + 1, momentum=momentum))
        if is_sgd:
            return momentum or grads, state
        for name, x in momentum.items():  # with Nesterov's look ahead
            directions[name] = orthogonalised(
                grads[name] + optimizer.momentum * x, config.precision.compute == "float32"
            )
        return decayed(directions, params, step), state

    return optax.GradientTransformationExtraArgs(init, update)
