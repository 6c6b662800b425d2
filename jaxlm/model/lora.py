"""LoRA: a model's own weights are frozen, and chosen matrices each get a product of two thin ones beside them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax import Array

from jaxlm.base.errors import ConfigError, some
from jaxlm.config.lora import ALL_LINEAR, matches, scale_of
from jaxlm.config.origins import BASE
from jaxlm.config.schema import LoraConfig
from jaxlm.model.experts import Experts
from jaxlm.model.layers import Linear
from jaxlm.model.params import ParamSpec, name_parameters, variables
from jaxlm.model.transformer import Transformer


def draw_a(key: Array, shape: tuple[int, ...]) -> Array:
    """As PEFT does."""
    bound = 1 / math.sqrt(shape[-2])
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


def adapter_names(weight: str) -> tuple[str, str]:
    module = weight.removesuffix(".weight")
    return f"{module}.lora.a", f"{module}.lora.b"


class Adapter(nnx.Module):
    """Each factor is split like the side of the weight that it shares, so no layout needs a collective for it."""

    def __init__(self, weight: ParamSpec, config: LoraConfig) -> None:
        assert config.rank
        *stack, inputs, outputs = weight.shape
        *stack_axes, in_axis, out_axis = weight.axes
        a = ParamSpec((*stack, inputs, config.rank), (*stack_axes, in_axis, "rank"), "matrix", draw_a)
        b = ParamSpec((*stack, config.rank, outputs), (*stack_axes, "rank", out_axis), "matrix", 0.0)
        self.a: Any = nnx.Param(replace(a, adapts=weight.name))
        self.b: Any = nnx.Param(replace(b, adapts=weight.name))
        self.scale = scale_of(config)

    def factors(self) -> tuple[Array, Array]:
        """Their product is what the weight gains."""
        return self.a.get_value(), self.b.get_value() * self.scale


def adaptable(model: Transformer) -> Iterator[Any]:
    """The modules in blocks that hold a matrix, or a stack of experts' matrices."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Experts) and module.up.weight.get_value().is_in_block:
            yield from module.matrices().values()
        elif isinstance(module, Linear) and module.weight.get_value().is_in_block:
            yield module


def check_patterns(key: str, patterns: tuple[str, ...], specs: list[ParamSpec], kind: str) -> None:
    for pattern in patterns:
        if not any(matches(pattern, spec.name) for spec in specs):
            names = [spec.name for spec in specs if not spec.layer and not spec.copy_of]
            raise ConfigError(
                f"lora.{key} has {pattern!r}, which matches no {kind}. Their names are {some(names, most=20)}, and "
                "so on for each layer."
            )


def add_lora(model: Transformer, config: LoraConfig, trains_head: bool) -> None:
    """The model's parameters must have their names and their layers."""
    own = [variable for _, variable in variables(model) if variable.get_value().origin is None]
    own = [variable for variable in own if variable.get_value().role != "fp8_scales"]
    specs = [variable.get_value() for variable in own]
    modules = list(adaptable(model))
    check_patterns("targets", config.targets, [module.weight.get_value() for module in modules], "matrix of a block")
    check_patterns("unfrozen", config.unfrozen, specs, "weight")

    def is_unfrozen(spec: ParamSpec) -> bool:
        return (spec.of_task and trains_head) or any(matches(each, spec.name) for each in config.unfrozen)

    # A balance bias moves if its router does.
    routing = {spec.layer for spec in specs if spec.role == "router" and is_unfrozen(spec)}
    for variable, spec in zip(own, specs, strict=True):
        changes = spec.layer in routing if spec.role == "balance_bias" else is_unfrozen(spec)
        if not changes:
            variable.set_value(replace(spec, trainable=False, origin=BASE))
    for module in modules:
        spec = module.weight.get_value()
        if spec.origin and any(matches(each, spec.name) for each in config.targets or (ALL_LINEAR,)):
            module.lora = nnx.data(Adapter(spec, config))
    name_parameters(model)
