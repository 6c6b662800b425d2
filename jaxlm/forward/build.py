"""Declares a config's model: the objective's transformer, with what the user's components add to it."""

import functools
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding

from jaxlm.base.errors import ConfigError
from jaxlm.config.components import check_signature, component_errors
from jaxlm.config.distill import without_teacher
from jaxlm.config.objectives import objective_spec, user_objective
from jaxlm.config.schema import Config, MeshConfig, ModelConfig, TrainConfig
from jaxlm.forward.objective import Objective
from jaxlm.model.init import init_params
from jaxlm.model.lora import add_lora
from jaxlm.model.params import Params, Specs, name_parameters, param_specs
from jaxlm.model.transformer import Options, Transformer
from jaxlm.model.user_layers import Stateless, adopt_parameters, is_same_function


def make_objective(config: Config) -> Objective:
    if config.components.objective:
        return user_objective(config)
    return pkgutil.resolve_name(objective_spec(config).objective_for(config))(config)


def build(config: Config, options: Options) -> tuple[Transformer, Params]:
    """The declared model, and the first values that stock Flax layers have made for themselves."""
    objective = make_objective(config)
    model = objective.make_model(options)
    name_parameters(model)
    if config.lora.rank:
        model.number_layers()
        add_lora(model, config.lora, trains_head=not objective_spec(config).is_decoder)
    values = add_components(model, objective, config) if config.components.change_the_model else {}
    model.number_layers()
    return model, values


def add_components(model: Transformer, objective: Objective, config: Config) -> Params:
    components = config.components
    rngs = nnx.Rngs(jax.random.key(jnp.uint32(config.train.seed)))
    values = Params()
    if components.attention:
        with component_errors("attention"):
            variant: Any = None
            for layer, block in enumerate(model.layers):
                if block.attention is not None:
                    made = components.attention(config, layer, rngs)
                    variant = variant if is_same_function(made, variant) else made
                    check_signature("What components.attention gives", variant, ("q", "k", "v", "attend"))
                    block.attention.variant = variant if isinstance(variant, nnx.Module) else Stateless(variant)
            values |= adopt_parameters(model, may_split_heads=True)
    if components.transform_model:
        with component_errors("transform_model"):
            result = components.transform_model(model, config, rngs)
            if result is not None and result is not model:
                raise TypeError("it must change the model in place, and return nothing")
            if len(model.layers) != config.model.layers:
                raise TypeError("it must keep the number of blocks, which model.layers sets")
            values |= adopt_parameters(model)
    if components.objective:
        with component_errors("objective"):
            blocks: Any = jax.tree.structure(model.layers)
            objective.extend_model(model, rngs)
            if blocks != jax.tree.structure(model.layers):
                raise TypeError("extend_model must leave the blocks alone. Change those in components.transform_model")
            values |= adopt_parameters(model)
    return values


def declare_model(config: Config, options: Options) -> Transformer:
    """It makes no arrays, not even those of stock layers."""
    models = []

    def run() -> None:
        models.append(build(config, options)[0])

    jax.eval_shape(run)
    return models[0]


class Architecture:
    """The parameters of a config's model. Configs that differ only in their layout share one, so it can key a cache."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.specs = param_specs(declare_model(config, Options()))


_architecture = functools.lru_cache(maxsize=8)(Architecture)


def architecture_of(config: Config | ModelConfig) -> Architecture:
    """Without any teacher. A `ModelConfig` gives that of the model with no components and no adapters."""
    if isinstance(config, ModelConfig):
        return _architecture(Config(objective=config.objective, model=config))  # type: ignore[arg-type]
    if not config.components.change_the_model:
        return _architecture(Config(config.model.objective, config.model, lora=config.lora))  # type: ignore[arg-type]
    config = without_teacher(config)
    layout: dict[str, Any] = {key: getattr(TrainConfig, key) for key in ("micro_batch", "remat", "remat_layers")}
    return _architecture(replace(config, mesh=MeshConfig(), train=replace(config.train, **layout)))


def specs_of(config: Config | ModelConfig) -> Specs:
    return architecture_of(config).specs


def first_values(config: Config, specs: Specs, shardings: Mapping[str, Sharding]) -> Params:
    declared = {name: spec for name, spec in specs.items() if spec.init is not None}
    params = init_params(config.model, declared, config.train.seed, shardings)
    stock = {name: shardings[name] for name in specs if name not in declared}
    if stock:

        def values() -> Params:
            return {name: x.astype(jnp.float32) for name, x in build(config, Options())[1].items() if name in stock}

        params |= jax.jit(values, out_shardings=stock)()
    return params


def check_blocks_are_alike(model: Transformer, layers: list[int], key: str) -> None:
    """These layers share one compiled program, which has the first one's code and settings."""

    def form(layer: int) -> Any:
        specs, structure = jax.tree.flatten(model.layers[layer])
        return structure, [(spec.shape, spec.axes, spec.role) for spec in specs]

    def adapted(layer: int) -> list[str]:
        return [
            spec.name.split(".", 2)[2] for spec in jax.tree.leaves(model.layers[layer]) if spec.adapts or spec.origin
        ]

    for layer in layers:
        if adapted(layer) != adapted(layers[0]):
            raise ConfigError(
                f"Under {key}, layers {layers[0]} and {layer} share one program, and lora.targets or lora.unfrozen "
                f"treats them differently. Choose the same in every layer, or leave out {key}."
            )
        if form(layer) != form(layers[0]):
            raise ConfigError(
                f"Under {key}, layers {layers[0]} and {layer} share one program, and the components make them differ "
                "in more than their weights. Give every block the same layers and attributes, keep a number that "
                f"differs in a jaxlm.parameter(trainable=False), or leave out {key}."
            )
