"""A model that someone has saved: a run, one of its checkpoints, a Hugging Face folder or a hub name."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm.base.errors import ConfigError, DataError, some
from jaxlm.base.hub import EMA, at_commit
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.run_folder import TOKENIZER_FOLDER, read_record
from jaxlm.config.components import MODEL_COMPONENTS, Components, component_differences, describe_components
from jaxlm.config.load import parse_config
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, DataConfig, ModelConfig
from jaxlm.config.schema.keys import names_where
from jaxlm.data.reading import CURRENT, Reading, reading_of
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.data.tokenize.tokenizer_files import settings_for
from jaxlm.forward.build import specs_of


class Weights(Protocol):
    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """In any order, and few at a time, so that the host never holds them all."""


@dataclass(frozen=True)
class SavedModel:
    name: str
    model: ModelConfig
    data: DataConfig  # its tokenizer, end token, chat template, and the form of its sequences
    weights: Callable[[], Weights]  # may download
    family: str | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # as in generation_config.json
    has_other_tokenizer: bool = False  # one that the user named
    components: Components = field(default_factory=Components)  # from a config file that the user named
    trained_with: Mapping[str, str] = field(default_factory=dict)  # the components of its run, described
    custom: Any = Config.custom
    reading: Reading = CURRENT  # how its run made tokens of raw files

    def end_ids(self, *trained: int) -> list[int]:
        """A published model's files have the last word. A run also ends on the tokens that it was trained to."""
        stated = stated_ends(self.generation)
        return list(dict.fromkeys(stated if stated and self.family else (*trained, *stated)))

    @functools.cached_property
    def config(self) -> Config:
        """All that building the model reads. A run folder never makes jaxlm run code, so the user must name that."""
        given = describe_components(self.components)
        for key in MODEL_COMPONENTS:
            if key in self.trained_with and key not in given:
                raise ConfigError(
                    f"{self.name} was trained with components.{key} ({self.trained_with[key].partition('#')[0]}). "
                    "Name the config file that defines it: --config=FILE."
                )
        stored, current = ({key: x[key] for key in MODEL_COMPONENTS if key in x} for x in (self.trained_with, given))
        for difference in component_differences(stored, current):
            warn_once(f"Since {self.name} was trained, {difference}.")
        objective: Any = self.model.objective
        return Config(objective, self.model, self.data, custom=self.custom, components=self.components)

    def require(self, work: str, kind: str, is_of_kind: bool) -> None:
        if not is_of_kind:
            raise ConfigError(
                f"{work} needs a {kind} model, and {self.name} is a {self.model.objective} one. "
                "jaxlm eval --data measures any kind."
            )

    def require_decoder(self, work: str) -> None:
        self.require(work, "causal_lm", objective_spec(self.model).is_decoder)

    def trained_part(self) -> "SavedModel":
        """For work that cannot start a missing head afresh."""
        is_published_encoder = self.family and not objective_spec(self.model).is_decoder
        missing = getattr(self.weights(), "missing", ()) if is_published_encoder else ()
        if missing and not all(name.startswith(("head.pooler.", "head.next_sentence.")) for name in missing):
            raise DataError(
                f"{self.name} has no head for {self.model.objective}: it lacks {some(missing)}. Train one, with "
                "train.init_from set to this model."
            )
        return replace(self, model=replace(self.model, next_sentence=False)) if missing else self

    def tokenizer(self) -> Tokenizer:
        if self.data.tokenizer is None:
            raise ConfigError(
                f"{self.name} has no tokenizer.json. Name the tokenizer that it was trained with: --tokenizer=NAME."
            )
        tokenizer = self.reading.load_tokenizer(self.data.tokenizer, self.data.eod_token)
        spare = sum(i >= self.model.vocab_size for i in tokenizer.special.values())  # such as a padding token
        if max(tokenizer.eod + 1, (tokenizer.vocab_size - spare) * self.has_other_tokenizer) > self.model.vocab_size:
            raise ConfigError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, and {self.name} only "
                f"{self.model.vocab_size:,}. Name the one that it was trained with: --tokenizer=NAME."
            )
        return tokenizer


def source_shapes(saved: SavedModel, weights: Weights) -> dict[str, tuple[int, ...]]:
    """Of what it holds. A run's own list has what its components added too."""
    if hasattr(weights, "shapes"):
        return weights.shapes()
    missing = getattr(weights, "missing", ())
    return {name: spec.shape for name, spec in specs_of(saved.model).items() if name not in missing}


def stated_ends(generation: Mapping[str, Any]) -> list[int]:
    ends = generation.get("eos_token_id")
    return [i for i in (ends if isinstance(ends, list) else [ends]) if isinstance(i, int)]


def tokenizer_copy(checkpoint: Path, manifest: Manifest) -> Path | None:
    """That of its own run. A checkpoint that was copied elsewhere may lie beside any other."""
    if (checkpoint / TOKENIZER_FOLDER / "tokenizer.json").exists():  # as another run's links to it have
        return checkpoint.absolute() / TOKENIZER_FOLDER
    steps = checkpoint.resolve().parent
    if steps.name != "checkpoints" or not (steps.parent / TOKENIZER_FOLDER / "tokenizer.json").exists():
        return None
    with contextlib.suppress(DataError, KeyError):
        if read_record(steps.parent)[1]["history"]["run"] != manifest["history"]["run"]:
            return None
    return steps.parent / TOKENIZER_FOLDER


def from_checkpoint(checkpoint: OpenCheckpoint, ema: bool = False) -> SavedModel:
    """With `ema`, the model of its moving average."""

    def weights() -> Weights:
        from jaxlm.checkpoint.stored_weights import StoredWeights  # Orbax takes seconds to import

        checkpoint.verify_once()
        return StoredWeights(checkpoint, ema)

    folder = checkpoint.path
    manifest = checkpoint.manifest
    config = parse_config(manifest["config"])
    copy = tokenizer_copy(folder, manifest)
    own = config.data
    kept = {key: getattr(own, key) for key in names_where(DataConfig, tag="sample_form")}
    kept["cloze"] = replace(own.cloze, titles=None)
    tokenizer = own.tokenizer and at_commit(own.tokenizer, manifest.get("commits", {}).get(own.tokenizer))
    data = DataConfig(tokenizer=tokenizer, eod_token=own.eod_token, chat_template=own.chat_template)
    data = replace(settings_for(str(copy)) if copy else data, **kept)
    return SavedModel(
        str(folder / EMA if ema else folder),
        config.model,
        data,
        weights,
        generation=manifest.get("generation", {}),
        trained_with=manifest.get("components", {}),
        custom=config.custom,
        reading=reading_of(manifest),
    )
