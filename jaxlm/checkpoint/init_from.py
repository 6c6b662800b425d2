"""`train.init_from`: a run takes its model, its tokenizer and its first weights from a saved model."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxlm.checkpoint.saved import SavedModel, Weights, from_checkpoint, open_model
from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.model import MOE_TRAINING_KEYS, ROTARY_KEYS, TRAINING_KEYS, resolve_model
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, DataConfig, ModelConfig
from jaxlm.config.sources import uses_builtin
from jaxlm.data.files import warn_once
from jaxlm.data.tokenizer import load_tokenizer
from jaxlm.model.params import Params
from jaxlm.model.transformer import specs_of

log = logging.getLogger("jaxlm")


def with_source(config: Config) -> Config:
    return taken_from(open_model(config.train.init_from), config) if config.train.init_from else config


def with_own_checkpoint(config: Config, checkpoint: Path, stored: Mapping[str, Any]) -> Config:
    """A run that has saved needs its source no more, which may since have changed or gone."""
    if not config.train.init_from:
        return config
    saved = from_checkpoint(checkpoint)
    with contextlib.suppress(ConfigError, DataError):  # the same names as before, unless only the run's copy is left
        before = DataConfig(**{key: stored["data"][key] for key in ("tokenizer", "eod_token", "chat_template")})
        if before.chat_template is None or Path(before.chat_template).expanduser().exists():
            same = (
                before.tokenizer
                and replace(saved, data=before).tokenizer().fingerprint == saved.tokenizer().fingerprint
            )
            saved = replace(saved, data=before) if same else saved
    return taken_from(saved, config)


def taken_from(saved: SavedModel, config: Config) -> Config:
    own, source, default = vars(config.model), vars(saved.model), vars(resolve_model(ModelConfig()))
    kept = {key: own[key] for key in TRAINING_KEYS if own[key] is not None}
    if saved.model.moe.experts or not config.model.moe.experts:
        training = {key: getattr(config.model.moe, key) for key in MOE_TRAINING_KEYS}
        if saved.model.moe.reserved_expert:  # which needs some capacity
            training["capacity_factor"] = training["capacity_factor"] or saved.model.moe.capacity_factor
        kept["moe"] = replace(saved.model.moe, **training)
    kept["max_positions"] = max(own["max_positions"], source["max_positions"])
    differing = [
        key for key in own if key not in (*TRAINING_KEYS, *kept) and own[key] not in (source[key], default[key])
    ]
    # A longer context often comes with another rotation. In a config for some other model, it is that model's.
    if differing and set(differing) <= set(ROTARY_KEYS):
        warn_once(f"model.{' and model.'.join(differing)} is the config's, and differs from that of {saved.name}.")
        kept, differing = kept | {key: own[key] for key in differing}, []
    replaced = [f"model.{key}" for key in differing]
    replaced += ["model.moe"] * bool("moe" in kept and config.model.moe.experts and config.model.moe != kept["moe"])

    data, theirs = config.data, saved.data
    if theirs.tokenizer and not has_vocabulary_of(data, saved):
        replaced += ["data.tokenizer"] * bool(data.tokenizer)
        data = replace(data, tokenizer=theirs.tokenizer, eod_token=data.eod_token or theirs.eod_token)
    is_bytes = data.tokenizer == "bytes" or (data.tokenizer is None and uses_builtin(config))
    if is_bytes and saved.family and not theirs.tokenizer:
        raise ConfigError(
            f"{saved.name} has no tokenizer.json, and bytes are not its tokens. Set data.tokenizer to its tokenizer. "
            "transformers makes that file: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    if data.tokenizer == theirs.tokenizer:
        data = replace(data, chat_template=data.chat_template or theirs.chat_template)
    if replaced:
        warn_once(f"The model and tokenizer are those of {saved.name}, in place of the config's {', '.join(replaced)}.")
    return resolve(replace(config, model=replace(saved.model, **kept), data=data))


def has_vocabulary_of(data: DataConfig, saved: SavedModel) -> bool:
    if data.tokenizer is None:
        return False
    ours = load_tokenizer(data.tokenizer, data.eod_token if data.tokenizer != "bytes" else None)
    return ours.vocab_fingerprint == load_tokenizer(saved.data.tokenizer or "", saved.data.eod_token).vocab_fingerprint


def load_params(weights: Weights, shardings: Mapping[str, Sharding], config: Config) -> Params:
    """In fp32, each straight into its sharding. Only a table of positions can be shorter than it is wanted."""
    params = {}
    for name, value in weights.read(shardings):
        if more := specs_of(config.model)[name].shape[0] - len(value):
            log.warning(
                f"{name} grows from {len(value):,} rows to {len(value) + more:,}. The new rows start at random."
            )
            rows = np.random.default_rng(config.train.seed).normal(0, config.model.init_std, (more, value.shape[1]))
            value = np.concatenate([value.astype(np.float32), rows.astype(np.float32)])
        params[name] = placed(value, shardings[name])
    return params


def placed(value: np.ndarray, sharding: Sharding) -> jax.Array:
    array = jax.make_array_from_callback(value.shape, sharding, lambda index: np.asarray(value[index], np.float32))
    return array.block_until_ready()  # or the host would hold every tensor that is still on its way
