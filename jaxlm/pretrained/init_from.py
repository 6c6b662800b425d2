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

from jaxlm.base.errors import ConfigError, DataError, either, some
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.saved import SavedModel, Weights, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.model import INIT_KEYS, TRAINING_KEYS, resolve_model
from jaxlm.config.moe import MOE_TRAINING_KEYS
from jaxlm.config.objectives import FOLDERS, for_objective, named_spec, objective_spec
from jaxlm.config.resolve import resolve
from jaxlm.config.rotation import ROTARY_KEYS
from jaxlm.config.schema import Config, DataConfig, ImageInput, ModelConfig, MoeConfig, Mtp
from jaxlm.config.sources import uses_builtin
from jaxlm.data.tokenize.tokenizer import load_tokenizer, vocab_fingerprints
from jaxlm.forward.build import specs_of
from jaxlm.model.params import Params
from jaxlm.pretrained.open import open_model

log = logging.getLogger("jaxlm")


def with_source(config: Config, peers: Peers | None = None) -> Config:
    return taken_from(open_model(config.train.init_from, peers=peers), config) if config.train.init_from else config


def with_own_checkpoint(config: Config, checkpoint: Path, stored: Mapping[str, Any]) -> Config:
    """A run that has saved needs its source no more, which may since have changed or gone."""
    if not config.train.init_from:
        return config
    saved = from_checkpoint(OpenCheckpoint(checkpoint))
    with contextlib.suppress(ConfigError, DataError):  # the same names as before, unless only the run's copy is left
        before = DataConfig(**{key: stored["data"][key] for key in ("tokenizer", "eod_token", "chat_template")})
        if before.chat_template is None or Path(before.chat_template).expanduser().exists():
            same = (
                before.tokenizer
                and replace(saved, data=before).tokenizer().fingerprint == saved.tokenizer().fingerprint
            )
            saved = replace(saved, data=before) if same else saved
    return taken_from(saved, config)


def own_head(saved: SavedModel, config: Config) -> dict[str, Any]:
    """The settings of a head that is to be the config's, and not the source's."""
    body = objective_spec(saved.model).body
    if body != objective_spec(config).body:
        fitting = [name for name in FOLDERS if named_spec(name).body == body]
        raise ConfigError(
            f"train.init_from ({saved.name}) is a {saved.model.objective} model, and the objective is "
            f"{config.objective}. Set objective to {either(fitting)}, or start from another model."
        )
    return objective_spec(config).head_settings(saved.model, config.model)


