"""Next-token prediction with a teacher, whose frozen model runs beside the head."""

from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from jaxlm.config.components import per_token
from jaxlm.config.distill import teacher_config
from jaxlm.config.origins import TEACHER
from jaxlm.forward.losses import DROPOUT_SEED, Batch, LossOutput, Mean, scaled_weights
from jaxlm.forward.model_with_loss import options_for
from jaxlm.model.layers import HiddenStates
from jaxlm.model.params import annotate, variables
from jaxlm.model.transformer import Options, Transformer
from jaxlm.objectives.causal_lm.objective import CausalLM
from jaxlm.ops.cross_entropy import Head, Hidden
from jaxlm.ops.distillation import Parts, divergence, sum_over_chunks
from jaxlm.ops.vocabulary import local_logits, log_sum_exp, score_targets, without_padding

TEACHER_HIDDEN = "teacher_hidden"  # in the batch


class Distillation(CausalLM):
    def make_model(self, options: Options) -> Transformer:
        model: Any = super().make_model(options)
        config = teacher_config(self.config)
        own_options = options_for(config, *options.target) if options.target else options
        teacher = CausalLM(config).make_model(own_options)
        annotate(teacher, stage="head", trainable=False, origin=TEACHER, of_task=False)
        annotate(teacher.layers, stage="beside")
        for path, variable in variables(teacher):
            variable.set_value(replace(variable.get_value(), copy_of=path))
        model.teacher = nnx.data(teacher)
        return model

    def extend_batch(self, model: Any, batch: Batch) -> Batch:
        teacher: Transformer = model.teacher
        plain = {name: x for name, x in batch.items() if name != DROPOUT_SEED}
        with jax.named_scope("teacher"):
            context = self.context(teacher, plain)
            x, _ = teacher.run_blocks(self.embed(teacher, plain, context), context)
            return {**batch, TEACHER_HIDDEN: teacher.finish(x)}

    @per_token
    def loss(self, model: Any, hidden: HiddenStates, batch: Batch) -> LossOutput:
        taught = batch[TEACHER_HIDDEN]
        by_token = (taught.reshape(-1, taught.shape[-1]), batch["targets"].ravel(), scaled_weights(batch).ravel())
        total, parts = sum_over_chunks(
            self.chunk_loss,
            model.options.loss_chunk,
            hidden.reshape(-1, hidden.shape[-1]),
            model.head_weight,
            by_token,
            model.teacher.head_weight,
        )
        parts = lax.stop_gradient(parts)
        # The z-loss's gradient goes with the loss, and its term only reports its value.
        terms = {"z_loss": Mean(parts.z_loss)} if self.config.model.z_loss else {}
        metrics = {"cross_entropy": Mean(parts.cross_entropy), "teacher_kl": Mean(parts.divergence)}
        return LossOutput(Mean(total - parts.z_loss), terms, metrics)

    def chunk_loss(self, hidden: Hidden, head: Head, by_token: Any, teacher_head: Head) -> tuple[Array, Parts]:
        model = self.config.model
        distill = self.config.distill
        assert self.config.teacher
        taught, targets, weights = by_token
        logits = local_logits(hidden, head, model)
        # Either model may have spare rows past the tokenizer's last. The teacher's odds are over those that both have.
        teacher_logits = without_padding(local_logits(taught, teacher_head, self.config.teacher), model.vocab_size)
        parts = Parts(
            cross_entropy=-score_targets(logits, targets)[0],
            divergence=divergence(logits, teacher_logits, distill.temperature),
            z_loss=model.z_loss * log_sum_exp(logits) ** 2,
        )
        parts = Parts(*((weights * x).sum() for x in parts))
        from_teacher = distill.weight * distill.temperature**2 * parts.divergence
        return (1 - distill.weight) * parts.cross_entropy + from_teacher + parts.z_loss, parts
