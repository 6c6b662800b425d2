"""Tells a folder's training, validation and test files apart, by its data set card or else by their names."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxlm.base.errors import some, unless_transient
from jaxlm.base.log import warn_once
from jaxlm.data.formats.cards import CARD, subsets_in
from jaxlm.data.formats.names import SHARDS_SUFFIX, TEXT_SUFFIXES, kind_suffix, unpacked

# The words of Hugging Face's `datasets`.
WORDS = "(?P<train>train|training)|(?P<validation>validation|valid|dev|val)|(?P<test>test|testing|eval|evaluation)"
SPLIT_WORD = re.compile(f"(?<![a-z])(?:{WORDS})(?![a-z])", re.IGNORECASE)
PREFERRED = {False: ("train", "validation", "test"), True: ("validation", "test", "train")}  # by whether to evaluate


def splits_by_name(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """A word alone proves nothing, as in `blood_test.txt`. The innermost part of a path that does prove it decides."""
    words = []
    splits_of = collections.defaultdict[object, set[str | None]](set)  # by a name without its word and its numbers
    for file in (file for file in files if SPLIT_WORD.search(str(file))):
        parts = unpacked(file).relative_to(folder).with_suffix("").parts
        if kind_suffix(file) == ".md":  # a manual has chapters on training and on testing
            parts = tuple(part if part in PREFERRED[False] else SPLIT_WORD.sub("", part) for part in parts[:-1])
        for depth, part in enumerate(parts):
            for word in list(SPLIT_WORD.finditer(part))[-1:]:  # the last, as in dev_corpus_train
                rest = re.sub(r"[\W\d_]", "", SPLIT_WORD.sub("", part.removesuffix(SHARDS_SUFFIX)))
                words.append((file, word, rest, splits_of[parts[:depth], rest]))
                splits_of[parts[:depth], rest].add(word.lastgroup)
    has_train = any("train" in splits for splits in splits_of.values())
    found = dict.fromkeys(files)
    for file, word, rest, splits in words:
        has_partner = len(splits) > 1 and ("train" in splits or not rest)  # wiki.train.txt for wiki.test.txt
        is_likely = not rest or len(splits) > 1 or (has_train and not found[file])
        if has_partner or (is_likely and kind_suffix(file) not in TEXT_SUFFIXES) or re.search(r"\d-of-\d", word.string):
            found[file] = word.lastgroup
    return found


def role_of(split: str) -> str | None:
    """`validation` for `dev_matched`."""
    word = SPLIT_WORD.search(split)
    return word.lastgroup if word else None


def listed_files(folder: Path, card: bytes) -> Iterator[tuple[Path, str | None]]:
    """A README's `data_files` with their splits: those of its default config, or of all if it has none."""
    subsets = subsets_in(folder, card)
    defaults = [subset for subset in subsets.values() if subset.is_default]
    if len(subsets) > 1 and not defaults:
        warn_once(f"{folder} has no default subset, so all are taken: {some(subsets)}. For one, give its files.")
    for subset in defaults or subsets.values():
        for split, patterns in subset.patterns.items():
            yield from ((file, role_of(split) or split) for pattern in patterns for file in subset.matches(pattern))


def saved_splits(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """Those of a `DatasetDict`, which has a folder for each."""
    return {file: role_of(file.parent.name) or file.parent.name for file in files if file.parent.parent == folder}


def splits_in(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    with unless_transient(Exception):  # a README may hold anything
        listed = dict(listed_files(folder, (folder / CARD).read_bytes())) if (folder / CARD).is_file() else {}
        if (folder / "dataset_dict.json").is_file() and all(file.suffix == ".arrow" for file in files):
            listed = saved_splits(folder, files)
        if "train" not in listed.values():  # such as a split for each language
            listed = {file: split if split in ("validation", "test") else "train" for file, split in listed.items()}
        if not listed.keys().isdisjoint(files):
            return {file: listed.get(file, "unlisted") for file in files}
    return splits_by_name(folder, files)


def warn_if_held_out(spec: str, files: Sequence[Path]) -> None:
    folder = type(files[0])(os.path.commonpath([file.parent for file in files]))
    splits = splits_by_name(folder, files)
    names = [os.path.relpath(file, folder) for file in files if splits[file] not in ("train", None)]
    if 0 < len(names) < len(files):
        warn_once(f"{spec} also takes files that look held out: {some(names, 4)}. Give their folder to leave them out.")
