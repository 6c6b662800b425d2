"""What is learnt: the seam through which our objectives and users' come in."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxlm.base.errors import DataError
from jaxlm.config.objectives import Field, objective_spec
from jaxlm.config.schema import Config
from jaxlm.forward.losses import DROPOUT_SEED, ROW_WEIGHTS, Batch, LossOutput
from jaxlm.model.layers import Context, HiddenStates
from jaxlm.model.transformer import Options, Transformer


class Objective(abc.ABC):
    """A decoder with no head, fed the usual batches of text. docs/extending.md has the contract.

    `fields`, `examples`, `extend_model` and `loss` are public. The rest is for the objectives in this package.
    """

    # As a method: (path, encode) -> the rows of a source, each a dict of the fields. None: the usual text.
    examples: Callable[..., Sequence[Mapping[str, Any]]] | None = None

    def __init__(self, config: Config) -> None:
        self.config = config

    def fields(self) -> dict[str, Field]:
        """The arrays of one row."""
        return objective_spec(self.config).fields(self.config)

    def extend_model(self, model: Transformer, rngs: nnx.Rngs) -> None:  # noqa: B027
        """Adds layers of its own, as attributes of the model."""

    @abc.abstractmethod
    def loss(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> LossOutput:
        """Of a micro-batch, from its final hidden states."""

    def make_model(self, options: Options) -> Transformer:
        return Transformer(self.config.model, options, self.make_head())

    def make_head(self) -> nnx.Module | None:
        return None

    def extend_batch(self, model: Transformer, batch: Batch) -> Batch:
        """Adds what the loss needs of whole sequences, before one that is `per_token` gets a part of them."""
        return batch

    def scores(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> Array:
        """With a reference: some numbers for each row. `loss` finds the reference's in the batch."""
        raise NotImplementedError

    def positions(self, batch: Batch) -> Array:
        return batch["positions"] if "positions" in batch else jnp.arange(batch["inputs"].shape[1])[None]

    def segments(self, batch: Batch) -> Array | None:
        return batch.get("segment_ids")

    def context(self, model: Transformer, batch: Batch) -> Context:
        return model.context(
            self.positions(batch), self.segments(batch), batch.get(DROPOUT_SEED), batch.get(ROW_WEIGHTS)
        )

    def embed(self, model: Transformer, batch: Batch, context: Context) -> HiddenStates:
        return model.embed(batch["inputs"], self.positions(batch), context, batch.get("token_types"))

    def check_batch(self, batch: Batch) -> dict[str, Array]:
        """The batch in the step's types. A pure step cannot raise, so an id outside its table gets weight NaN."""
        fields = self.fields()
        self.check_shapes({name: jnp.shape(value) for name, value in batch.items()})
        arrays = {name: jnp.asarray(value, fields[name].dtype) for name, value in batch.items()}
        weights = arrays["weights"]
        for name, limit in self.limits().items():
            ids = self.positions(arrays) if name == "positions" else arrays.get(name)
            if ids is None:
                continue
            is_outside = (ids < 0) | (ids >= limit)
            if name == "targets" and ids.shape == weights.shape:  # one that does not count may be anything
                is_outside &= weights != 0
            elif ids.shape != weights.shape:
                is_outside = jnp.expand_dims(is_outside.reshape(len(ids), -1).any(1), range(1, weights.ndim))
            weights = jnp.where(is_outside, jnp.nan, weights)
        return arrays | {"weights": weights}

    def limits(self) -> dict[str, int]:
        model = self.config.model
        limits = {name: field.limit for name, field in self.fields().items() if field.limit}
        limits |= {"inputs": model.vocab_size} if "inputs" in self.fields() else {}
        return limits | ({"positions": model.max_positions} if model.positions == "learned" else {})

    def check_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if self.examples is None and objective_spec(self.config).is_decoder:
            return check_text_shapes(shapes)
        check_exact_shapes(self, shapes)


def check_exact_shapes(objective: Objective, shapes: dict[str, tuple[int, ...]]) -> None:
    rows = shapes.get("weights", (0,))[:1]
    wanted = {name: (*rows, *field.shape) for name, field in objective.fields().items()}
    if shapes != wanted:
        name = objective.config.objective
        raise DataError(f"A batch for this {name} config holds {wanted}. This one holds {shapes}.")


REQUIRED_FIELDS = ("inputs", "targets", "weights")
OPTIONAL_FIELDS = ("segment_ids", "positions")


def check_text_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    """Such a batch may have any length."""
    is_named = set(REQUIRED_FIELDS) <= set(shapes) <= {*REQUIRED_FIELDS, *OPTIONAL_FIELDS}
    if not is_named or set(shapes.values()) != {shapes["inputs"]} or len(shapes["inputs"]) != 2:
        raise DataError(
            f"A batch holds {', '.join(REQUIRED_FIELDS)}, and may hold {' and '.join(OPTIONAL_FIELDS)}, "
            f"all of one shape [sequences, length]. This one holds {shapes}."
        )
