"""Muon: the blocks' matrices follow their orthogonalised momentum. The rest get AdamW."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jaxlm.config.schema import Config
from jaxlm.model.params import ParamSpec, Specs
from jaxlm.optim.builtin.adamw import scale_by_adam
from jaxlm.optim.groups import Mask, ParamGroups

# The polynomial a x + b x^3 + c x^5 of each Newton-Schulz step. More steps than rows begin again at the first.
COEFFICIENTS = {
    "simple": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda fan_in, fan_out: max(fan_in, fan_out) ** 0.5,
    "shape_scaling": lambda fan_in, fan_out: max(1, fan_out / fan_in) ** 0.5,
    "unit_rms_norm": lambda fan_in, fan_out: (fan_out / fan_in) ** 0.5,
}


def is_orthogonalised(spec: ParamSpec, matrices: str) -> bool:
    if spec.role == "router":
        return matrices != "blocks"
    if spec.role == "embedding":
        return matrices == "megatron" and "vocab" not in spec.axes
    return spec.role == "matrix" and spec.is_in_block and len(spec.shape) >= 2


def muon(
    config: Config, groups: ParamGroups, learning_rate: optax.Schedule, decay_mask: Mask
) -> optax.GradientTransformation:
    orthogonalised = groups.mask(lambda spec: is_orthogonalised(spec, config.optimizer.muon.matrices))
    plain_adam = {name: not is_chosen for name, is_chosen in orthogonalised.items()}
    specs = {name: spec for name, spec in groups.specs.items() if orthogonalised[name]}
    scale_by_muon = optax.chain(
        optax.trace(config.optimizer.momentum, nesterov=config.optimizer.muon.nesterov),
        optax.stateless(lambda momenta, _: directions(config, specs, momenta)),
    )
    return optax.chain(
        optax.masked(scale_by_muon, orthogonalised),
        optax.masked(scale_by_adam(config.optimizer), plain_adam),
        groups.add_decayed_weights(decay_mask),
        groups.scale_by_learning_rate(learning_rate, at_adam_lr=plain_adam),
    )


def directions(config: Config, specs: Specs, momenta: Any) -> dict[str, Array]:
    """`momenta`, with the matrices of `specs` orthogonalised and scaled."""
    pairs = {}
    if config.optimizer.muon.matrices == "megatron":
        ups = {name: name.replace(".gate.", ".up.") for name in specs if ".gate." in name}
        pairs = {gate: up for gate, up in ups.items() if up in specs}
    result = dict(momenta)
    for name, spec in specs.items():
        if name in pairs:
            fused = jnp.concatenate([momenta[name], momenta[pairs[name]]], axis=-1)
            result[name], result[pairs[name]] = jnp.split(direction(config, fused), 2, axis=-1)
        elif spec.role == "embedding":  # PyTorch stores a table as we do, so Megatron takes its rows for the outputs
            result[name] = direction(config, momenta[name].mT).mT
        elif name not in pairs.values():
            result[name] = direction(config, momenta[name])
    return result


def direction(config: Config, x: Float[Array, "... fan_in fan_out"]) -> Float[Array, "... fan_in fan_out"]:
    settings = config.optimizer.muon
    polynomials = list(itertools.islice(itertools.cycle(COEFFICIENTS[settings.coefficients]), settings.steps))
    orthogonal = orthogonalise(jnp.asarray(x), polynomials, in_fp32=config.precision.compute == "float32")
    return orthogonal * settings.factor * SCALES[settings.scale](*x.shape[-2:])


def orthogonalise(
    x: Float[Array, "... rows columns"], polynomials: list[tuple[float, float, float]], in_fp32: bool
) -> Float[Array, "... rows columns"]:
    """Brings each matrix's singular values near 1."""
    rows, columns = x.shape[-2:]
    if rows > columns:  # the Gram matrix of the shorter side is the cheaper one
        return orthogonalise(x.mT, polynomials, in_fp32).mT
    norm = jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)
    x = (x / jnp.maximum(norm, 1e-7)).astype(jnp.float32 if in_fp32 else jnp.bfloat16)
    with jax.default_matmul_precision("highest" if in_fp32 else "default"):
        for a, b, c in polynomials:
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.astype(jnp.float32)
