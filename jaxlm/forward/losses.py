"""What an objective's loss returns, and how that becomes a mean over the global batch on any mesh."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxlm.ops.routing import Routing

Batch = Mapping[str, Any]  # of JAX or NumPy arrays
# The step adds these to a batch, each with a value for each row.
WEIGHT_SCALE = "weight_scale"  # makes the global batch's weights add up to 1, or to the loss scale
ROW_WEIGHTS = "row_weights"  # these add up likewise, and are equal for all rows but padding
DROPOUT_SEED = "dropout_seed"  # only in training
REFERENCE_SCORES = "reference_scores"  # only for an objective that has a reference


@dataclass
class LossOutput:
    """Each value is an array of the shape of the batch's `weights`, or has one number for each row.

    The step takes the means, since only it sees the whole batch. It minimises `loss` plus all the `terms`, and logs
    the terms and the `metrics` under their names.
    """

    loss: Any
    terms: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)


class Mean(struct.PyTreeNode):
    """Some rows' share of a mean over the global batch. An evaluation averages the two parts by different counts."""

    over_weights: Array | None = None
    over_rows: Array | None = None

    @property
    def value(self) -> Array:
        return functools.reduce(jnp.add, jax.tree.leaves(self))

    def __add__(self, other: "Mean") -> "Mean":
        if not isinstance(other, Mean):
            raise TypeError("this loss is averaged already. Put what is to be added in LossOutput.terms")
        return jax.tree.map(_add, self, other, is_leaf=lambda part: part is None)

    def __mul__(self, factor: float) -> "Mean":
        if jnp.ndim(factor):
            raise TypeError("this loss is averaged already. To weigh tokens, pass it a batch with other weights")
        return jax.tree.map(lambda part: part * factor, self)

    __rmul__ = __mul__


def _add(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a + b


class Means(NamedTuple):
    """Summed over micro-batches and devices, they are those of the global batch."""

    loss: Mean
    terms: dict[str, Mean]
    metrics: dict[str, Mean]
    routing: Routing | None = None

    @property
    def minimised(self) -> Array:
        total = sum((term.value for term in self.terms.values()), self.loss.value)
        return total + self.routing.loss if self.routing else total

    @property
    def by_name(self) -> dict[str, Mean]:
        return {"loss": self.loss, **self.terms, **self.metrics}


def scaled_weights(batch: Batch) -> Array:
    weights = batch["weights"]
    return weights * jnp.expand_dims(batch[WEIGHT_SCALE], range(1, weights.ndim))


def mean_of(values: Any, batch: Batch, name: str = "loss") -> Mean:
    if isinstance(values, Mean):
        return values
    shape = getattr(values, "shape", type(values).__name__)
    if shape == batch["weights"].shape:
        return Mean(over_weights=weighted_sum(values, scaled_weights(batch)))
    if shape == batch[ROW_WEIGHTS].shape:
        return Mean(over_rows=weighted_sum(values, batch[ROW_WEIGHTS]))
    raise TypeError(
        f"{name} must have the shape of batch['weights'], {batch['weights'].shape}, or a value for each row, not "
        f"{shape}. Leave the mean to the step, which sees the whole batch"
    )


def weighted_sum(values: Array, weights: Array) -> Array:
    return jnp.sum(weights * jnp.where(weights == 0, 0, values.astype(jnp.float32)))  # padding may hold anything


def means_of(output: LossOutput, batch: Batch) -> Means:
    if not isinstance(output, LossOutput):
        raise TypeError(f"loss() must return a jaxlm.LossOutput, not {type(output).__name__}")
    names = ["loss", *output.terms, *output.metrics]
    if len(set(names)) < len(names):
        raise TypeError(f"each term and metric needs a name of its own, and these are {', '.join(names)}")
    terms = {name: mean_of(values, batch, f"the term {name}") for name, values in output.terms.items()}
    metrics = {name: mean_of(values, batch, f"the metric {name}") for name, values in output.metrics.items()}
    return Means(mean_of(output.loss, batch), terms, jax.lax.stop_gradient(metrics))
