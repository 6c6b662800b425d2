"""`train.init_from`: a run takes from a saved model the architecture and tokenizer that its config leaves open."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, DataError, either
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.saved import SavedModel, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.model import DROPOUT_KEYS, TRAINING_KEYS
from jaxlm.config.moe import MOE_TRAINING_KEYS
from jaxlm.config.objectives import FOLDERS, for_objective, named_spec, objective_spec
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, DataConfig, ModelConfig, MoeConfig, Mtp, Stated
from jaxlm.config.sources import uses_builtin
from jaxlm.config.tracking import differs_from_default
from jaxlm.pretrained.open import open_model
from jaxlm.pretrained.source_changes import SourceChanges, is_of_training


def with_source(config: Config, peers: Peers | None = None) -> Config:
    return taken_from(open_model(config.train.init_from, peers=peers), config) if config.train.init_from else config


def with_own_checkpoint(config: Config, checkpoint: Path, manifest: Manifest) -> Config:
    """A run that has saved needs its source no more, which may since have changed or gone."""
    saved = from_checkpoint(OpenCheckpoint(checkpoint))
    stored = manifest["config"]["data"]
    with contextlib.suppress(ConfigError, DataError):  # the same names as before, unless only the run's copy is left
        before = DataConfig(**{key: stored[key] for key in ("tokenizer", "eod_token", "chat_template")})
        if before.chat_template is None or Path(before.chat_template).expanduser().exists():
            same = (
                before.tokenizer
                and replace(saved, data=before).tokenizer().fingerprint == saved.tokenizer().fingerprint
            )
            saved = replace(saved, data=before) if same else saved
    config = without_lost_files(config, manifest)
    if manifest.get("source"):
        return taken_from(saved, config)
    # The command that began the run must resume it, with all that jaxlm 0.1 passed over.
    stated = frozenset().union(*config.stated.layers)
    counted = frozenset(key for key in stated if differs_from_default(config, key) or not is_of_training(key))
    return taken_from(saved, replace(config, stated=Stated((counted,))), is_older_run=True)


def without_lost_files(config: Config, manifest: Manifest) -> Config:
    """The run's `config.json` names the source's files, and the run has its own copy of them."""
    stored = manifest["config"]["data"]
    not_paths = (None, "bytes", *manifest.get("commits", {}))
    names = {key: getattr(config.data, key) for key in ("tokenizer", "chat_template")}
    paths = {key: name for key, name in names.items() if name == stored[key] and name not in not_paths}
    lost: dict[str, Any] = {key: None for key, path in paths.items() if not Path(path).expanduser().exists()}
    return replace(config, data=replace(config.data, **lost))


def taken_from(saved: SavedModel, config: Config, is_older_run: bool = False) -> Config:
    head = own_head(saved, config)
    source = replace(for_objective(saved.model, config.objective), **head)
    source = replace(source, max_positions=max(source.max_positions, least_positions(config)))
    changes = SourceChanges(replace(saved, model=source), config, is_older_run)
    config = replace(config, stated=changes.chosen)
    model = with_training_keys(changes.model, config, is_replaced="model.moe.experts" in changes.replaced)
    data = data_for(saved, config, changes.keeps_tokenizer)
    taken = resolve(replace(config, model=model, data=data, stated=Stated()))
    changes.announce()
    return taken


def least_positions(config: Config) -> int:
    return 0 if objective_spec(config).reads_images else config.model.max_positions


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


def data_for(saved: SavedModel, config: Config, keeps_tokenizer: bool) -> DataConfig:
    spec = objective_spec(config)
    data = config.data
    theirs = saved.data
    if spec.reads_images:
        data = replace(data, seq_len=theirs.seq_len)
    if theirs.tokenizer and not keeps_tokenizer:
        data = replace(data, tokenizer=theirs.tokenizer, eod_token=data.eod_token or theirs.eod_token)
    is_bytes = data.tokenizer == "bytes" or (data.tokenizer is None and uses_builtin(config))
    if is_bytes and saved.family and not theirs.tokenizer:
        raise ConfigError(
            f"{saved.name} has no tokenizer.json, and bytes are not its tokens. Set data.tokenizer to its tokenizer. "
            "transformers makes that file: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    if data.tokenizer == theirs.tokenizer and spec.is_decoder:
        data = replace(data, chat_template=data.chat_template or theirs.chat_template)
    return data


def with_training_keys(model: ModelConfig, config: Config, is_replaced: bool) -> ModelConfig:
    """How to train is the config's choice, set or not. `is_replaced`: the config's experts are another model's."""
    own = config.model
    kept = {key: getattr(own, key) for key in TRAINING_KEYS}
    kept |= {key: getattr(model, key) for key in DROPOUT_KEYS if kept[key] is None}
    if model.mup.base_width:  # its init is a part of its scaling
        inits = (key for key, value in kept.items() if value is None and f"model.{key}" not in config.stated)
        kept |= {key: getattr(model, key) for key in inits}
    else:
        kept["init_std"] = own.init_std
    if model.moe.experts or not is_replaced:
        kept["moe"] = experts_to_train(model.moe, own.moe, config.stated)
    return replace(model, mtp=mtp_to_train(model.mtp, own.mtp, config.stated), **kept)


def experts_to_train(source: MoeConfig, own: MoeConfig, stated: Stated) -> MoeConfig:
    training = {key: getattr(own, key) for key in MOE_TRAINING_KEYS}
    if source.reserved_expert and "model.moe.capacity_factor" not in stated:  # which needs some capacity
        training["capacity_factor"] = source.capacity_factor
    if source.balance_bias and "model.moe.aux_weight" not in stated:  # the default suits a model with no such bias
        training["aux_weight"] = source.aux_weight
    return replace(source, **training)


def mtp_to_train(source: Mtp, own: Mtp, stated: Stated) -> Mtp:
    if own.depth:
        return own
    depth = 0 if "model.mtp.depth" in stated else source.depth
    if not depth and own.weight not in (0, Mtp.weight):
        cause = "model.mtp.depth is 0" if source.depth else "train.init_from has no blocks for multi-token prediction"
        raise ConfigError(
            f"model.mtp.weight does nothing, since {cause}. Set model.mtp.depth to add some, or leave it out."
        )
    return replace(own, depth=depth) if depth and own.weight else Mtp()
