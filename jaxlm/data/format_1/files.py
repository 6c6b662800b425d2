"""The files that a folder or a glob gave: every split, and a file again for each link to it."""

import glob
import os
from pathlib import Path

from jaxlm.data.formats import files as current
from jaxlm.data.formats.names import is_index, unpacked
from jaxlm.data.store.indexed import beside

KINDS = ".txt .text .md .jsonl .ndjson .json .parquet .idx .bin .tfrecord .tfrecords .tf_record .mask"
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "metadata", "manifest")


def is_beside_data(file: Path) -> bool:
    sample_order = file.match("cache/*_indices/*") or "_indexmap_" in file.name
    record_index = file.suffix == ".index" and file.with_suffix(".tfrecord").exists()
    return sample_order or record_index or file.stem.lower() in NOT_DATA


def is_known(file: Path) -> bool:
    kind = unpacked(file).suffix.lower()
    return kind in KINDS.split() or (unpacked(file) != file and kind != ".tar")


def data_files_in(folder: Path) -> list[Path]:
    found = []
    for parent, inner, names in os.walk(folder, onerror=current.raise_if_transient, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in found if is_known(file) and not is_beside_data(file))


def find_files(spec: str) -> list[Path]:
    path = Path(spec).expanduser()
    if path.name and not (path.is_file() or spec.endswith("/")) and beside(path, ".idx").is_file():
        return [beside(path, ".idx")]
    matches = [path]
    if not path.exists():
        current.matches_of(Path(), path.parts)  # `glob` would take a folder that cannot be listed for an empty one
        by_pattern = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
        matches = sorted(match for match in by_pattern if not is_beside_data(match))
    found = [file for match in matches for file in (data_files_in(match) if match.is_dir() else [match])]
    files = list(dict.fromkeys(map(current.index_if_paired, found)))
    was_read = len(set(map(is_index, files))) == 1 and not path.is_fifo()
    return files if was_read else current.find_files(spec)  # which says what is wrong
