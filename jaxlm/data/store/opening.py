"""Opens the tokenized files of a source, however many there are and wherever they lie."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.threads import map_on_threads
from jaxlm.data.formats.names import is_flat, is_manifest
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.remote.store import CONNECTIONS
from jaxlm.data.store.flat import open_flat
from jaxlm.data.store.indexed import Shard, read_manifest
from jaxlm.data.store.integrity import open_prepared
from jaxlm.data.store.manifest import finished_manifest, open_listed

INDICES_CHECKED = 32  # of a source's local pairs. The others are checked at their ends.


def note_on(file: Path) -> dict[str, Any]:
    """What is known of its tokenizer."""
    return finished_manifest(file.parent) if is_manifest(file) else read_manifest(file.with_suffix(""))


def open_shards(files: Sequence[Path], vocab_size: int | None = None, only_to_count: bool = False) -> list[Shard]:
    is_remote = isinstance(files[0], RemotePath)
    checked = set() if is_remote else set(files[:: -(-len(files) // INDICES_CHECKED)])

    def shards_in(file: Path) -> list[Shard]:
        if is_manifest(file):
            return open_listed(file.parent)
        if is_flat(file):
            shard = open_flat(file, vocab_size)
        else:
            shard = open_prepared(file.with_suffix(""), only_to_count, only_ends=file not in checked)
        if is_remote:
            shard.identity()  # which may read the file, so do it side by side
        return [shard]

    opened = map_on_threads(shards_in, files, CONNECTIONS // 2 if is_remote else 1)
    return [shard for shards in opened for shard in shards]
