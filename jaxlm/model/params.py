"""Parameters are declared before they exist. One declaration serves initialisation, planning and restoring.

Outside the model they are a flat dict of arrays, one for each layer and logical matrix, under names such as
`layers.0.attention.query.weight`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array

Params = dict[str, Array]
QUERY_TOWER = "query_tower."  # begins the names of a retriever's second tower
Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # logical axes, from the table in parallel/axes.py
    mean: float = 0.0  # what a vector starts as. Matrices are drawn at random.


def declare(*, mean: float = 0.0, **sizes: int) -> nnx.Param[Any]:
    """A parameter with no value yet: `declare(width=512, mlp=2048)`."""
    return nnx.Param(ParamSpec(tuple(sizes.values()), tuple(sizes), mean))


def is_matrix(name: str) -> bool:
    """Or a stack of them. The rest are gains and biases."""
    return name.endswith(".weight")


def is_scales(name: str) -> bool:
    """FP8's scales reach the model as if they were parameters."""
    return name.endswith(".scales")


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")  # the last key is the Param's own `value`


def param_specs(model: nnx.Module) -> dict[str, ParamSpec]:
    return {_name(path): spec for path, spec in jax.tree.leaves_with_path(model)}


def bind(model: Module, params: Mapping[str, Any]) -> Module:
    """A copy of a declared model that holds these values. A stage of a pipeline has only some of them."""
    return jax.tree.map_with_path(lambda path, _: params.get(_name(path)), model)
