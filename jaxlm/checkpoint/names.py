"""The names under which a checkpoint stores the arrays of the training state.

The right-hand sides are the format, and never change. When a field is renamed, here or in optax, its left-hand side
follows; until it does, saving and restoring fail.
"""

import itertools
from collections.abc import Collection, Container
from typing import Any

import jax
from jax.tree_util import KeyPath

from jaxlm.optim.state import BUILT_IN, CUSTOM, dotted, field_of

PARAMS = "params."  # and the weight's name
EMA = "ema."  # likewise. It is stored with the weights, so it outlasts the optimizer's state.
UPDATES = "opt_state.direction.updates"
CUSTOM_OPTIMIZER = "opt_state.custom"  # and the array's path in the state of the user's transform

# By their paths in `TrainState`.
FIELDS = {
    "step": "step",
    "opt_state.updates": UPDATES,
    "scaler.scale": "scaler.scale",
    "scaler.good_steps": "scaler.good_steps",
    "scaler.hysteresis": "scaler.hysteresis",
    "scaler.overflows": "scaler.overflows",
    "guard.losses": "guard.losses",
    "guard.accepted": "guard.accepted",
    "guard.spikes": "guard.spikes",
    "guard.spikes_in_a_row": "guard.spikes_in_a_row",
    "guard.overflows_in_a_row": "guard.overflows_in_a_row",
    "guard.lowest_mean": "guard.lowest_mean",
    "guard.waited": "guard.waited",
    "guard.plateaus": "guard.plateaus",
    "guard.rate_factor": "guard.rate_factor",
    "fp8.scales": "fp8.scales",
    "fp8.history": "fp8.history",
}
# By the fields of the built-in optimizers' states, wherever in the chain they stand.
BUILT_IN_FIELDS = {
    "count": UPDATES,  # all their counts are the same number, which is stored once
    "mu": "opt_state.direction.mu.{weight}",
    "nu": "opt_state.direction.nu.{weight}",
    "nu_max": "opt_state.direction.nu_max.{weight}",
    "trace": "opt_state.direction.momentum.{weight}",
}


def stored_name(path: KeyPath) -> str:
    field = field_of(path)
    if dotted(path) in FIELDS:
        return FIELDS[dotted(path)]
    if dotted(path[:1]) == "params":
        return PARAMS + dotted(path[1:])
    if dotted(path[:2]) == "opt_state.ema":
        return EMA + dotted(path[2:])
    if dotted(path[:3]) == f"opt_state.chain.{BUILT_IN}" and field in BUILT_IN_FIELDS:
        return BUILT_IN_FIELDS[field].format(weight=dotted(path[-1:]))
    if dotted(path[:3]) == f"opt_state.chain.{CUSTOM}":
        return f"{CUSTOM_OPTIMIZER}.{dotted(path[3:])}".removesuffix(".")
    raise LookupError(f"The state's {dotted(path)} has no stored name. Give it one in {__name__}.")


def stored_names(state: Any) -> list[str]:
    """One for each leaf, in their order."""
    return [stored_name(path) for path, _ in jax.tree.leaves_with_path(state)]


def by_stored_name(state: Any) -> dict[str, Any]:
    return dict(zip(stored_names(state), jax.tree.leaves(state), strict=True))


def weight_behind(name: str, weights: Container[str]) -> str | None:
    """The weight that a stored array of the optimizer belongs to. One weight's name may end in another's."""
    if not name.startswith("opt_state."):
        return None
    words = name.split(".")
    spans = (".".join(words[start:end]) for start, end in itertools.combinations(range(2, len(words) + 1), 2))
    return max((span for span in spans if span in weights), key=len, default=None)


def unmatched(names: Collection[str], others: Collection[str]) -> list[str]:
    """Those that `others` lacks, but for moving averages, and the optimizer's state for a weight frozen there."""
    weights = {name.removeprefix(PARAMS) for name in others if name.startswith(PARAMS)}
    frozen = weights - {weight_behind(name, weights) for name in others}
    lacking = [name for name in names if name not in others and not name.startswith(EMA)]
    return [name for name in lacking if weight_behind(name, weights) not in frozen]
