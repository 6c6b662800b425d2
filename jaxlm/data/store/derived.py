"""Arrays that take a pass over a whole corpus to compute. One process does that, and all read slices from the cache.

A file holds a block of JSON that says where each array is, the arrays in whole blocks, and then the checksums of all
that. A cache that is damaged, full or read-only only costs time.
"""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, sync
from jaxlm.data.store.arrays import BLOCK, CHECKSUM, StoredArray, StoredFile
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.indexed import Shard
from jaxlm.data.store.integrity import digest
from jaxlm.data.store.scratch import Scratch

log = logging.getLogger("jaxlm")

FORMAT = 1
KEPT_FROM = 2**22  # tokens or bytes of input; less is quicker to go through again

Array = np.ndarray | StoredArray  # both have slices, `item` and `searchsorted`
Compute = Callable[[], Mapping[str, np.ndarray]]


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    places = {}
    with path.open("wb") as out:
        out.seek(BLOCK)
        for name, array in arrays.items():
            places[name] = (array.dtype.str, len(array), out.tell())
            out.write(np.ascontiguousarray(array).data)
        out.write(bytes(-out.tell() % BLOCK))
        out.seek(0)
        out.write(json.dumps(places).encode().ljust(BLOCK))
    with path.open("ab") as out:
        out.writelines(sums.data for sums in StoredFile(path).running_checksums())
    sync(path)


def open_arrays(path: Path) -> dict[str, StoredArray]:
    file = StoredFile(path)
    blocks, rest = divmod(file.size - CHECKSUM.size, BLOCK + CHECKSUM.size)
    if rest or blocks < 1:
        raise DataError(f"{path} is cut short.")
    file.checksums = file
    file.checksums_at = blocks * BLOCK
    return {name: StoredArray(file, *place) for name, place in json.loads(bytes(file.read(0, BLOCK))).items()}


class Derivation:
    def __init__(self, path: Path, compute: Compute) -> None:
        self.path = path
        self.compute = compute
        self.lock = threading.Lock()
        self.arrays = self.find_or_compute(probe=len)

    def find(self, probe: Callable[[Any], object]) -> Mapping[str, Array] | None:
        """None if they are missing, or if `probe` cannot read them."""
        with contextlib.suppress(DataError):
            arrays = open_arrays(self.path)
            probe(arrays)
            return arrays
        return None

    def find_or_compute(self, probe: Callable[[Any], object]) -> Mapping[str, Array]:
        scratch = Scratch(self.path)
        while (arrays := self.find(probe)) is None:
            try:
                is_mine = scratch.claim()
            except OSError:
                return self.compute()
            if is_mine:
                with scratch.working():
                    return self.find(probe) or self.compute_and_keep(scratch.folder / "arrays", probe)
        return arrays

    def compute_and_keep(self, partial: Path, probe: Callable[[Any], object]) -> Mapping[str, Array]:
        with contextlib.suppress(OSError):
            self.path.unlink()  # so that a new start knows, if this one is killed
            log.warning(f"{self.path} is damaged, and is made again.")
        arrays = self.compute()
        with contextlib.suppress(OSError, DataError):
            write_arrays(partial, arrays)
            partial.replace(self.path)
        return self.find(probe) or arrays

    def read(self, name: str, entries: slice) -> np.ndarray:
        arrays = self.arrays
        with contextlib.suppress(DataError):
            return arrays[name][entries]
        with self.lock:
            if self.arrays is arrays:  # or else another thread has mended them
                self.arrays = self.find_or_compute(lambda found: found[name][entries])
        return self.read(name, entries)


class DerivedArray(StoredArray):
    """Reads from whatever its derivation has at the time."""

    def __init__(self, derivation: Derivation, name: str, stored: StoredArray) -> None:
        super().__init__(stored.file, stored.dtype, stored.count, stored.offset)
        self.derivation = derivation
        self.name = name

    def __getitem__(self, entries: slice) -> np.ndarray:
        return self.derivation.read(self.name, entries)


def derived_arrays(key: list[Any], compute: Compute) -> Mapping[str, Array]:
    """What `compute` gives, which is arrays of one axis. `key` is all that they depend on, as JSON."""
    derivation = Derivation(cache_folder() / "derived" / digest([FORMAT, key]), compute)
    return {
        name: DerivedArray(derivation, name, array) if isinstance(array, StoredArray) else array
        for name, array in derivation.arrays.items()
    }


def index_version(shard: Shard) -> list[Any]:
    """A shard's identity is that of its tokens, and two with the same tokens may differ in their index or mask."""
    return [shard.manifest.get("learnt_tokens"), *((file.size, file.modified) for file in shard.files)]


def corpus_arrays(corpus: Corpus, settings: list[Any], compute: Compute, tokens: int = 0) -> Mapping[str, Array]:
    """For arrays that follow from a corpus and `settings`. `tokens` are those that they cover, if more than its own."""
    if max(corpus.shard_starts[-1], tokens) < KEPT_FROM:
        return compute()
    return derived_arrays([*settings, corpus.identity(), *map(index_version, corpus.shards)], compute)
