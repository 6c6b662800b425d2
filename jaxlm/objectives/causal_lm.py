"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm.config.errors import DataError
from jaxlm.config.layouts import Unit, stages
from jaxlm.config.schema import Config
from jaxlm.model.layers import Context, Stream
from jaxlm.model.params import Params, bind, param_specs
from jaxlm.model.transformer import Options, Transformer
from jaxlm.ops.attention import make_kernel
from jaxlm.ops.cross_entropy import Losses, chunked_cross_entropy
from jaxlm.ops.routing import Routing
from jaxlm.parallel.collectives import own_part

Batch = Mapping[str, Any]  # of JAX or NumPy arrays

REQUIRED_FIELDS = ("inputs", "targets", "weights")
OPTIONAL_FIELDS = ("segment_ids", "positions")
LOSS_CHUNK = {"gpu": 4096, "cpu": 512}


def field_type(name: str) -> Any:
    return jnp.float32 if name == "weights" else jnp.int32


def loss_chunk(config: Config, platform: str) -> int:
    return config.train.loss_chunk or LOSS_CHUNK.get(platform, LOSS_CHUNK["gpu"])


def positions_of(batch: Batch) -> Array:
    return batch["positions"] if "positions" in batch else jnp.arange(batch["inputs"].shape[1])[None]


class CausalLM:
    def __init__(self, config: Config, platform: str) -> None:
        self.config, self.chunk = config.model, loss_chunk(config, platform)
        kernel = make_kernel(config.model, config.precision.compute, platform)
        options = Options(
            units=tuple(unit for stage in stages(config) for unit in stage),
            splits_stream=config.mesh.sequence_parallel and config.mesh.tensor > 1,
            gathers_layers=config.mesh.zero == 3,
            offloads=config.train.offload_activations,
            fp8=config.precision.fp8_scaling if config.precision.fp8 else None,
        )
        self.model = Transformer(config.model, kernel, options)
        self.specs = param_specs(self.model)

    def loss(self, params: Params, batch: Batch) -> Losses:
        """The weighted sum over the batch's tokens. There is dropout only if the batch holds `noise`."""
        model = bind(self.model, params)
        hidden, routing = model(batch["inputs"], positions_of(batch), self.context(batch))
        return self.cross_entropy(hidden, model.head_weight, batch)._replace(routing=routing)

    def context(self, batch: Batch) -> Context:
        by_row = (batch[name][:, 0] if name in batch else None for name in ("noise", "row_weights"))
        return self.model.context(positions_of(batch), batch.get("segment_ids"), *by_row)

    def cross_entropy(self, hidden: Stream, head: Array, batch: Batch) -> Losses:
        targets, weights = (own_part(batch[name], "sequence").ravel() for name in ("targets", "weights"))
        config, hidden = self.config, hidden.reshape(-1, hidden.shape[-1])
        return chunked_cross_entropy(hidden, head, targets, weights, config.vocab_size, config.z_loss, self.chunk)

    def logits(self, params: Params, batch: Batch) -> Array:
        """The whole logits in fp32, from unsplit parameters. Training never makes them."""
        model = bind(self.model, params)
        hidden, _ = model(batch["inputs"], positions_of(batch), self.context(batch))
        head = model.head_weight[: self.config.vocab_size]
        return jnp.einsum("btd,vd->btv", hidden, head, preferred_element_type=jnp.float32)

    # The same loss in pieces, for a pipeline.

    def embed(self, params: Params, batch: Batch) -> Stream:
        return bind(self.model, params).embed(batch["inputs"], positions_of(batch), self.context(batch))

    def layers(
        self, params: Params, x: Stream, batch: Batch, unit: Unit, first: Array
    ) -> tuple[Stream, Routing | None]:
        model = bind(self.model, params)
        return model.apply(x, [model.layers[i] for i in unit.layers], first, unit.remat, self.context(batch))

    def head_loss(self, params: Params, x: Stream, batch: Batch) -> Losses:
        model = bind(self.model, params)
        return self.cross_entropy(model.finish(x), model.head_weight, batch)

    def is_in_head(self, name: str) -> bool:
        return name.startswith(("final_norm", "embedding" if self.config.tie_embeddings else "head"))

    def checked(self, batch: Batch) -> dict[str, Array]:
        """A batch in the step's types. A pure step cannot raise, so an id outside its table gets weight NaN."""
        shapes = {name: jnp.shape(value) for name, value in batch.items()}
        named = set(REQUIRED_FIELDS) <= set(batch) <= {*REQUIRED_FIELDS, *OPTIONAL_FIELDS}
        if not named or set(shapes.values()) != {shapes["inputs"]} or len(shapes["inputs"]) != 2:
            raise DataError(
                f"A batch holds {', '.join(REQUIRED_FIELDS)}, and may hold {' and '.join(OPTIONAL_FIELDS)}, "
                f"all of one shape [sequences, length]. This one holds {shapes}."
            )
        batch = {name: jnp.asarray(x, field_type(name)) for name, x in batch.items()}
        inputs, targets = ((batch[name] < 0) | (batch[name] >= self.config.vocab_size) for name in REQUIRED_FIELDS[:2])
        if self.config.positions == "learned":
            positions = batch.get("positions", jnp.arange(shapes["inputs"][1]))
            inputs |= (positions < 0) | (positions >= self.config.max_positions)
        return {**batch, "weights": jnp.where(inputs | (targets & (batch["weights"] != 0)), jnp.nan, batch["weights"])}
