"""Puts the released rules in place of today's, for a run or a preparation that they began."""

from functools import partial
from pathlib import Path

from jaxlm.base.log import warn_once
from jaxlm.base.secrets import URL
from jaxlm.data.format_1.encoding import ReleasedEncoder, mistaken_for_text
from jaxlm.data.format_1.files import find_files
from jaxlm.data.formats import files as current
from jaxlm.data.formats.names import holds_tokens
from jaxlm.data.reading import Reading
from jaxlm.data.tokenize.tokenizer import load_tokenizer


def files_of_run(spec: str, held_out: bool) -> list[Path]:
    if URL.match(spec):  # which that release did not read, as in `jaxlm eval --data`
        return current.find_files(spec, held_out)
    files = find_files(spec)
    if files[0].suffix.lower() == ".npy" and not held_out:
        raise mistaken_for_text(files[0])
    if len(files) > 1 or not holds_tokens(files[0]):
        warn_once(
            "This run was begun by jaxlm 0.1, so its data is read by that release's rules: a folder gives all its "
            "splits, and records and conversations give the tokens that they gave then. A new run gets today's."
        )
    return files


RELEASED = Reading(files_of_run, partial(load_tokenizer, json_alone=True), ReleasedEncoder)
