"""A run's hard links to the checkpoints that its frozen arrays come from, since their own runs may prune them."""

import logging
import shutil
from pathlib import Path

from jaxlm.checkpoint.integrity import sync_folders, without_optimizer, write_manifest
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.run_folder import TOKENIZER_FOLDER
from jaxlm.checkpoint.saved import SavedModel, tokenizer_copy
from jaxlm.checkpoint.stored_weights import StoredWeights
from jaxlm.config.origins import BASE
from jaxlm.pretrained.recorded import Record, linked_folder

log = logging.getLogger("jaxlm")


def links_wanted(saved: SavedModel, record: Record, workdir: Path) -> dict[Path, OpenCheckpoint]:
    """By their folders in the run. A LoRA run's checkpoint needs its base too. Every process calls it."""
    weights = saved.weights()
    own = weights.own if isinstance(weights, Merged) else weights
    if not isinstance(own, StoredWeights):
        return {}
    wanted = {linked_folder(record, workdir): own.checkpoint}
    if isinstance(weights, Merged):
        wanted |= links_wanted(weights.base, own.checkpoint.manifest["frozen"][BASE], workdir)
    return wanted


def link_weights(checkpoint: OpenCheckpoint, folder: Path) -> None:
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    manifest = without_optimizer(checkpoint.manifest)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name in manifest["files"]:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).hardlink_to(checkpoint.path / name)
        if tokenizer := tokenizer_copy(checkpoint.path, manifest):
            shutil.copytree(tokenizer, partial / TOKENIZER_FOLDER)
        sync_folders(partial)
        write_manifest(partial, manifest)
        partial.rename(folder)
    except OSError as error:  # as across file systems, or to another user's files
        shutil.rmtree(partial, ignore_errors=True)
        log.warning(
            f"This run is lost without {checkpoint.path}, and cannot keep links to its files ({error.strerror}). If "
            "that run may train on and prune it, start from a jaxlm export of it."
        )