def taken_from(saved: SavedModel, config: Config) -> Config:
    spec = objective_spec(config)
    head = own_head(saved, config)
    saved = replace(saved, model=for_objective(saved.model, config.objective))
    own = vars(config.model)
    source = vars(saved.model)
    default = vars(resolve_model(ModelConfig()))
    kept = head | {key: own[key] for key in TRAINING_KEYS if own[key] is not None}
    kept |= {
        key: own[key] for key in (*INIT_KEYS, "init_std") if not source["mup"].base_width
    }  # for what starts afresh
    if saved.model.moe.experts or not config.model.moe.experts:
        kept["moe"] = experts_to_train(saved.model.moe, config.model.moe)
    kept["mtp"] = mtp_to_train(saved.model.mtp, config.model.mtp)
    kept["max_positions"] = max(0 if spec.reads_images else own["max_positions"], source["max_positions"])
    differing = [
        key for key in own if key not in (*TRAINING_KEYS, *kept) and own[key] not in (source[key], default[key])
    ]
    # A longer context often comes with another rotation. In a config for some other model, it is that model's.
    if differing and set(differing) <= set(ROTARY_KEYS):
        warn_once(f"model.{' and model.'.join(differing)} is the config's, and differs from that of {saved.name}.")
        kept = kept | {key: own[key] for key in differing}
        differing = []
    replaced = [f"model.{key}" for key in differing]
    if "moe" in kept:
        replaced += replaced_moe_keys(own["moe"], kept["moe"])

    data = config.data
    theirs = saved.data
    if spec.reads_images:
        data = replace(data, seq_len=theirs.seq_len)
        unset = ImageInput(classes=own["image"].classes, labels=own["image"].labels)
        unset = spec.resolve_model(replace(config.model, image=unset)).image
        replaced += ["model.image"] * (own["image"] not in (unset, kept["image"]))
    if theirs.tokenizer and not has_vocabulary_of(data, saved):
        replaced += ["data.tokenizer"] * bool(data.tokenizer)
        data = replace(data, tokenizer=theirs.tokenizer, eod_token=data.eod_token or theirs.eod_token)
    is_bytes = data.tokenizer == "bytes" or (data.tokenizer is None and uses_builtin(config))
    if is_bytes and saved.family and not theirs.tokenizer:
        raise ConfigError(
            f"{saved.name} has no tokenizer.json, and bytes are not its tokens. Set data.tokenizer to its tokenizer. "
            "transformers makes that file: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    if data.tokenizer == theirs.tokenizer and spec.is_decoder:
        data = replace(data, chat_template=data.chat_template or theirs.chat_template)
    if replaced:
        warn_once(f"The model and tokenizer are those of {saved.name}, in place of the config's {', '.join(replaced)}.")
    return resolve(replace(config, model=replace(saved.model, **kept), data=data))


def experts_to_train(source: MoeConfig, own: MoeConfig) -> MoeConfig:
    training = {key: getattr(own, key) for key in MOE_TRAINING_KEYS}
    if source.reserved_expert:  # which needs some capacity
        training["capacity_factor"] = own.capacity_factor or source.capacity_factor
    if source.balance_bias and own.aux_weight == MoeConfig.aux_weight:  # that default suits a model with no such bias
        training["aux_weight"] = source.aux_weight
    return replace(source, **training)


def replaced_moe_keys(own: MoeConfig, taken: MoeConfig) -> list[str]:
    """A key at its default counts as unset."""
    stated = {key: value for key, value in vars(own).items() if value != getattr(MoeConfig, key)}
    return [f"model.moe.{key}" for key, value in stated.items() if value != getattr(taken, key)]


def mtp_to_train(source: Mtp, own: Mtp) -> Mtp:
    """A depth of 0 counts as unset, so it is a weight of 0 that leaves the source's blocks out."""
    if own.depth:
        return own
    if not source.depth and own.weight not in (0, Mtp.weight):
        raise ConfigError(
            "model.mtp.weight does nothing, since train.init_from has no blocks for multi-token prediction. "
            "Set model.mtp.depth to add some, or leave it out."
        )
    return replace(own, depth=source.depth) if own.weight else Mtp()


def has_vocabulary_of(data: DataConfig, saved: SavedModel) -> bool:
    if data.tokenizer is None:
        return False
    ours = load_tokenizer(data.tokenizer, data.eod_token if data.tokenizer != "bytes" else None)
    theirs = saved.reading.load_tokenizer(saved.data.tokenizer or "", saved.data.eod_token)
    return theirs.vocab_fingerprint in vocab_fingerprints(ours) or ours.vocab_fingerprint in vocab_fingerprints(theirs)


def source_shapes(saved: SavedModel, weights: Weights) -> dict[str, tuple[int, ...]]:
    """Of what it holds. A run's own list has what its components added too."""
    if hasattr(weights, "shapes"):
        return weights.shapes()
    missing = getattr(weights, "missing", ())
    return {name: spec.shape for name, spec in specs_of(saved.model).items() if name not in missing}


def source_names(saved: SavedModel, weights: Weights, config: Config) -> dict[str, str]:
    """For each parameter that the source can give, its name there. Both towers of a retriever may come from one."""
    theirs = source_shapes(saved, weights)
    is_same_task = saved.model.objective == config.objective
    found = {}
    for name, spec in specs_of(config).items():
        source = name if name in theirs else spec.copy_of
        if source not in theirs or (spec.of_task and not is_same_task):
            continue
        if theirs[source] == spec.shape or spec.axes[:1] == ("positions",):
            found[name] = source
    fresh = [name for name in specs_of(config) if name not in found]
    if fresh:
        what = "weights" if config.components.change_the_model or config.model.mtp.depth else "head"
        log.warning(f"{saved.name} has no such {what}, so {some(fresh)} start at random.")
    for key in ("attention", "transform_model"):
        if key in saved.trained_with and not getattr(config.components, key):
            log.warning(f"{saved.name} was trained with components.{key}, and this run has none.")
    unused = [name for name in theirs if name not in specs_of(saved.model) and name not in found]
    if unused:
        log.warning(f"{saved.name} has {some(unused)} from its components, and this run has no place for them.")
    return found


def load_params(saved: SavedModel, shardings: Mapping[str, Sharding], config: Config) -> Params:
    """In fp32, each straight into its sharding. Only a table of positions can be shorter than it is wanted."""
    params = Params()
    specs = specs_of(config)
    weights = saved.weights()
    takers: dict[str, list[str]] = {}
    for name, source in source_names(saved, weights, config).items():
        takers.setdefault(source, []).append(name)
    for source, value in weights.read(takers):
        if specs[source].of_task:
            value = objective_spec(config).adopt_head(value, saved.model, config.model, saved.name)
        if value.shape != specs[source].shape:
            value = with_more_rows(source, value, specs[source].shape[0], config)
        params |= {name: placed(value, shardings[name]) for name in takers[source]}
    return params


def with_more_rows(name: str, table: np.ndarray, rows: int, config: Config) -> np.ndarray:
    log.warning(f"{name} grows from {len(table):,} rows to {rows:,}. The new rows start at random.")
    shape = (rows - len(table), table.shape[1])
    more = np.random.default_rng(config.train.seed).normal(0, config.model.init_std, shape)
    return np.concatenate([table.astype(np.float32), more.astype(np.float32)])


def placed(value: np.ndarray, sharding: Sharding) -> jax.Array:
    array = jax.make_array_from_callback(value.shape, sharding, lambda index: np.asarray(value[index], np.float32))
    return array.block_until_ready()  # or the host would hold every tensor that is still on its way
