"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlm.config.errors import DataError
from jaxlm.config.schema import Config
from jaxlm.model.params import Params, bind, param_specs
from jaxlm.model.transformer import Transformer
from jaxlm.ops.attention import make_kernel
from jaxlm.ops.cross_entropy import Losses, chunked_cross_entropy
from jaxlm.parallel.collectives import share_over

Batch = Mapping[str, Any]  # of JAX or NumPy arrays

REQUIRED_FIELDS = ("inputs", "targets", "weights")
OPTIONAL_FIELDS = ("segment_ids", "positions")
LOSS_CHUNK = {"gpu": 4096, "cpu": 512}


def field_type(name: str) -> Any:
    return jnp.float32 if name == "weights" else jnp.int32


def loss_chunk(config: Config, platform: str) -> int:
    return config.train.loss_chunk or LOSS_CHUNK.get(platform, LOSS_CHUNK["gpu"])


class CausalLM:
    def __init__(self, config: Config, platform: str) -> None:
        self.config, self.chunk = config.model, loss_chunk(config, platform)
        kernel = make_kernel(config.model, config.precision.compute, platform)
        self.model = Transformer(config.model, kernel, config.train.remat)
        self.specs = param_specs(self.model)

    def loss(self, params: Params, batch: Batch) -> Losses:
        """The weighted sum over the batch's tokens. There is dropout only if the batch holds `noise`."""
        model, noise = bind(self.model, params), batch["noise"][:, 0] if "noise" in batch else None
        hidden = model(batch["inputs"], batch.get("positions"), batch.get("segment_ids"), noise)
        hidden = share_over(hidden.reshape(-1, hidden.shape[-1]), "vocab")
        targets, weights = batch["targets"].ravel(), batch["weights"].ravel()
        return chunked_cross_entropy(
            hidden, model.head_weight, targets, weights, self.config.vocab_size, self.config.z_loss, self.chunk
        )

    def logits(self, params: Params, batch: Batch) -> Array:
        """The whole logits in fp32, from unsplit parameters. Training never makes them."""
        model = bind(self.model, params)
        hidden = model(batch["inputs"], batch.get("positions"), batch.get("segment_ids"))
        head = model.head_weight[: self.config.vocab_size]
        return jnp.einsum("btd,vd->btv", hidden, head, preferred_element_type=jnp.float32)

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
