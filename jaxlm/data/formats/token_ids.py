"""A record that is tokenized already, as transformers' tokenizers and TRL leave it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.json_records import parse_line

ID_FIELDS = ("input_ids", "token_ids", "tokens")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
BESIDE_IDS = ("attention_mask", "labels", *LOSS_MASKS)
IGNORED_LABEL = -100
LIST_AS_TEXT = re.compile(r"\s*\[\s*[-\d\]]")  # as in a CSV cell


@dataclass(frozen=True, eq=False)
class TokenIds:
    ids: np.ndarray
    mask: np.ndarray | None  # which are learnt, unless all are


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(LIST_AS_TEXT.match(value)))


def is_ids(value: Any, name: str = "") -> bool:
    """By its first item. Under a name that ids usually have, the list may also be empty, or be written as text."""
    if isinstance(value, list) and value:
        return isinstance(value[0], int | float)
    return name.lower() in ID_FIELDS and is_list(value)


def integers(value: Any, name: str) -> np.ndarray:
    value = parse_line(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
        raise BadRecord(f"has something other than a list of integers in {name!r}")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise BadRecord(f"has a number too large to be a token id in {name!r}") from None


def token_ids(value: Any, name: str, record: Mapping[str, Any]) -> TokenIds:
    """Without padding. A `labels` that is one number is a class, and is passed over."""
    ids = integers(value, name)
    beside = {key: integers(record[key], key) for key in BESIDE_IDS if is_list(record.get(key))}
    for key, values in beside.items():
        if len(values) != len(ids):
            raise BadRecord(f"has {len(ids):,} ids in {name!r} and {len(values):,} in {key!r}. Give one for each id")
    kept = beside.get("attention_mask", np.ones_like(ids)) != 0
    learnt = beside.get("labels", np.zeros_like(ids)) != IGNORED_LABEL
    if (kept & learnt & (beside.get("labels", ids) != ids)).any():
        raise BadRecord(f"has 'labels' that are neither its ids nor {IGNORED_LABEL}. Give them unshifted, or give none")
    for key in beside.keys() & LOSS_MASKS:
        learnt &= beside[key] != 0
    mask = learnt[kept]
    if mask[1:].all():  # the first token is never a target
        return TokenIds(ids[kept], None)
    return TokenIds(ids[kept], mask)
