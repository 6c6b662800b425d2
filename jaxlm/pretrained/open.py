"""Tells a run from a checkpoint, a moving average, an average, a Hugging Face folder and a hub name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.hub import EMA
from jaxlm.checkpoint.averaged import from_average, is_average
from jaxlm.checkpoint.finding import find_checkpoint
from jaxlm.checkpoint.saved import SavedModel, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.components import Components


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
    else:
        from jaxlm.hf.load import from_hugging_face

        saved = from_hugging_face(name)
    if tokenizer:
        data = replace(saved.data, tokenizer=tokenizer, eod_token=None, chat_template=None)
        saved = replace(saved, data=data, has_other_tokenizer=True)
    return replace(saved, components=components) if components else saved
