"""Opens a Hugging Face folder or hub name as a saved model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.hub import WAYS_TO_NAME, find_file, is_local, read_json
from jaxlm.base.log import warn_once
from jaxlm.base.paths import nearest_run
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import override
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, DataConfig, ModelConfig
from jaxlm.data.tokenize.tokenizer_files import settings_for
from jaxlm.hf.config import kind_of, read_config
from jaxlm.hf.files import INDEX, SINGLE, tensor_names
from jaxlm.hf.weights import HubWeights

LONGEST_ASSUMED = 2048  # the sequence length for a model that does not tell what it was trained at


def from_hugging_face(name: str) -> SavedModel:
    path = Path(name).expanduser()
    if path.is_file():
        if path.name not in ("config.json", SINGLE, INDEX):
            raise DataError(f"{name} is one file. Give the folder that holds config.json and {SINGLE}, or its shards.")
        name = str(path.absolute().parent)
    file = find_file(name, "config.json", "model")
    if file is None:
        hint = (is_local(name) and nearest_run(path)) or f" Give {WAYS_TO_NAME['model']}."
        raise DataError(f"{name} has no config.json and no checkpoints.{hint}")
    settings = read_json(file)
    model, account = read_config(settings, file if is_local(name) else name)
    for warning in account.warnings:
        warn_once(warning)
    if not objective_spec(model).is_decoder:
        return encoder_from_hugging_face(name, model, settings)
    if model.mtp.depth:
        model = with_stored_mtp(name, model, is_stated=not account.assumed.get("model.mtp.depth"))
    own = find_file(name, "generation_config.json", "model")
    ids = {key: i for key, i in settings.items() if key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = {key: x for key, x in (ids | (read_json(own) if own else {})).items() if x is not None}
    data = replace(settings_for(name), seq_len=min(model.max_positions, LONGEST_ASSUMED))
    return SavedModel(name, model, data, lambda: HubWeights(name, model, settings), kind_of(settings, name), generation)


def with_stored_mtp(name: str, model: ModelConfig, is_stated: bool) -> ModelConfig:
    """Most copies of a model keep the key for multi-token prediction, and drop its weights."""
    tensors = tensor_names(name)
    if tensors is None:
        return model
    layers = {int(match[1]) for tensor in tensors if (match := re.search(r"layers\.(\d{1,9})\.", tensor))}
    depth = next((depth for depth in range(model.mtp.depth) if model.layers + depth not in layers), model.mtp.depth)
    if depth < model.mtp.depth and is_stated:
        warn_once(
            f"{name} states {model.mtp.depth} for num_nextn_predict_layers, and its files hold {depth or 'none'}. "
            f"So model.mtp.depth is {depth}, which changes none of the model's own predictions."
        )
    return replace(model, mtp=replace(model.mtp, depth=depth))


def encoder_from_hugging_face(name: str, model: ModelConfig, settings: dict[str, Any]) -> SavedModel:
    spec = objective_spec(model)
    data = DataConfig() if spec.reads_images else settings_for(name)
    data = replace(data, seq_len=min(model.max_positions, spec.usual_length or model.max_positions))
    if spec.reads_images and (file := find_file(name, "preprocessor_config.json", "model")):
        stated = read_json(file)
        scaling = {key: stated.get(f"image_{key}", 0.5) for key in ("mean", "std")}
        scaling = scaling if stated.get("do_normalize", True) else {"mean": 0, "std": 1}
        model = replace(model, image=override(Config(model=model), {"model.image": scaling}).model.image)
    return SavedModel(name, model, data, lambda: HubWeights(name, model, settings), kind_of(settings, name))
