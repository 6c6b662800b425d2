"""The subsets and splits that a data set's card, its `README.md`, declares in `configs`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

CARD = "README.md"


class Subset(NamedTuple):
    is_default: bool
    folder: Path
    patterns: dict[str, list[str]]  # by split. Empty if the files' names are to tell.

    def matches(self, pattern: str) -> list[Path]:
        return list(self.folder.glob(re.sub(r"\*\*$", "**/*", pattern)))


def inside(path: str) -> str:
    if path.startswith("/") or "://" in path or ".." in path.split("/"):
        raise ValueError("A path in it leaves the data set")
    return path


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def subset_of(folder: Path, config: dict[str, Any]) -> Subset:
    patterns = dict[str, list[str]]()
    for entry in as_list(config.get("data_files") or []):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        patterns.setdefault(str(split), []).extend(map(inside, as_list(paths)))
    is_default = bool(config.get("default")) or config["config_name"] == "default"
    return Subset(is_default, folder / inside(config.get("data_dir") or ""), patterns)


def subsets_in(folder: Path, card: bytes) -> dict[str, Subset]:
    """By name. A card may hold anything, and so this may raise anything."""
    text = card.decode("utf-8-sig", errors="replace")
    if not text.lstrip().startswith("---"):
        return {}
    configs = huggingface_hub.DatasetCard(text).data.get("configs") or []
    return {str(config["config_name"]): subset_of(folder, config) for config in configs}
