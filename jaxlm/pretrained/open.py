"""Tells a run from a checkpoint, a moving average, an average, a Hugging Face model and a PEFT adapter."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.hub import EMA
from jaxlm.checkpoint.averaged import from_average, is_average
from jaxlm.checkpoint.finding import find_checkpoint
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.saved import SavedModel, Weights, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.components import Components
from jaxlm.config.load import parse_config
from jaxlm.config.origins import BASE
from jaxlm.pretrained.recorded import find_again, linked_name, names_of


def split_ema(name: str) -> tuple[str, bool]:
    """The name without a last `/ema`, and whether it had one. A folder that is really called so comes first."""
    path = Path(name).expanduser()
    return (str(path.parent), True) if path.name == EMA and not path.exists() else (name, False)


def stored_config(name: str) -> Mapping[str, Any] | None:
    """That of the run which saved the model. A Hugging Face model has none, nor has a mean of such."""
    checkpoint = find_checkpoint(split_ema(name)[0])
    if checkpoint is None or (is_average(checkpoint) and checkpoint.manifest["average"]["family"]):
        return None
    return checkpoint.manifest["config"]


def open_model(
    name: str, tokenizer: str | None = None, components: Components | None = None, peers: Peers | None = None
) -> SavedModel:
    """Reads the settings, and no weights yet. With `peers`, all take the same step of a run, and share its check."""
    place, ema = split_ema(name)
    checkpoint = find_checkpoint(place, peers)
    if checkpoint and is_average(checkpoint):
        if ema:
            raise DataError(f"{place} is a mean of models, and holds no moving average. Leave out /{EMA}.")
        saved = from_average(checkpoint)
    elif checkpoint:
        saved = from_checkpoint(checkpoint, ema)
        if ema:
            saved.weights()  # refuses one that has none
        saved = with_base(saved, checkpoint)
    else:
        saved = open_published(name)
    if tokenizer:
        data = replace(saved.data, tokenizer=tokenizer, eod_token=None, chat_template=None)
        saved = replace(saved, data=data, has_other_tokenizer=True)
    return replace(saved, components=components) if components else saved


def with_base(saved: SavedModel, checkpoint: OpenCheckpoint) -> SavedModel:
    """A LoRA run's checkpoint holds only what trained. Its weights are those of its base, with that merged in."""
    lora = parse_config(checkpoint.manifest["config"]).lora
    if not lora.rank:
        return saved
    record = checkpoint.manifest["frozen"][BASE]
    workdir = checkpoint.path.resolve().parent.parent
    names = names_of(record, workdir)

    @functools.cache
    def weights() -> Merged:
        role = f"the base of {saved.name}"
        base = find_again(names, record["digest"], role, open_model, linked=linked_name(record, workdir))
        return Merged(saved.model, base, saved.weights(), lora)

    return replace(saved, weights=weights)


def open_published(name: str) -> SavedModel:
    from jaxlm.hf.load import from_hugging_face
    from jaxlm.hf.peft.load import PeftFolder, is_adapter

    if not is_adapter(name):
        return from_hugging_face(name)
    adapter = PeftFolder(name)
    try:
        base = open_model(adapter.base_name)
    except DataError as error:
        raise DataError(f"{name} is an adapter, and needs its base_model_name_or_path. {error}") from error.__cause__
    saved = adapter.on(base)

    @functools.cache
    def weights() -> Weights:
        if adapter.base_digest:
            find_again([base.name], adapter.base_digest, f"the base of {name}", lambda _: base)
        return saved.weights()

    return replace(saved, weights=weights)
