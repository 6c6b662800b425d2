"""Recognises the output of the release's `jaxlm prepare`, whole or half done, when the same command is run again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, unless_transient
from jaxlm.base.log import warn_once
from jaxlm.data.format_1.files import find_files
from jaxlm.data.formats.builtin import builtin_file
from jaxlm.data.store.prepare import Preparation
from jaxlm.data.tokenize.encoding import Encoder


def released_files(specs: Sequence[str], encoder: Encoder, record: Mapping[str, Any]) -> list[Path] | None:
    """The files that the release took, if `record`, a note or a record of progress, was made from the same input."""
    with unless_transient(DataError):
        found = [file for spec in specs for file in ([builtin_file(None)] if spec == "builtin" else find_files(spec))]
        files = list(dict.fromkeys(found))
        if record.get("inputs") == Preparation(files, encoder, "").inputs(record.get("file", len(files))):
            warn_once(
                "jaxlm 0.1 began this output, so the input is read by that release's rules. For today's, which keep a "
                "folder's held-out files out and read more of a conversation, add --overwrite."
            )
            return files
    return None
