"""Parameters are declared before they exist. One declaration serves initialisation, sharding, the optimizer and plans.

Outside the model they are a flat dict of arrays, one for each layer and logical matrix, under names such as
`layers.0.attention.query.weight`. A name only identifies: whatever depends on a parameter's kind asks its `ParamSpec`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import jax
from flax import nnx
from jax import Array

from jaxlm.config.schema import ModelConfig

Params = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)
Role = Literal["matrix", "embedding", "head", "router", "gain", "bias", "balance_bias", "fp8_scales"]
# Below the blocks, in one, above them, or in a block of a teacher, which runs with the head.
Stage = Literal["embedding", "layer", "head", "beside"]
InitFunction = Callable[[Array, tuple[int, ...]], Array]  # from a key and a shape, as in `jax.nn.initializers`


class Scheme(NamedTuple):
    """A matrix is drawn as one of the config's keys says."""

    key: Literal["init", "output_init", "embedding_init"] = "init"
    fan_out: int | None = None  # if it counts as part of a wider matrix


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # logical axes, from the table in parallel/axes.py
    role: Role
    init: Scheme | InitFunction | float | None  # None: a stock Flax layer makes the value itself
    trainable: bool = True
    # The rest follow from where it stands in the model.
    name: str = ""
    stage: Stage = "head"
    layer: int | None = None
    is_spare: bool = False  # it only stands in for another, as a reserved expert does
    of_task: bool = False  # in the objective's own head, which another objective cannot take over
    copy_of: str | None = None  # the name of the parameter whose first value it shares
    origin: str | None = None  # for a frozen weight that no checkpoint holds, the key of the model that it is read from
    adapts: str | None = None  # for a factor of LoRA, the weight that it adds to

    @property
    def is_matrix(self) -> bool:
        """Or a stack of them."""
        return self.role in ("matrix", "embedding", "head", "router")

    @property
    def is_in_block(self) -> bool:
        """The blocks of multi-token prediction count, although they stand above the layers."""
        return self.layer is not None

    @property
    def computes_in_fp32(self) -> bool:
        """Our gains, biases and routers are small. A stock layer's would promote its result to fp32 too."""
        return self.role in ("gain", "bias", "router", "balance_bias", "fp8_scales") and self.init is not None


Specs = dict[str, ParamSpec]
DEFAULT_INITS: dict[Role, Scheme | float] = {
    "embedding": Scheme("embedding_init"),
    "gain": 1.0,
    "bias": 0.0,
    "balance_bias": 0.0,
}


def declare(role: Role, init: Scheme | None = None, /, **sizes: int) -> nnx.Param[Any]:
    """A parameter with no value yet: `declare("matrix", width=512, mlp=2048)`."""
    return nnx.Param(ParamSpec(tuple(sizes.values()), tuple(sizes), role, init or DEFAULT_INITS.get(role, Scheme())))


def variables(module: Any) -> list[tuple[str, nnx.Variable[Any]]]:
    """Each once, with its path."""
    nodes = nnx.iter_graph(module) if isinstance(module, nnx.Module) else ()
    return [(".".join(map(str, path)), node) for path, node in nodes if isinstance(node, nnx.Variable)]


def annotate(module: Any, **changes: Any) -> None:
    """Changes the spec of each of the module's parameters."""
    for _, variable in variables(module):
        variable.set_value(replace(variable.get_value(), **changes))


def name_parameters(model: nnx.Module) -> None:
    """After their paths. One that has a name keeps it, so wrapping a layer does not rename its weights."""
    for path, variable in variables(model):
        if not variable.get_value().name:
            variable.set_value(replace(variable.get_value(), name=path))


def param_specs(module: Any) -> Specs:
    return {spec.name: spec for spec in jax.tree.leaves(module)}


def bind(model: Module, params: Mapping[str, Any]) -> Module:
    """A copy of a declared model that holds these values. A stage of a pipeline has only some of them."""
    return jax.tree.map(lambda spec: params.get(spec.name), model)


class SplitWeight:
    """Stands for a weight that a user's loss must not read, since on some meshes a device has only a part of it."""

    def __init__(self, shard: Any) -> None:
        self.shard = shard


def mup_ratio(model: ModelConfig, spec: ParamSpec) -> float:
    """A hidden matrix's fan-in over the base model's. It is 1 for any other parameter, and without muP."""
    if not (model.mup.base_width and spec.is_matrix and spec.is_in_block):
        return 1.0
    if spec.axes[-2] == "mlp" and model.mup.base_mlp_width:
        return model.mlp_width / model.mup.base_mlp_width
    return model.width / model.mup.base_width
