"""What becomes of each setting that differs from the model of `train.init_from`.

One that the weights can take counts, and any other is refused. But a config that was written for another model gives
way to the source, with a warning, so that any recipe can start from any weights.
"""

import functools
import logging
import operator
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from jaxlm.base.errors import ConfigError, some
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.model import TRAINING_KEYS, resolve_model
from jaxlm.config.moe import MOE_TRAINING_KEYS
from jaxlm.config.parse import is_derived, replace_at
from jaxlm.config.rotation import ROTARY_KEYS
from jaxlm.config.schema import Config, ModelConfig, Stated
from jaxlm.config.schema.stated import SIZES
from jaxlm.config.tracking import FIELDS, differs_from_default
from jaxlm.data.tokenize.tokenizer import Tokenizer, load_tokenizer, vocab_fingerprints, vocab_of
from jaxlm.forward.build import specs_of
from jaxlm.pretrained.init_from import is_table

TOKENIZER = "data.tokenizer"
VOCABULARY = "model.vocab_size"
ROTATION = tuple(f"model.{key}" for key in ROTARY_KEYS)
# Other sizes might give the same shapes, and would still cut the weights up in another way.
FIXED_KEYS = SIZES | {"model.kv_heads", "model.head_dim", "model.image.height", "model.image.width"}
# A recipe that differs only in these is for the same model, with a longer context or more tokens.
EXTENSION_KEYS = (*ROTATION, "model.max_positions", VOCABULARY)
HOW_TO_TRAIN = (
    *(f"model.{key}" for key in (*TRAINING_KEYS, "mtp")),
    *(f"model.moe.{key}" for key in MOE_TRAINING_KEYS),
)
WHOLE_MODEL = frozenset(key for key, field in FIELDS.items() if key.startswith("model.") and not is_derived(field))
PLACEHOLDER = re.compile(r"[<\[].*(reserved|unused).*[>\]]")  # a token that is there to be renamed

log = logging.getLogger("jaxlm")


def is_among(key: str, keys_or_sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in keys_or_sections)


def value_in(model: ModelConfig, key: str) -> Any:
    value = operator.attrgetter(key.removeprefix("model."))(model)
    return value or None if key == "model.moe.experts" else value


def is_of_training(key: str) -> bool:
    return is_among(key, HOW_TO_TRAIN)


def weight_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Without the lengths of tables, which may change."""
    return {name: spec.shape[is_table(spec) :] for name, spec in specs_of(model).items()}


def without_copied_defaults(config: Config, last: int) -> Stated:
    """A layer up to `last` that has every key is a copy of another model's config, as by `config.update(other)`."""
    layers = list(config.stated.layers)
    for rank in range(last + 1):
        if layers[rank] >= WHOLE_MODEL:
            layers[rank] = frozenset(key for key in layers[rank] if differs_from_default(config, key))
    return Stated(tuple(layers))


