"""What is known of DPO without JAX."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.config.model import DROPOUT_KEYS
from jaxlm.config.objectives import Field, ObjectiveSpec
from jaxlm.config.schema import Config, ModelConfig

SIDES = ("chosen", "rejected")


class Spec(ObjectiveSpec):
    objective = "jaxlm.objectives.dpo.objective:Dpo"
    sources = "jaxlm.objectives.dpo.sources:PairSources"
    body = "decoder"
    is_decoder = True
    has_reference = True

    def resolve_model(self, model: ModelConfig) -> ModelConfig:
        """The reference has no dropout, so the source's would only add noise to the margins."""
        unset: dict[str, Any] = {key: 0.0 for key in DROPOUT_KEYS if getattr(model, key) is None}
        return replace(model, **unset)

    def resolve(self, config: Config) -> Config:
        if config.components.objective:
            raise ConfigError("components.objective and objective=dpo each bring a loss. Leave one out.")
        return config

    def sequence_lengths(self, config: Config) -> dict[str, int]:
        return {"data.seq_len": config.data.seq_len, "the rejected answer's data.seq_len": config.data.seq_len}

    def fields(self, config: Config) -> dict[str, Field]:
        """A row is a pair: the prompt with the chosen answer, and the prompt with the rejected one."""
        shape = (len(SIDES), config.data.seq_len)
        return {
            "inputs": Field(shape, limit=config.model.vocab_size),
            "targets": Field(shape, limit=config.model.vocab_size),
            "in_answer": Field(shape, limit=2),
            "weights": Field((), "float32"),
        }

    def metrics(self, config: Config) -> list[str]:
        return ["margin", "accuracy", "chosen_reward", "rejected_reward"]

    def logits_share(self, config: Config) -> float:
        return len(SIDES)

    def describe_row(self, config: Config, row: Mapping[str, Any], text: Callable[[Any], str]) -> tuple[str, str]:
        is_answer = row["in_answer"] > 0
        prompt = row["inputs"][0, : is_answer[0].argmax() + 1]
        return text(prompt), "".join(
            f"\n{side}: {text(row['targets'][i][is_answer[i]])}" for i, side in enumerate(SIDES)
        )
