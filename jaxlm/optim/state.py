"""The optimizer's state, and how to tell which weight an array in it belongs to."""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import optax
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath

BUILT_IN = "built_in"
CUSTOM = "custom"


class OptimizerState(NamedTuple):
    updates: Array  # those that were kept, which is what optax's own counts count
    chain: dict[str, optax.OptState]  # of a named chain. Only its part BUILT_IN or CUSTOM holds arrays.
    ema: dict[str, Array] | None = None  # the moving average of the weights that train


def dotted(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def weight_of(path: KeyPath, names: Container[Any]) -> str | None:
    """The weight under whose name an array is kept."""
    keys = [entry.key for entry in path if isinstance(entry, DictKey)]
    return next((str(key) for key in reversed(keys) if key in names), None)


def mirrored_weight(path: KeyPath, leaf: Any, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """The weight that an array is sharded like: it is kept under that name, and has that shape."""
    name = weight_of(path, shapes)
    return name if name is not None and leaf.shape == shapes[name] else None


def field_of(path: KeyPath) -> str | None:
    """The innermost field that holds an array, such as `mu`."""
    return next((entry.name for entry in reversed(path) if isinstance(entry, GetAttrKey)), None)


def describe_array(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"


def is_random_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_offloadable(x: Any) -> bool:
    """Counts and random keys stay on the device."""
    return x.ndim > 0 and not is_random_key(x)


def moments(state: OptimizerState, names: Container[str]) -> dict[str, dict[str, Array]]:
    """What the state keeps for each weight, as in `moments(...)["mu"]["head.weight"]`."""
    result: dict[str, dict[str, Array]] = {}
    for path, x in jax.tree.leaves_with_path(state.chain):
        name = weight_of(path, names)
        if name is None or is_random_key(x):
            continue
        field = field_of(path) or "state"
        kind = "momentum" if field == "trace" else field
        if name in result.get(kind, {}):  # two transforms have a field of that name
            kind = dotted(tuple(entry for entry in path[1:] if entry != DictKey(name)))
        result.setdefault(kind, {})[name] = x
    return result
