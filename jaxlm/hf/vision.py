"""Finds the text model inside one that also has a vision tower."""

import re
from collections.abc import Mapping
from typing import Any

from jaxlm.base.account import Account, Unsupported
from jaxlm.base.errors import ConfigError
from jaxlm.hf.families import WITH_VISION

VISION_KEYS = re.compile(r"vision_config|mm_tokens_per_image|(boi|eoi|image)_token_(index|id)")
VISION_TENSORS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def text_settings(given: Mapping[str, Any], source: object) -> dict[str, Any]:
    """As a text model's `config.json` would have them. The outer keys that are not about images stay."""
    kind = WITH_VISION[given["model_type"]]
    inner = given.get("text_config")
    if not isinstance(inner, dict) or inner.get("model_type", kind) != kind:
        raise ConfigError(f"{source} must have a text_config of the model_type {kind}.")
    if cap := inner.get("final_logit_softcapping"):
        reason = "transformers applies it only in a model that has no vision tower."
        raise Unsupported(source, "text_config.final_logit_softcapping", cap, reason)
    outer = {key: value for key, value in given.items() if key != "text_config" and not VISION_KEYS.fullmatch(key)}
    tying = {key: value for key, value in outer.items() if key == "tie_word_embeddings"}  # the head is the outer one's
    return outer | inner | tying | {"model_type": kind}


def note_vision(account: Account, given: Mapping[str, Any], source: object) -> None:
    """Completes the account of `text_settings`."""
    for note in account.keys:
        if note.key not in given:
            note.key = f"text_config.{note.key}"
    for key in filter(VISION_KEYS.fullmatch, given):
        account.note(key, "no_effect", "It belongs to the vision tower, which is left out.")
    account.warnings.append(f"{source} also has a vision tower, which is left out. This is its text model.")


def text_name(stored: str) -> str | None:
    """A tensor's name in a text model's files. transformers 4 and 5 nest it differently. None: the tower's."""
    if VISION_TENSORS.match(stored):
        return None
    name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored)
    return "lm_head.weight" if name == "model.lm_head.weight" else name
