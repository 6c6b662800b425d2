"""Finds the files that a user means by a file, a folder, a glob or the prefix of a `.bin/.idx` pair."""

import glob
from pathlib import Path

from jaxlm.config.errors import DataError, did_you_mean, either
from jaxlm.data.indexed import COMPANIONS, beside

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".idx", ".bin")
ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# What a downloaded data set keeps beside its data.
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def kind_suffix(file: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (Path(file.stem) if file.suffix.lower() in ARCHIVE_SUFFIXES else file).suffix.lower()


def is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    known = kind_suffix(file) in DATA_SUFFIXES or (
        file.suffix.lower() in ARCHIVE_SUFFIXES and kind_suffix(file) != ".tar"
    )
    return known and file.stem.lower() not in NOT_DATA and not hidden


def in_folder(folder: Path) -> list[Path]:
    found = map(Path, glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))  # noqa: PTH207  (it follows links)
    return sorted(file for file in found if is_data(file, folder) and not file.is_dir())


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
    if path.name and not path.is_file() and any(beside(path, suffix).is_file() for suffix in (".idx", ".bin")):
        return [beside(path, ".idx")]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        neighbours = glob.glob(f"{glob.escape(str(path.parent))}/*")  # noqa: PTH207
        hint = did_you_mean(path.name, [*(Path(other).name for other in neighbours), "builtin", "synthetic"])
        raise DataError(
            f"No file matches {spec}.{hint or ' Give a file, a folder, a glob or the prefix of a .bin/.idx.'}"
        )
    files = [file for match in matches for file in (in_folder(match) if match.is_dir() else [match])]
    if not files:
        raise DataError(f"{spec} holds no {either(DATA_SUFFIXES)} file. To read other names, give a glob.")
    files = list(dict.fromkeys(beside(prefix, ".idx") if (prefix := pair_prefix(file)) else file for file in files))
    pairs, raw = ([file for file in files if is_index(file) == wanted] for wanted in (True, False))
    if pairs and raw:
        raise DataError(
            f"{spec} holds both tokenized data ({pairs[0]}) and raw files ({raw[0]}), which may be the same text. "
            f"Choose with a glob, such as {pairs[0].parent / '*.idx'}, or give each as a source in data.mixture."
        )
    return files


def is_index(file: Path) -> bool:
    return file.suffix.lower() == ".idx"
