"""Tells a run from a checkpoint, a Hugging Face folder and a hub name."""

from dataclasses import replace
from pathlib import Path

from jaxlm.checkpoint.integrity import MANIFEST
from jaxlm.checkpoint.reading import OpenCheckpoint, newest_good
from jaxlm.checkpoint.saved import SavedModel, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.components import Components


def find_checkpoint(name: str, peers: Peers | None = None) -> OpenCheckpoint | None:
    """The checkpoint that `name` stands for, unless it is a Hugging Face folder or a hub name."""
    path = Path(name).expanduser()
    if (path / MANIFEST).exists() or (path / "state").is_dir():
        return OpenCheckpoint(path, peers)
    if path.name == "checkpoints" and (path.parent / "run.json").exists():
        return newest_good(path.parent, peers)
    if (path / "run.json").exists() or any(path.glob(f"checkpoints/*/{MANIFEST}")):
        return newest_good(path, peers)
    return None


def open_model(
    name: str, tokenizer: str | None = None, components: Components | None = None, peers: Peers | None = None
) -> SavedModel:
    """Reads the settings, and no weights yet. With `peers`, all take the same step of a run, and share its check."""
    checkpoint = find_checkpoint(name, peers)
    if checkpoint:
        saved = from_checkpoint(checkpoint)
    else:
        from jaxlm.hf.load import from_hugging_face

        saved = from_hugging_face(name)
    if tokenizer:
        data = replace(saved.data, tokenizer=tokenizer, eod_token=None, chat_template=None)
        saved = replace(saved, data=data, has_other_tokenizer=True)
    return replace(saved, components=components) if components else saved
