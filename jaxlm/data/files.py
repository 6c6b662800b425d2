"""Finds the files that a user means by a file, a folder or a glob."""

import glob
from pathlib import Path

from jaxlm.config.errors import DataError, did_you_mean, either

DATA_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json")
# What a downloaded data set keeps beside its data.
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return file.suffix.lower() in DATA_SUFFIXES and file.stem.lower() not in NOT_DATA and not hidden


def in_folder(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if is_data(file, folder) and not file.is_dir())


def find_files(spec: str) -> list[Path]:
    """In a fixed order. A name that exists is taken as it stands, even if it looks like a glob."""
    path = Path(spec).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(str(path), [*neighbours, "builtin", "synthetic"])
        raise DataError(f"No file matches {spec}.{hint or ' Give a file, a folder or a glob.'}")
    files = [file for match in matches for file in (in_folder(match) if match.is_dir() else [match])]
    if not files:
        raise DataError(f"{spec} holds no {either(DATA_SUFFIXES)} file. To read other names, give a glob.")
    return list(dict.fromkeys(files))
