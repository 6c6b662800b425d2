"""The folder that `jaxlm average` writes: a checkpoint with no optimizer, which holds its own tokenizer.

Orbax takes all the arrays of a save at once, so here each weight is a `.npy` file of its own. `checkpoint.json` lists
them under `average`, and is written last.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.base.paths import sync
from jaxlm.checkpoint.integrity import WEIGHTS, checksum, hash_file, sync_folders, write_manifest
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.run_folder import TOKENIZER_FOLDER, config_json, write_tokenizer
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.model import resolve_model
from jaxlm.config.objectives import for_objective
from jaxlm.config.parse import parse_section
from jaxlm.config.schema import Config
from jaxlm.data.reading import reading_of
from jaxlm.data.tokenize.tokenizer_files import settings_for

FORMAT = 1


class AveragedWeights:
    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        checkpoint.verify_once()
        self.checkpoint = checkpoint
        self.listed = checkpoint.manifest["average"]["weights"]
        self.missing = checkpoint.manifest["average"]["missing"]  # of the head, which a published encoder may lack

    def fingerprint(self) -> str:
        files = self.checkpoint.manifest["files"]
        return checksum({name: files[entry["file"]] for name, entry in self.listed.items()})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(entry["shape"]) for name, entry in self.listed.items()}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        with self.checkpoint.as_folder() as folder:
            for name in names:
                value = np.load(folder / self.listed[name]["file"], allow_pickle=False)
                self.checkpoint.peers.heartbeat()
                yield name, value


def is_average(checkpoint: OpenCheckpoint) -> bool:
    return "average" in checkpoint.manifest


def from_average(checkpoint: OpenCheckpoint) -> SavedModel:
    manifest = checkpoint.manifest
    average = manifest["average"]
    if average["format"] > FORMAT:
        raise DataError(
            f"{checkpoint.path} is an average of format {average['format']}, and this jaxlm reads up to {FORMAT}. "
            "Upgrade jaxlm."
        )
    config = parse_section(Config, manifest["config"])  # it is no run's, so a run's checks do not apply
    data = config.data
    if f"{TOKENIZER_FOLDER}/tokenizer.json" in manifest["files"]:
        own = settings_for(str(checkpoint.path.absolute() / TOKENIZER_FOLDER))
        data = replace(data, tokenizer=own.tokenizer, chat_template=own.chat_template)
    return SavedModel(
        str(checkpoint.path),
        resolve_model(for_objective(config.model, config.objective)),
        data,
        lambda: AveragedWeights(checkpoint),
        family=average["family"],
        generation=manifest["generation"],
        trained_with=manifest["components"],
        custom=config.custom,
        reading=reading_of(manifest),
    )


def write_average(
    folder: Path,
    like: SavedModel,
    weights: Iterable[tuple[str, np.ndarray]],
    *,
    sources: Sequence[str],
    missing: Sequence[str],
    run_config: Mapping[str, Any] | None,
) -> None:
    """A model like `like`, with these weights. `run_config` is kept for a `get_components` that reads it."""
    if like.data.tokenizer:
        write_tokenizer(folder, like.tokenizer(), like.data.chat_template)
    (folder / "state" / WEIGHTS).mkdir(parents=True)
    listed: dict[str, Any] = {}
    for name, value in weights:
        file = f"state/{WEIGHTS}/{len(listed)}.npy"  # a user's layer may have any name
        np.save(folder / file, value, allow_pickle=False)
        sync(folder / file)
        listed[name] = {"file": file, "shape": value.shape}

    objective: Any = like.model.objective
    data = replace(like.data, tokenizer=None, eod_token=None, chat_template=None)  # the folder has its own
    own = config_json(Config(objective, like.model, data, custom=like.custom))
    manifest = {
        "step": 0,
        "average": {"format": FORMAT, "of": sources, "family": like.family, "missing": missing, "weights": listed},
        "config": {**(run_config or own), **{key: own[key] for key in ("objective", "model", "data")}},
        "generation": like.generation,
        "reading": like.reading.version,
        "components": like.trained_with,
        "files": {name: hash_file(folder / name, lambda: None) for name in sorted(sync_folders(folder))},
    }
    write_manifest(folder, manifest)
