"""The objectives by name, and the interface through which the rest of the package knows them."""

import abc
import functools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxlm.base.errors import ConfigError, either
from jaxlm.config.batch_sizes import is_ramped
from jaxlm.config.components import check_signature, component_errors
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.config.schema.implications import is_set, unread_keys
from jaxlm.config.schema.objectives import CAUSAL as CAUSAL
from jaxlm.config.schema.objectives import DPO, IMAGES, MASKED, RETRIEVAL, SPANS, TEXT_ENCODERS

FOLDERS = {CAUSAL: "causal_lm", MASKED: "bert", SPANS: "squad", RETRIEVAL: "retrieval", IMAGES: "vit", DPO: "dpo"}
OBJECTIVE_METHODS = {
    "fields": (),
    "examples": ("path", "encode"),
    "extend_model": ("model", "rngs"),
    "loss": ("model", "hidden", "batch"),
}
MODELS = {name: type("ModelConfig", (ModelConfig,), {"objective": name}) for name in (*TEXT_ENCODERS, IMAGES)}


class Field(NamedTuple):
    """One array of a batch, without its first dimension."""

    shape: tuple[int, ...]
    dtype: str = "int32"
    limit: int | None = None  # the values are from 0 to below this


class ObjectiveSpec(abc.ABC):
    """What the package may ask of an objective without JAX. Nothing else asks which one it has."""

    # Its other parts, as `module:name`. Each is imported when it is needed.
    objective: str  # an `Objective`
    sources: str  # the `Sources` that open its data
    score_file = "jaxlm.inference.saved:file_loss"  # for `jaxlm eval --data`
    scorer: str | None = None  # what a run's evaluation adds to the loss

    body: str  # objectives with the same one can start from each other's weights
    is_decoder = False  # its attention is causal, and it can generate
    reads_images = False
    needs_whole_batch = False  # a row's loss depends on the other rows
    has_reference = False  # its loss compares the model's `scores` with those that it had before the first step
    writes_predictions = False
    takes_user_layers = True
    usual_length: int | None = None  # of a sequence, for a published model that does not tell

    def objective_for(self, config: Config) -> str:
        return self.objective

    def resolve_model(self, model: ModelConfig) -> ModelConfig:
        return model

    def resolve(self, config: Config) -> Config:
        """Checks its own keys, and fills in those that are derived."""
        return config

    def fixed_length(self, model: ModelConfig) -> int | None:
        """Of a sequence, if the model leaves no choice."""
        return None

    def sequence_lengths(self, config: Config) -> dict[str, int]:
        """Of all that goes through the blocks for one row, by key."""
        return {"data.seq_len": config.data.seq_len}

    @abc.abstractmethod
    def fields(self, config: Config) -> dict[str, Field]:
        """All that a batch may hold."""

    def planned_fields(self, config: Config) -> list[str]:
        """Those that it will hold, as far as the config tells."""
        return list(self.fields(config))

    def metrics(self, config: Config) -> list[str]:
        """What the steps report beside the loss."""
        return []

    def evaluation_metrics(self, config: Config) -> list[str]:
        return self.metrics(config)

    def logits_share(self, config: Config) -> float:
        """The share of a sequence's tokens that get logits over the vocabulary."""
        return 0

    def flops_outside_blocks(self, config: Config) -> int:
        """For each token, forward and backward. A head that sees one token of a sequence is too small to count."""
        return round(6 * config.model.width * config.model.vocab_size * self.logits_share(config))

    def head_settings(self, source: ModelConfig, model: ModelConfig) -> dict[str, Any]:
        """Under `train.init_from`, the settings of the head that do not simply come from the source."""
        return {}

    def adopt_head(self, value: Any, source: ModelConfig, model: ModelConfig, source_name: str) -> Any:
        """Likewise, one of the head's weights."""
        return value

    def describe_row(self, config: Config, row: Mapping[str, Any], text: Callable[[Any], str]) -> tuple[str, str]:
        """For `jaxlm inspect`: what the model sees of an example, and what it is to learn."""
        return text(row["inputs"]), ""


def objective_spec(config: Config | ModelConfig) -> ObjectiveSpec:
    return named_spec(config.objective)


@functools.cache
def named_spec(name: str) -> ObjectiveSpec:
    return pkgutil.resolve_name(f"jaxlm.objectives.{FOLDERS[name]}.spec:Spec")()


def user_objective(config: Config) -> Any:
    """What `components.objective` gives, once its form is checked."""
    assert config.components.objective
    with component_errors("objective"):
        objective = config.components.objective(config)
        if not any(kind.__module__ == "jaxlm.forward.objective" for kind in type(objective).__mro__):
            raise TypeError(f"it must give a jaxlm.Objective, not {type(objective).__name__}")
        if getattr(objective, "config", None) is not config:
            raise TypeError("its __init__ must call super().__init__(config)")
    for method, arguments in OBJECTIVE_METHODS.items():
        if getattr(objective, method) is not None:
            check_signature(f"components.objective's {method}", getattr(objective, method), arguments)
    return objective


def for_objective(model: ModelConfig, objective: str) -> ModelConfig:
    """The same blocks under that objective's head, without the settings of any other."""
    unread = (key.partition(".") for key in unread_keys(objective))
    blank = {key: getattr(ModelConfig, key) for section, _, key in unread if section == "model"}
    return MODELS.get(objective, ModelConfig)(**vars(model) | blank)


def resolve_objective(config: Config) -> Config:
    objective = config.objective
    for key, readers in unread_keys(objective).items():
        if is_set(config, key):
            raise ConfigError(f"{key} belongs to {either(readers)}, and the objective is {objective}. Leave it out.")
    model = for_objective(config.model, objective)
    spec = objective_spec(config)
    config = spec.resolve(replace(config, model=spec.resolve_model(model)))
    if spec.needs_whole_batch and is_ramped(config.train):
        raise needs_one_micro_batch("train.ramp")
    return config


def needs_one_micro_batch(key: str) -> ConfigError:
    return ConfigError(
        f"{key} cuts a step into several micro-batches, and retrieval takes a query's negatives from its own, so it "
        "would learn from fewer. Leave it out. To save memory, set train.remat or use more devices."
    )