class SourceChanges:
    """`is_older_run`: the source is the checkpoint of a run that began when only a rotation could be the config's."""

    def __init__(self, saved: SavedModel, config: Config, is_older_run: bool = False) -> None:
        self.saved = saved
        self.config = config
        self.stated = config.stated
        self.is_older_run = is_older_run
        differing = self.differing_keys()
        ranks = range(len(self.stated.layers))
        last = max((rank for rank in ranks if self.is_another_model(rank, differing)), default=-1)
        self.replaced = [key for key in differing if self.stated.rank(key) <= last]
        self.chosen = without_copied_defaults(config, last)
        self.kept = [key for key in differing if key not in self.replaced]
        self.keeps_tokenizer = bool(config.data.tokenizer) and TOKENIZER not in self.replaced
        self.check_fits()
        self.model = self.with_room_for_tokens(self.changed(self.kept))

    @functools.cached_property
    def tokenizers(self) -> tuple[Tokenizer, Tokenizer] | None:
        """The config's and the source's, if their vocabularies differ."""
        data = self.config.data
        source = self.saved.data
        if not (data.tokenizer and source.tokenizer):
            return None
        ours = load_tokenizer(data.tokenizer, data.eod_token if data.tokenizer != "bytes" else None)
        theirs = self.saved.reading.load_tokenizer(source.tokenizer, source.eod_token)
        if vocab_of(ours) == vocab_of(theirs) or ours.vocab_fingerprint in vocab_fingerprints(theirs):
            return None
        # jaxlm 0.1 read the same files without the tokens that only tokenizer_config.json declares.
        is_reread = theirs.vocab_fingerprint in vocab_fingerprints(ours) and self.saved.reading.version == 1
        return None if is_reread else (ours, theirs)

    @functools.cached_property
    def lost_tokens(self) -> dict[int, str]:
        """Those of the source that the config's tokenizer lacks, or gives another id."""
        ours, theirs = map(vocab_of, self.tokenizers) if self.tokenizers else ({}, {})
        return {i: token for token, i in theirs.items() if ours.get(token) != i and not PLACEHOLDER.fullmatch(token)}

    @functools.cached_property
    def added_tokens(self) -> list[str]:
        """Empty unless the config's tokenizer extends the source's."""
        if not self.tokenizers or self.lost_tokens or self.is_older_run:
            return []
        ours, theirs = map(vocab_of, self.tokenizers)
        return sorted(ours.keys() - theirs.keys(), key=ours.__getitem__)

    @property
    def rows_needed(self) -> int:
        return self.tokenizers[0].vocab_size if self.tokenizers and self.added_tokens else 0

    def differing_keys(self) -> list[str]:
        own = self.config.model
        source = self.saved.model
        keys = [key for key in FIELDS if key.startswith("model.") and key in self.stated and not is_of_training(key)]
        if not source.mup.base_width:  # which scales by it
            keys = [key for key in keys if key != "model.init_std"]
        if self.stated.rank(VOCABULARY) < self.stated.rank(TOKENIZER) and (own.vocab_size or 0) < self.rows_needed:
            keys = [key for key in keys if key != VOCABULARY]  # it was the size of an earlier tokenizer
        differing = [key for key in keys if value_in(own, key) != value_in(source, key)]
        is_foreign = self.lost_tokens or (self.tokenizers and self.is_older_run)
        return [*differing, TOKENIZER] if is_foreign else differing

    def is_another_model(self, rank: int, differing: list[str]) -> bool:
        """Whether that layer of the config, such as its file, was written for a model that is not the source."""
        keys = [key for key in differing if self.stated.rank(key) == rank]
        if self.is_older_run:
            return not all(is_among(key, ROTATION) and differs_from_default(self.config, key) for key in keys)
        is_whole = self.stated.has_whole_model(rank)
        if rank >= self.stated.rank("train.init_from"):  # its author knew the source
            return is_whole and not self.fits([key for key in keys if key not in (TOKENIZER, VOCABULARY)])
        return not self.fits(keys) or (is_whole and not all(is_among(key, EXTENSION_KEYS) for key in keys))

    def changed(self, keys: list[str]) -> ModelConfig:
        """The source, with the config's values of those keys."""
        model = self.saved.model
        if "model.rope_scaling.kind" in keys:  # the source's other values belong to its own kind
            model = replace(model, rope_scaling=self.config.model.rope_scaling)
        for key in keys:
            model = replace_at(model, key.removeprefix("model."), value_in(self.config.model, key))
        return resolve_model(model)

    def takes_weights(self, keys: list[str]) -> bool:
        """Raises if the keys contradict the rest of the source's model."""
        if TOKENIZER in keys or FIXED_KEYS.intersection(keys):
            return False
        if VOCABULARY in keys and self.config.model.vocab_size < self.saved.model.vocab_size:
            return False
        return not keys or weight_shapes(self.changed(keys)) == weight_shapes(self.saved.model)

    def fits(self, keys: list[str]) -> bool:
        try:
            return self.takes_weights(keys)
        except ConfigError:
            return False

    def check_fits(self) -> None:
        name = self.saved.name
        if TOKENIZER in self.kept:
            first, token = min(self.lost_tokens.items())
            raise ConfigError(
                f"data.tokenizer ({self.config.data.tokenizer}) does not extend the tokenizer of {name}, where id "
                f"{first} is {token!r}, so the weights would stand for other tokens. Leave it out, or add "
                "your tokens to a copy of that one."
            )
        try:
            if self.takes_weights(self.kept):
                return
        except ConfigError as error:
            raise ConfigError(f"In the model of {name}: {error}") from None
        misfits = [key for key in self.kept if not self.fits([key])] or self.kept
        raise ConfigError(
            f"The weights of {name} do not fit the config: {self.describe(misfits)}. Leave that out, or set "
            "train.init_from to a model that has it, or to None to train from scratch."
        )

    def with_room_for_tokens(self, model: ModelConfig) -> ModelConfig:
        if not self.added_tokens or model.vocab_size >= self.rows_needed:
            return model
        if self.stated.rank(VOCABULARY) >= self.stated.rank(TOKENIZER) and VOCABULARY not in self.replaced:
            raise ConfigError(
                f"model.vocab_size ({model.vocab_size}) is less than the {self.rows_needed} tokens of data.tokenizer "
                f"({self.config.data.tokenizer}). Raise it, or set it to None."
            )
        return replace(model, vocab_size=self.rows_needed)

    def describe(self, keys: list[str]) -> str:
        values = ((key, value_in(self.config.model, key), value_in(self.saved.model, key)) for key in keys)
        return "; ".join(f"{key} is {ours}, where the source has {theirs}" for key, ours, theirs in values)

    def announce(self) -> None:
        name = self.saved.name
        if self.replaced:
            warn_once(
                f"The model and tokenizer are those of {name}, in place of the config's {', '.join(self.replaced)}."
            )
        if self.kept:
            warn_once(f"The config changes the model of {name}: {self.describe(self.kept)}.")
        if self.added_tokens:
            log.info(f"data.tokenizer adds {some(map(repr, self.added_tokens))} to the tokens of {name}.")
