"""The folder that `jaxlm prepare --shard` writes: pairs, and a manifest that lists them in order with their counts.

So opening it takes the manifest and a listing of the folder, and reads no shard.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError, some
from jaxlm.base.log import warn_once
from jaxlm.base.threads import map_on_threads
from jaxlm.data.formats.decoding import blaming
from jaxlm.data.formats.names import MANIFEST, SHARDS_SUFFIX
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.remote.store import CONNECTIONS
from jaxlm.data.store.arrays import COPY_OR_PREPARE, StoredArray, StoredFile, checksums_size
from jaxlm.data.store.indexed import HEADER, SUMS, Shard, index_arrays, token_type
from jaxlm.data.store.integrity import DIGEST_SIZE, check_belongs, link_checksums, read_whole

FORMAT = 1
PLAN = "jaxlm-plan.json"  # each shard's input files
UNFINISHED = "jaxlm-unfinished.json"  # the number of shares, while some are at work
EMPTY = ".empty.json"  # the note of a shard whose input held no text, in place of all its files
SHARED_KEYS = ("reading", "tokenizer", "tokenizer_commit", "vocab_size", "vocab_fingerprint", "eod", "chat")
SHARD_KEYS = ("name", "documents", "tokens", "learnt_tokens", "crc32", "skipped", "first_skipped", "notices")
LOOKED_INTO = 16  # of the shards that were written after the manifest, the latest
READ_WHOLE_UP_TO = 2**22  # bytes of such a shard, or a tenth of that if it is remote

Note = Mapping[str, Any]


def folder_of(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + SHARDS_SUFFIX)


def count_shards(count: int) -> str:
    return f"{count:,} shard{'s' * (count != 1)}"


def read_record(file: Path, keys: Iterable[str]) -> dict[str, Any] | None:
    """None if it is not there."""
    with blaming(file):
        try:
            content = file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
    try:
        record = json.loads(content)
        if record["format"] <= FORMAT:
            return record | {key: record[key] for key in keys}
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{file} is damaged. {COPY_OR_PREPARE}") from None
    raise DataError(f"{file} has format {record['format']}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm.")


def read_shard_list(folder: Path) -> dict[str, Any] | None:
    manifest = read_record(folder / MANIFEST, (*SHARED_KEYS, "shards"))
    if manifest and not all(isinstance(entry, dict) and entry.keys() >= {*SHARD_KEYS} for entry in manifest["shards"]):
        raise DataError(f"{folder / MANIFEST} is damaged. {COPY_OR_PREPARE}")
    return manifest


def names_in(folder: Path) -> set[str]:
    with blaming(folder):
        if isinstance(folder, RemotePath):
            return set(folder.folders_and_files()[1])
        return {file.name for file in folder.iterdir()}


def unmade(folder: Path, names: Iterable[str]) -> list[int]:
    """The numbers of those shards that are not there. An index is put in place last."""
    there = names_in(folder)
    return [number for number, name in enumerate(names) if there.isdisjoint((f"{name}.idx", name + EMPTY))]


def what_is_left(folder: Path) -> str:
    plan = read_record(folder / PLAN, ["shards"])
    shares = (read_record(folder / UNFINISHED, ["shares"]) or {"shares": 1})["shares"]
    numbers = unmade(folder, plan["shards"]) if plan else []
    if not (plan and numbers):
        return f"It has no {MANIFEST}. Copy that too, or run any share of jaxlm prepare again."
    flags = some(f"--shard={share}/{shares}" for share in sorted({number % shares for number in numbers}))
    return f"It lacks {len(numbers):,} of {len(plan['shards']):,} shards. Finish jaxlm prepare with {flags}."


def expected_sizes(note: Note) -> dict[str, int]:
    """By suffix, in the order of the checksums."""
    sizes = {".bin": note["tokens"] * token_type(note["vocab_size"]).itemsize}
    sizes[".idx"] = HEADER.size + 20 * note["documents"] + 8
    sizes |= {".mask": note["tokens"]} if note["chat"] else {}
    return sizes | {SUMS: DIGEST_SIZE + sum(map(checksums_size, sizes.values()))}


def files_of(folder: Path, note: Note) -> dict[str, StoredFile]:
    """By suffix. Each is there and of the right size, and none is opened."""
    files = {}
    for suffix, size in expected_sizes(note).items():
        file = folder / f"{note['name']}{suffix}"
        with blaming(file):
            try:
                files[suffix] = StoredFile(file, file.stat())
            except FileNotFoundError:
                raise DataError(f"{file} is missing. Copy it again, or run its jaxlm prepare again.") from None
        if files[suffix].size != size:
            raise DataError(
                f"{file} has {files[suffix].size:,} bytes and not {size:,}, so it was cut short or changed. "
                "Copy it again, or run its jaxlm prepare again."
            )
    return files


def listed_shard(folder: Path, note: dict[str, Any]) -> Shard:
    files = files_of(folder, note)
    shard = Shard(
        folder / note["name"],
        StoredArray(files[".bin"], token_type(note["vocab_size"])),
        *index_arrays(files[".idx"], note["documents"], note["documents"] + 1),
        mask=StoredArray(files[".mask"], np.uint8) if note["chat"] else None,
        manifest=note,
    )
    link_checksums(shard, files[SUMS])
    files[SUMS].first_check = functools.partial(check_belongs, shard, files[SUMS])
    return shard


def look_into_changed(shards: list[Shard], manifest: Path) -> None:
    """Finds most changed shards before the run starts. Every read is checked anyway."""
    with blaming(manifest):
        written = manifest.stat().st_mtime_ns
    most = READ_WHOLE_UP_TO // (10 if isinstance(manifest, RemotePath) else 1)

    def modified(shard: Shard) -> int:
        return max(file.modified for file in shard.files)

    def look_into(shard: Shard) -> None:
        if shard.tokens.file.size <= most:
            read_whole(shard)
        else:
            shard.tokens[:1]
            shard.tokens[-1:]

    later = sorted((shard for shard in shards if modified(shard) > written), key=modified)
    map_on_threads(look_into, later[-LOOKED_INTO:], LOOKED_INTO)


def finished_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_shard_list(folder)
    if manifest is None:
        raise DataError(f"{folder} is not finished. {what_is_left(folder)}")
    return manifest


def open_listed(folder: Path) -> list[Shard]:
    manifest = finished_manifest(folder)
    if isinstance(folder, RemotePath):
        names_in(folder)  # which tells all the sizes
    if (folder / UNFINISHED).exists():
        warn_once(f"Shards are being added to {folder}. Until all of them are made, it gives those that it had.")
    shared = {key: manifest[key] for key in SHARED_KEYS}
    notes = [shared | entry for entry in manifest["shards"] if entry["documents"]]
    if not notes:
        raise DataError(f"{folder} is empty: its input held no text.")
    threads = CONNECTIONS if isinstance(folder, RemotePath) and folder.store.is_web else 1
    shards = map_on_threads(functools.partial(listed_shard, folder), notes, threads)
    look_into_changed(shards, folder / MANIFEST)
    return shards
