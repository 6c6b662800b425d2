"""Finds the files that a user means by a file, a folder, a glob or the prefix of a `.bin/.idx` pair."""

import glob
import os
from pathlib import Path

from jaxlm.base.errors import DataError, did_you_mean, either, is_transient
from jaxlm.base.log import warn_once
from jaxlm.data.store.indexed import COMPANIONS, beside

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".idx", ".bin", ".tfrecord", ".tfrecords", ".tf_record")
ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# What a downloaded data set keeps beside its data.
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "metadata", "manifest")


def kind_suffix(file: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (Path(file.stem) if file.suffix.lower() in ARCHIVE_SUFFIXES else file).suffix.lower()


def is_beside_data(file: Path) -> bool:
    # Megatron and NeoX leave the sample orders of their runs next to a pair.
    sample_order = file.match("cache/*_indices/*") or "_indexmap_" in file.name
    record_index = file.suffix == ".index" and file.with_suffix(".tfrecord").exists()
    return sample_order or record_index or file.stem.lower() in NOT_DATA


def is_known(file: Path) -> bool:
    archive = file.suffix.lower() in ARCHIVE_SUFFIXES and kind_suffix(file) != ".tar"
    return archive or kind_suffix(file) in (*DATA_SUFFIXES, ".mask", ".sums")


def raise_if_transient(error: OSError) -> None:
    """`glob` and `os.walk` take a folder that they cannot list for an empty one, and a run would lack its files."""
    if is_transient(error):
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}.") from error


def matches_of(pattern: Path) -> list[Path]:
    for part in (pattern, *pattern.parents):
        if glob.escape(part.name) != part.name:
            for folder in glob.iglob(f"{part if part.name == '**' else part.parent}/", recursive=True):  # noqa: PTH207
                next(os.walk(folder, onerror=raise_if_transient), None)
    return [Path(name) for name in glob.iglob(str(pattern), recursive=True)]  # noqa: PTH207


def data_files_in(folder: Path) -> list[Path]:
    found = []
    for parent, inner, names in os.walk(folder, onerror=raise_if_transient, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    files = sorted(file for file in found if not is_beside_data(file))
    known = [file for file in files if is_known(file)]
    others = [file for file in files if not is_known(file)]
    if known and others:
        warn_once(
            f"{folder} has {len(others):,} files of no known kind, such as {others[0].name}. A glob would read them."
        )
    return known


def pair_prefix(file: Path) -> Path | None:
    """The prefix of the pair that this file is part of, if it is."""
    for suffix in COMPANIONS:
        prefix = file.with_name(file.name[: -len(suffix)] or file.name)
        if file.name.lower().endswith(suffix) and (suffix != ".mask" or beside(prefix, ".idx").exists()):
            return prefix
    return None


def find_files(spec: str) -> list[Path]:
    """In a fixed order, a pair as its `.idx`. A name that exists is taken as it is, even if it looks like a glob."""
    path = Path(spec).expanduser()
    named_as_folder = spec.endswith("/")
    if (
        path.name
        and not (path.is_file() or named_as_folder)
        and any(beside(path, s).is_file() for s in (".idx", ".bin"))
    ):
        if path.is_dir() and data_files_in(path):
            raise DataError(f"{spec} is both a folder and the prefix of a .bin/.idx pair. Write {spec}/ or {spec}.idx.")
        return [beside(path, ".idx")]
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DataError(
            f"{spec} is a pipe or a device, which cannot be read twice. Save it as a file, compressed if you like."
        )
    matches = [path] if path.exists() else sorted(match for match in matches_of(path) if not is_beside_data(match))
    if not matches:
        neighbours = glob.glob(f"{glob.escape(str(path.parent))}/*")  # noqa: PTH207
        hint = did_you_mean(path.name, [*(Path(other).name for other in neighbours), "builtin", "synthetic"])
        raise DataError(
            f"No file matches {spec}.{hint or ' Give a file, a folder, a glob or the prefix of a .bin/.idx.'}"
        )
    files = [file for match in matches for file in (data_files_in(match) if match.is_dir() else [match])]
    if not files:
        raise DataError(f"{spec} holds no {either(DATA_SUFFIXES)} file. To read other names, give a glob.")
    files = list(dict.fromkeys(map(index_if_paired, files)))
    pairs = [file for file in files if is_index(file)]
    raw = [file for file in files if not is_index(file)]
    if pairs and raw:
        raise DataError(
            f"{spec} holds both tokenized data ({pairs[0]}) and raw files ({raw[0]}), which may be the same text. "
            f"Choose with a glob, such as {pairs[0].parent / '*.idx'}, or give each as a source in data.mixture."
        )
    return files


def index_if_paired(file: Path) -> Path:
    """A tokenized pair goes by its `.idx`, whichever of its files was named."""
    prefix = pair_prefix(file)
    return beside(prefix, ".idx") if prefix else file


def is_index(file: Path) -> bool:
    return file.suffix.lower() == ".idx"
