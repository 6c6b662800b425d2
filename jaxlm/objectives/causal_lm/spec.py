"""What is known of next-token prediction without JAX."""

from jaxlm.config.objectives import Field, ObjectiveSpec
from jaxlm.config.schema import Config


class Spec(ObjectiveSpec):
    objective = "jaxlm.objectives.causal_lm.objective:CausalLM"
    sources = "jaxlm.data.sampling.sources:Sources"
    body = "decoder"
    is_decoder = True

    def objective_for(self, config: Config) -> str:
        return "jaxlm.objectives.causal_lm.distillation:Distillation" if config.distill.teacher else self.objective

    def fields(self, config: Config) -> dict[str, Field]:
        shape = (config.data.seq_len,)
        return {
            "inputs": Field(shape, limit=config.model.vocab_size),
            "targets": Field(shape, limit=config.model.vocab_size),
            "weights": Field(shape, "float32"),
            "segment_ids": Field(shape),
            "positions": Field(shape),
        }

    def planned_fields(self, config: Config) -> list[str]:
        is_wanted = {"segment_ids": config.data.isolate_documents, "positions": config.data.reset_positions}
        return [name for name in self.fields(config) if is_wanted.get(name, True)]

    def logits_share(self, config: Config) -> float:
        return 1

    def metrics(self, config: Config) -> list[str]:
        of_distillation = ["cross_entropy", "teacher_kl"] if config.distill.teacher else []
        return [*of_distillation, "mtp_loss"] if config.model.mtp.depth else of_distillation
