"""Tells a run from a checkpoint, a Hugging Face folder and a hub name."""

from dataclasses import replace

from jaxlm.checkpoint.finding import find_checkpoint
from jaxlm.checkpoint.saved import SavedModel, from_checkpoint
from jaxlm.cluster.peers import Peers
from jaxlm.config.components import Components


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
