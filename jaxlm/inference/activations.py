"""The logits and the hidden states of rows of token ids. Rows are padded to a few shapes, to spare compiles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int

from jaxlm.config.components import is_per_token
from jaxlm.forward.losses import Batch
from jaxlm.inference.engine import Engine, longest_short_text, power_of_two
from jaxlm.inference.generation import SHORTEST_PROMPT
from jaxlm.inference.scoring import PASS_TOKENS
from jaxlm.model.params import Params
from jaxlm.parallel.mesh import BATCH_SPEC

Rows = Int[np.ndarray, "batch length"]


class Activations:
    """For an engine with one replica."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.logits_step = jax.jit(engine.on_each_device(engine.model.logits, [BATCH_SPEC], BATCH_SPEC))
        specs = [BATCH_SPEC, PartitionSpec()]
        self.hidden_step = jax.jit(engine.on_each_device(self.local_hidden_states, specs, BATCH_SPEC))

    def logits(self, tokens: Rows) -> Float[np.ndarray, "batch length vocab"]:
        return self.in_passes(self.logits_step, tokens, self.engine.config.vocab_size)

    def hidden_states(self, tokens: Rows, layer: int) -> Float[np.ndarray, "batch length width"]:
        """After that many blocks. After all of them, the final norm is applied too."""
        return self.in_passes(self.hidden_step, tokens, self.engine.config.width, np.int32(layer))

    def local_hidden_states(self, weights: Params, batch: Batch, layer: Array) -> Array:
        """`layer` is traced, so that one program serves them all."""
        model = self.engine.model.bind(weights)
        context = self.engine.model.context(batch)
        x = wanted = self.engine.model.embed(weights, batch)
        for i, block in enumerate(model.layers):
            wanted = jnp.where(layer == i, x, wanted)
            x, _ = model.run_unit(x, [block], i, "none", context)
        return jnp.where(layer == len(model.layers), model.normed(x), wanted)

    def padded_length(self, length: int) -> int:
        """As far as padding changes nothing before it."""
        components = self.engine.model.config.components
        if not all(is_per_token(each) for each in (components.attention, components.transform_model) if each):
            return length
        model = self.engine.config
        limit = model.max_positions if model.positions == "learned" else longest_short_text(model)
        padded = power_of_two(max(length, SHORTEST_PROMPT))
        return int(min(padded, limit)) if length <= limit else padded

    def in_passes(self, step: Callable[..., Array], tokens: Rows, size: int, *more: np.int32) -> np.ndarray:
        count, length = tokens.shape
        padded = self.padded_length(length)
        rows = min(power_of_two(count), max(PASS_TOKENS[self.engine.platform] // padded, 1))
        results = np.empty((count, length, size), np.float32)
        for start in range(0, count, rows):
            part = tokens[start : start + rows]
            inputs = np.pad(part, ((0, rows - len(part)), (0, padded - length)))
            batch = self.engine.by_rows({"inputs": inputs, "lengths": np.full(rows, length, np.int32)})
            results[start : start + rows] = np.asarray(step(self.engine.weights, batch, *more))[: len(part), :length]
        return results
