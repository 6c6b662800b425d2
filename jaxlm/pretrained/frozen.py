"""Opens and checks the models that a run's frozen arrays come from, and reads those arrays."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxlm.base.errors import ConfigError, DataError, some
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.merged import digest_of
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.saved import SavedModel, source_shapes
from jaxlm.cluster.peers import Peers
from jaxlm.config.origins import BASE, TEACHER, origin_names
from jaxlm.config.parse import flattened
from jaxlm.config.schema import Config
from jaxlm.forward.build import specs_of
from jaxlm.pretrained.init_from import find_names, read_params
from jaxlm.pretrained.linked import link_weights, links_wanted
from jaxlm.pretrained.open import open_model
from jaxlm.pretrained.recorded import Record, find_again, lasting_name, linked_name, names_of, record_of

log = logging.getLogger("jaxlm")


@dataclass
class Origin:
    saved: SavedModel
    record: Record
    links: Mapping[Path, OpenCheckpoint]
    was_read: bool = False

    def keep_links(self) -> None:
        for folder, checkpoint in self.links.items():
            link_weights(checkpoint, folder)

    def checked(self, peers: Peers) -> SavedModel:
        """A rollback reads it again, perhaps days later."""
        if self.was_read and digest_of(self.saved, peers) != self.record["digest"]:
            raise DataError(f"{self.saved.name} has changed while the run trained. Put it back, then resume.")
        self.was_read = True
        return self.saved


def origin_of(saved: SavedModel, name: str, digest: str, workdir: Path) -> Origin:
    record = record_of(name, digest, workdir)
    return Origin(saved, record, links_wanted(saved, record, workdir))


def open_origins(
    config: Config, checkpoint: Manifest | None, holder: Path, workdir: Path, peers: Peers
) -> dict[str, Origin]:
    """By the keys that name them, with the very weights that `checkpoint` had. That is of the run in `holder`."""
    before = flattened(checkpoint["config"]) if checkpoint else {}
    records = checkpoint.get("frozen", {}) if checkpoint else {}
    opener = functools.partial(open_model, peers=peers)
    origins = {}
    for key, name in origin_names(config).items():
        record = records.get(key)
        is_renamed = name != before.get(key)
        if record and not (is_renamed and key == TEACHER):  # another teacher is a change that the user may accept
            names = names_of(record, holder) + ([name] if name and is_renamed else [])
            linked = linked_name(record, holder)
            saved = find_again(names, record["digest"], f"{key} when {holder} was saved", opener, peers, linked)
            place = record["name"] if saved.name == linked else lasting_name(saved)
            origins[key] = origin_of(saved, place, record["digest"], workdir)
            continue
        if name is None:
            what = "lora.rank freezes" if config.lora.rank else f"objective={config.objective} takes as its reference"
            raise ConfigError(f"{what} the model of train.init_from, which is not set. Name a trained model.")
        saved = opener(name)
        if key == BASE:
            check_base(saved, config)
        origins[key] = origin_of(saved, lasting_name(saved), digest_of(saved, peers), workdir)
        log.info(f"No checkpoint will hold the frozen weights of {saved.name}. Keep that for as long as this run.")
    return origins


def check_base(saved: SavedModel, config: Config) -> None:
    """A frozen weight could never leave its first value, and no checkpoint would hold that."""
    weights = saved.weights()
    theirs = source_shapes(saved, weights)
    found = find_names(saved, weights, config)
    frozen = {name: spec for name, spec in specs_of(config).items() if spec.origin}
    new = [name for name, spec in frozen.items() if name not in found or theirs[found[name]] != spec.shape]
    if new:
        words = dict.fromkeys((*config.lora.unfrozen, *(f"^{name.partition('.')[0]}" for name in new)))
        raise ConfigError(
            f"LoRA would freeze {some(new)}, which {saved.name} lacks or has in another size. To train those whole, "
            f"add --config.lora.unfrozen={','.join(words)}."
        )


def read_frozen(
    key: str, saved: SavedModel, config: Config, names: Mapping[str, str]
) -> Iterator[tuple[str, np.ndarray]]:
    """The values of the parameters `names`, which gives each one's name in a teacher."""
    if key == BASE:
        yield from read_params(saved, config, names)
        return
    ours = {theirs: name for name, theirs in names.items()}
    specs = specs_of(saved.model)
    for name, value in saved.weights().read(ours):
        if specs[name].axes[0] == "vocab":  # the rows past the tokenizer's last are padding
            value = value[: config.model.vocab_size]
            value = np.pad(value, [(0, config.model.vocab_size - len(value)), (0, 0)])
        yield ours[name], value
