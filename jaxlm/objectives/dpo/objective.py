"""The loss of Rafailov et al. (2023). A pair goes through the blocks as two sequences."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxlm.forward.losses import DROPOUT_SEED, REFERENCE_SCORES, ROW_WEIGHTS, Batch, LossOutput
from jaxlm.forward.objective import check_exact_shapes
from jaxlm.model.layers import Context, HiddenStates
from jaxlm.model.transformer import Transformer
from jaxlm.objectives.causal_lm.objective import CausalLM
from jaxlm.ops.dropout import fold


def as_sequences(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


class Dpo(CausalLM):
    def check_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        check_exact_shapes(self, shapes)

    def positions(self, batch: Batch) -> Array:
        return jnp.arange(batch["inputs"].shape[-1])[None]

    def context(self, model: Transformer, batch: Batch) -> Context:
        """Padding follows the answer, so causal attention needs no mask for it."""
        seeds = as_sequences(fold(batch[DROPOUT_SEED][:, None], jnp.arange(2))) if DROPOUT_SEED in batch else None
        return model.context(self.positions(batch), None, seeds, jnp.repeat(batch[ROW_WEIGHTS] / 2, 2))

    def embed(self, model: Transformer, batch: Batch, context: Context) -> HiddenStates:
        return model.embed(as_sequences(batch["inputs"]), self.positions(batch), context)

    def scores(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> Float[Array, "pairs 2"]:
        """Each answer's log-probability."""
        log_probs = model.log_probs(hidden, as_sequences(batch["targets"])).reshape(batch["targets"].shape)
        return jnp.where(batch["in_answer"] > 0, log_probs, 0).sum(-1)

    def loss(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> LossOutput:
        chosen, rejected = self.config.dpo.beta * (self.scores(model, hidden, batch) - batch[REFERENCE_SCORES]).T
        margin = chosen - rejected
        metrics = dict(margin=margin, accuracy=margin > 0, chosen_reward=chosen, rejected_reward=rejected)
        return LossOutput(-jax.nn.log_sigmoid(margin), metrics=metrics)
