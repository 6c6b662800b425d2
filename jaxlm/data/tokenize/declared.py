"""What a tokenizer's other files declare beside its `tokenizer.json`, read as transformers reads it."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError
from jaxlm.base.hub import find_file, read_json
from jaxlm.base.log import warn_once
from jaxlm.data.formats.decoding import blaming

# In this order they get their ids, if they are new.
USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
LISTS = ("additional_special_tokens", "extra_special_tokens")


def optional_json(name: str, filename: str) -> dict[str, Any]:
    file = find_file(name, filename)
    return read_json(file) if file else {}


def read_settings(name: str) -> dict[str, Any]:
    """`tokenizer_config.json`, with the two files that did its work before it had `added_tokens_decoder`."""
    settings = optional_json(name, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= optional_json(name, "special_tokens_map.json")
        settings["added_tokens"] = optional_json(name, "added_tokens.json")
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings.pop("extra_special_tokens")
    return settings


def added_token(token: str | Mapping[str, Any], special: bool) -> dict[str, Any]:
    given: Mapping[str, Any] = {"content": token} if isinstance(token, str) else token
    special = special or given.get("special", False)
    usual = dict(single_word=False, lstrip=False, rstrip=False, normalized=not special)
    return {"content": given["content"], **{flag: given.get(flag, usual[flag]) for flag in usual}, "special": special}


def special_tokens(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    names = dict.fromkeys([*USUAL_NAMES, *(key for key in settings if key.endswith("_token"))])
    tokens = [settings.get(key) for key in names]
    tokens += [token for key in LISTS for token in settings.get(key) or ()]
    return [added_token(token, special=True) for token in tokens if token and isinstance(token, str | dict)]


def with_declared_tokens(
    name: str, added: list[dict[str, Any]], vocab: Mapping[str, int], settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The `added_tokens` of a `tokenizer.json`, with those that the settings add or change."""
    tokens = {token["content"]: token for token in added}
    try:
        special = special_tokens(settings)
        is_special = {token["content"] for token in special}.__contains__
        numbered = {int(i): added_token(x, False) for i, x in (settings.get("added_tokens_decoder") or {}).items()}
        for text, i in settings.get("added_tokens", {}).items():
            if text not in tokens:
                numbered[int(i)] = added_token(text, is_special(text))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"The tokenizer {name} declares a token in a form that is not Hugging Face's ({error!r}). "
            "Mend added_tokens_decoder or the special tokens in its tokenizer_config.json."
        ) from None

    free = max(vocab.values()) + 1
    for wanted, token in [*sorted(numbered.items()), *((None, token) for token in special)]:
        text = token["content"]
        if text in tokens:
            if wanted is not None:
                tokens[text] = tokens[text] | token | {"special": token["special"] or is_special(text)}
            continue
        number = vocab.get(text, free)
        free = max(free, number + 1)
        tokens[text] = {"id": number, **token, "special": token["special"] or is_special(text)}
        if wanted not in (None, number):
            warn_once(
                f"The tokenizer {name} declares {text} as id {wanted}, which does not fit its tokenizer.json. "
                f"It is id {number}, as in transformers."
            )
    return list(tokens.values())


def read_template(file: Path) -> str:
    with blaming(file):
        data = file.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
