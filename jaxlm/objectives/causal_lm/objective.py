"""The head over the vocabulary, and the cross-entropy of each next token."""

from flax import nnx
from jax import lax

from jaxlm.config.components import per_token
from jaxlm.forward.losses import Batch, LossOutput, Mean, mean_of, scaled_weights
from jaxlm.forward.objective import Objective
from jaxlm.model.layers import HiddenStates, Table
from jaxlm.model.transformer import Transformer
from jaxlm.ops.cross_entropy import CrossEntropy, chunked_cross_entropy
from jaxlm.ops.vocabulary import log_sum_exp


class CausalLM(Objective):
    """Derive from it to add to the usual loss, or to use the head in another way."""

    def make_head(self) -> nnx.Module | None:
        config = self.config.model
        return None if config.tie_embeddings else Table(config, "head", vocab=config.vocab_size)

    @per_token
    def loss(self, model: Transformer, hidden: HiddenStates, batch: Batch) -> LossOutput:
        if batch["weights"].shape != batch["targets"].shape:
            raise TypeError("CausalLM.loss needs a weight for each target. With one for each row, use model.log_probs")
        z_loss = self.config.model.z_loss
        if not z_loss:
            return LossOutput(Mean(cross_entropy(model, hidden, batch, 0.0).total))
        if self.config.components.objective:  # it may scale or drop either part, so each needs a gradient of its own
            term = z_loss * model.map_logits(log_sum_exp, hidden) ** 2
            return LossOutput(Mean(cross_entropy(model, hidden, batch, 0.0).total), {"z_loss": mean_of(term, batch)})
        # The fused op has one gradient for both. It goes with the loss, and the term only reports its value.
        total, plain = cross_entropy(model, hidden, batch, z_loss)
        loss = lax.stop_gradient(plain) + (total - lax.stop_gradient(total))
        return LossOutput(Mean(loss), {"z_loss": Mean(lax.stop_gradient(total - plain))})


def cross_entropy(model: Transformer, hidden: HiddenStates, batch: Batch, z_loss: float) -> CrossEntropy:
    return chunked_cross_entropy(
        hidden.reshape(-1, model.config.width).astype(model.options.dtype),
        model.head_weight,
        batch["targets"].ravel(),
        scaled_weights(batch).ravel(),
        model.config.vocab_size,
        z_loss,
        model.options.loss_chunk,
        model.config.logit_softcap,
    )
