"""The rules by which raw files become tokens. A run keeps those that it began with, or its data would change."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.data.formats.files import find_files
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.data.tokenize.tokenizer import Tokenizer, load_tokenizer


class Reading(NamedTuple):
    find_files: Callable[[str, bool], list[Path]]
    load_tokenizer: Callable[[str, str | None], Tokenizer]
    encoder: type[Encoder]

    @property
    def version(self) -> int:
        return self.encoder.version


CURRENT = Reading(find_files, load_tokenizer, Encoder)


def reading_of(record: Mapping[str, Any]) -> Reading:
    """That of a checkpoint's manifest, or of `run.json`. jaxlm 0.1 recorded none."""
    version = record.get("reading", 1)
    if version == CURRENT.version:
        return CURRENT
    if version != 1:
        raise DataError(f"This run reads its data by the rules of a later jaxlm (version {version}). Upgrade jaxlm.")
    from jaxlm.data.format_1.reading import RELEASED

    return RELEASED
