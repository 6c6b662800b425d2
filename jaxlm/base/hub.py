"""Finds the files of a Hugging Face model or tokenizer, in a folder or on the hub."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, is_transient
from jaxlm.base.hub_repository import MAIN_FILE, repository
from jaxlm.base.paths import nearest_path

EMA = "ema"  # after a run or a checkpoint, as in `RUN/ema`: the moving average of its weights
WAYS_TO_NAME = {
    "tokenizer": "bytes, a hub name, a tokenizer.json or its folder",
    "model": "a run folder, a checkpoint, a Hugging Face folder or a hub name",
    "adapter": "a PEFT adapter's folder or hub name",
}


def is_local(name: str) -> bool:
    """Whether it is a path, even one that does not exist."""
    repo = name.partition("@")[0]  # a revision may have slashes, as in refs/pr/3
    is_spelt_so = name.startswith(("/", ".", "~")) or name.endswith((".json", "/")) or repo.count("/") > 1
    folder, _, last = name.partition("/")
    # Any other folder may well share its name with a user of the hub.
    is_of_run = bool(last) and (folder in ("runs", "checkpoints") or last == EMA) and Path(folder).is_dir()
    return is_spelt_so or is_of_run or Path(name).exists()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{file} is not a Hugging Face file: it holds no JSON object.")
    return content


def find_file(name: str, filename: str, kind: str = "tokenizer") -> Path | None:
    """A file of the tokenizer or the model `name`. A local name is its folder, or a file in that folder."""
    if not is_local(name):
        return repository(name).file(filename, kind)
    path = Path(name).expanduser()
    if not path.exists():
        raise DataError(f"The {kind} {name} does not exist.{nearest_path(path)} Give {WAYS_TO_NAME[kind]}.")
    file = path if path.is_file() and filename == MAIN_FILE[kind] else None
    file = file or (path if path.is_dir() else path.parent) / filename
    return file if file.is_file() else None


def is_hub_adapter(name: str) -> bool:
    def has(kind: str) -> bool:
        return find_file(name, MAIN_FILE[kind], kind) is not None

    try:
        return not has("model") and has("adapter")
    except DataError as error:  # a mirror answers alike for a missing file and a missing name
        if not is_transient(error):
            with contextlib.suppress(DataError):
                return has("adapter")
        raise


def commit_of(name: str, kind: str) -> str | None:
    """The commit that a hub name's files come from. None for a path."""
    if is_local(name) or name == "bytes":
        return None
    if not (kind == "model" and is_hub_adapter(name)):
        find_file(name, MAIN_FILE[kind], kind)
    return repository(name).commit


def at_commit(name: str, commit: str | None) -> str:
    return f"{name.partition('@')[0]}@{commit}" if commit else name


def pin_commits(commits: Mapping[str, str]) -> None:
    """From now on, each of these hub names stands for that commit."""
    for name, commit in commits.items():
        repository(name).commit = commit
