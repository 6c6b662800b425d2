"""What a checkpoint records of its run, and whether a config may continue from it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.model import TRAINING_KEYS
from jaxlm.config.schema import Config

# A change to these makes the stored arrays another model's, or the step count another place in the data.
FIXED = (
    "objective",
    "model.",
    "optimizer.name",
    "train.global_batch",
    "train.seed",
    "data.seq_len",
    "data.shuffle",
    "data.split",
    "data.order",
    "train.ramp.",
)
FREE_IN_MODEL = tuple(f"model.{key}" for key in TRAINING_KEYS)
UNREMARKABLE = ("train.stop_at",)

log = logging.getLogger("jaxlm")


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def run_note(config: Config, data: list[Any]) -> dict[str, Any]:
    """`data` tells the samples taken so far from any others."""
    return {"config": config_json(config), "data": data}


def check_resumable(workdir: Path, stored: Mapping[str, Any], note: Mapping[str, Any]) -> None:
    old, new = flattened(stored["config"]), flattened(note["config"])
    changes = {
        key: f"{key} was {old[key]!r} and is now {new[key]!r}" for key in new if new[key] != old.get(key, new[key])
    }
    refused = [text for key, text in changes.items() if key.startswith(FIXED) and key not in FREE_IN_MODEL]
    if refused:
        raise ConfigError(
            f"{workdir} holds another run: {'; '.join(refused)}. "
            "Restore those values to resume it, or give another --workdir to start afresh."
        )
    if stored["data"] != note["data"]:
        causes = [text for key, text in changes.items() if key.startswith(("data.", "stages", "train.steps"))]
        raise DataError(
            f"{workdir} was trained on other tokens than its steps so far would now take: "
            f"{'; '.join(causes) or 'the files have changed'}. Restore that to resume, or give another --workdir."
        )
    for key, text in changes.items():
        if key not in UNREMARKABLE:
            log.warning(f"Since the checkpoint, {text}.")
