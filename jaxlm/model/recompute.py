"""What the backward pass keeps of a unit of layers, where it keeps it, and what it makes again."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

NAMES_KEPT = {"selective": ("matmul", "attention"), "full": ()}


def policy(remat: str, offloads: bool) -> Callable[..., Any]:
    def decide(primitive: Any, *_: Any, **params: Any) -> Any:
        name = params["name"] if primitive.name == "name" else None
        if remat == "none":  # all but what ZeRO-3 and sequence parallelism have gathered
            return primitive.name != "all_gather"
        if name in NAMES_KEPT[remat] or (offloads and name == "stream"):
            return Offloadable(src="device", dst="pinned_host") if offloads else Saveable
        # Naming cuDNN's output is not enough: its backward pass reads another.
        return (
            Saveable if remat == "selective" and primitive.name.startswith("dot_product_attention_fwd") else Recompute
        )

    return decide


@jax.custom_vjp
def finish_together(values: Any) -> Any:
    """Makes all of their gradients before any is used.

    XLA would otherwise put off a block's weight gradients, and hold its recomputed activations until then.
    """
    return values


def _forward(values: Any) -> tuple[Any, Any]:
    trains = [() if x.perturbed else None for x in jax.tree.leaves(values)]  # the structure is all that is saved
    return custom_vjp_primal_tree_values(values), trains


def _backward(trains: list[Any], grads: Any) -> tuple[Any]:
    """A frozen weight's gradient stays out of the barrier, or it would have to be computed."""
    leaves, structure = jax.tree.flatten(grads)
    wanted = [
        None if mark is None or isinstance(x, SymbolicZero) else x for x, mark in zip(leaves, trains, strict=True)
    ]
    return (jax.tree.unflatten(structure, lax.optimization_barrier(wanted)),)


finish_together.defvjp(_forward, _backward, symbolic_zeros=True)
