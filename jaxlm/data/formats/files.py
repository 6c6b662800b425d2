"""Finds the files that a user means by a file, a folder, a glob or the prefix of a `.bin/.idx` pair."""

import collections
import contextlib
import fnmatch
import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxlm.base.errors import DataError, did_you_mean, either, is_transient, some
from jaxlm.base.log import warn_once
from jaxlm.data.formats.arrow import stray_arrow_files
from jaxlm.data.formats.names import (
    DATA_SUFFIXES,
    LAST_RESORTS,
    MANIFEST,
    SHARDS_SUFFIX,
    SIDE_FILE,
    holds_tokens,
    is_index,
    is_leftover,
    is_manifest,
    rank_of,
    unpacked,
)
from jaxlm.data.formats.splits import PREFERRED, splits_in, warn_if_held_out
from jaxlm.data.remote import hub
from jaxlm.data.remote.path import RemotePath, data_path
from jaxlm.data.store.cache import content_hash
from jaxlm.data.store.indexed import COMPANIONS, NOTE, SUMS, beside
from jaxlm.data.store.manifest import PLAN, UNFINISHED, folder_of, what_is_left

Reasons = dict[Path, str | None]  # why each file is left out, or None if it is taken
MEGATRON_ENDINGS = ("_document", "_sentence")  # of the prefixes that its preprocess_data.py writes


def raise_if_transient(error: OSError) -> None:
    """`os.walk` takes a folder that it cannot list for an empty one, and a run would lack its files."""
    if is_transient(error):
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}.") from error
    if isinstance(error, PermissionError):
        warn_once(f"{error.filename} cannot be listed, and is left out: {error.strerror}.")


def leads_back_up(folder: Path) -> bool:
    return folder.is_symlink() and any(above.resolve().is_relative_to(folder.resolve()) for above in folder.parents)


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files' names, without hidden folders and links that lead back up."""
    if isinstance(folder, RemotePath):
        yield from ((inner, inner.folders_and_files()[1]) for inner in folder.folders_below())
        return
    for parent, inner, names in os.walk(folder, onerror=raise_if_transient, followlinks=True):
        inner[:] = [name for name in inner if not (name.startswith(".") or leads_back_up(Path(parent, name)))]
        yield Path(parent), names


def matches_of(folder: Path, pattern: Sequence[str]) -> list[Path]:
    """As `glob.glob`, which never comes out of two links that lead back up."""
    if not pattern:
        return [folder] if os.path.lexists(folder) else []
    part, *rest = pattern
    if part == "**":
        return [match for inner, _ in walk(folder) for match in matches_of(inner, rest or ["*"])]
    names = [part]
    if glob.escape(part) != part:
        _, inner, files = next(os.walk(folder, onerror=raise_if_transient), ("", [], []))
        names = [name for name in fnmatch.filter([*inner, *files], part) if name[0] != "." or part[0] == "."]
    return [match for name in names for match in matches_of(folder / name, rest)]


def glob_matches(path: Path) -> list[Path]:
    if isinstance(path, RemotePath):
        return sorted(RemotePath(*path.parts[: path.root_parts]).matches(path.parts[path.root_parts :]))
    return sorted(matches_of(Path(), path.parts))


def no_match(spec: str, path: Path) -> DataError:
    if isinstance(path, RemotePath):
        path.require_bucket()
    if isinstance(path, RemotePath) and glob.escape(spec) == spec:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # which says if it is denied
    hint = did_you_mean(path.name, ["builtin", "synthetic", *(other.name for other in path.parent.glob("*"))])
    return DataError(f"No file matches {spec}.{hint or ' Give a file, a folder, a glob or a .bin/.idx prefix.'}")


def identity(file: Path) -> tuple[int, int] | Path:
    """The same for every link to a file. Two pairs may share an index, so they go by their tokens."""
    data = beside(file.with_suffix(""), ".bin") if is_index(file) else file
    return (status.st_dev, status.st_ino) if data.exists() and (status := data.stat()).st_ino else file


def count_links(file: Path) -> int:
    return sum(part.is_symlink() for part in (file, *file.parents))


def repeats(files: Sequence[Path]) -> Reasons:
    """Links to another of the files, and archives with the name and the text of a file beside them."""
    links = collections.defaultdict(list)
    for file in files:
        links[identity(file)].append(file)
    originals = [min(each, key=count_links) if len(each) > 1 else each[0] for each in links.values()]
    namesakes = collections.Counter(map(unpacked, originals))
    kept = dict[tuple[Path, str | None], Path]()
    for file in originals:
        text = content_hash(file, as_text=True) if namesakes[unpacked(file)] > 1 else None
        kept.setdefault((unpacked(file), text), file)
    differing = [str(name) for name, count in collections.Counter(name for name, _ in kept).items() if count > 1]
    if differing:
        warn_once(f"Archives of {some(differing, 4)} hold other text, so each version is taken. Remove any stale one.")
    return dict.fromkeys(set(files) - set(kept.values()), "repeats")


def reasons_by_name(files: Sequence[Path]) -> Reasons:
    reasons: Reasons = {}
    for file in sorted({index_if_paired(file) for file in files if not is_leftover(file)}):
        unknown = "files of no known kind" if rank_of(file) is None else None
        reasons[file] = "side files" if SIDE_FILE.fullmatch(unpacked(file).name) else unknown
    return reasons


def is_output(path: Path, prefix: Path | None) -> bool:
    """Whether `jaxlm prepare` writes it for that prefix."""
    if prefix is None:
        return False
    ours = (folder_of(prefix).name, *(prefix.name + suffix for suffix in COMPANIONS))
    return any(each.name in ours and each.parent.resolve() == prefix.parent.resolve() for each in (path, path.parent))


def choose_in(folder: Path, held_out: bool, named: str | None = None, output: Path | None = None) -> Reasons:
    listed = ((parent, [MANIFEST] if {MANIFEST, PLAN} & {*names} else names) for parent, names in walk(folder))
    found = [parent / name for parent, names in listed for name in names if not name.startswith(".")]
    reasons = reasons_by_name([file for file in found if not is_output(file, output)])
    reasons |= dict.fromkeys(stray_arrow_files(list(reasons)), "caches and earlier saves of datasets")
    ranks = {file: rank_of(file) or 0 for file, reason in reasons.items() if not reason}
    lowest = min(ranks.values(), default=0)
    reasons |= {file: "tables and arrays beside other data" for file, rank in ranks.items() if rank > lowest}
    splits = splits_in(folder, [file for file, reason in reasons.items() if not reason])
    linked = {identity(file): split for file, split in splits.items() if split}
    splits = {file: split or linked.get(identity(file), "train") for file, split in splits.items()}
    wanted = next((split for split in PREFERRED[held_out] if split in splits.values()), None)
    if named is not None and splits:
        wanted = hub.choose_split(str(folder), named, sorted(set(map(str, splits.values()))), held_out)
    elif linked and wanted != PREFERRED[held_out][0]:
        warn_once(f"{folder} has no {PREFERRED[held_out][0]} split, so its {wanted} split is taken.")
    return reasons | {file: f"the {split} split" for file, split in splits.items() if split != wanted}


def choose_on_hub(spec: str, url: hub.HubUrl, held_out: bool) -> Reasons:
    """One split of one subset. A path narrows it."""
    root = RemotePath(url.root())
    subset = hub.choose_subset(url, root)
    if subset.patterns:
        split = hub.choose_split(spec, url.split, subset.patterns, held_out)
        reasons = reasons_by_name(hub.files_of_split(spec, subset, split))
    else:
        reasons = choose_in(subset.folder, held_out, url.split)
    wanted = {index_if_paired(match) for match in glob_matches(root / url.path)}
    reasons = {file: why for file, why in reasons.items() if not wanted.isdisjoint((file, *file.parents))}
    if url.path and None not in reasons.values():
        raise DataError(f"No file matches {spec}: its subset and split have none in {url.path}. Leave out either part.")
    return reasons


def taken_files(spec: str, reasons: Reasons) -> list[Path]:
    """Those that have no reason to be left out, each once. It says which, unless that is plainly all of them."""
    listing = {file.parent for file in reasons if is_manifest(file)}  # a manifest stands for its whole folder
    reasons = {file: why for file, why in reasons.items() if is_manifest(file) or file.parent not in listing}
    reasons = reasons | repeats([file for file, reason in reasons.items() if not reason])
    groups = collections.defaultdict(list)
    folder = f"{data_path(spec)}/"
    for file, reason in reasons.items():
        groups[reason].append(str(file).removeprefix(folder))
    names = groups.pop(None, [])
    left = "".join(f" Left out {reason}, such as {some(files, 4)}." for reason, files in groups.items())
    if not names:
        kinds = either([*DATA_SUFFIXES, *itertools.chain(*LAST_RESORTS)])
        raise DataError(f"{spec} holds no {kinds} file.{left} To read other names, give a glob.")
    if left:
        warn_once(f"Took from {spec}: {some(names, 4)}.{left} To read one of those, name it or give a glob.")
    return [file for file, reason in reasons.items() if not reason]


def can_be_prefix(path: Path) -> bool:
    """A bucket cannot, since no file stands beside it."""
    return len(path.parts) > path.root_parts if isinstance(path, RemotePath) else bool(path.name)


def find_files(spec: str, held_out: bool = False, output: Path | None = None) -> list[Path]:
    """In a fixed order, a pair as its `.idx`. A folder gives its training split, or its validation split.

    A folder or a glob gives nothing of what is being written under the prefix `output`.
    """
    path = data_path(spec)
    url = hub.hub_url(spec)
    if url and (url.has_query or not url.path):
        files = taken_files(spec, choose_on_hub(spec, url, held_out))
        check_one_kind(spec, files)
        return files
    may_be_prefix = can_be_prefix(path) and not (path.is_file() or spec.endswith("/"))
    if may_be_prefix and any((folder_of(path) / name).exists() for name in (MANIFEST, PLAN)):
        return [folder_of(path) / MANIFEST]
    if may_be_prefix and any(beside(path, suffix).is_file() for suffix in (".idx", ".bin")):
        if path.is_dir() and None in choose_in(path, held_out).values():
            raise DataError(f"{spec} is both a folder and the prefix of a .bin/.idx pair. Write {spec}/ or {spec}.idx.")
        return [index_if_paired(beside(path, ".bin"))]
    if path.is_file():  # even if its name looks like a glob
        return [index_if_paired(path)]
    if path.exists() and not path.is_dir():
        raise DataError(f"{spec} is a pipe or a device, which cannot be read twice. Save it as a file.")
    matches = [path] if path.exists() else glob_matches(path)
    if not matches:
        raise no_match(spec, path)
    reasons: Reasons = {}
    for match in matches:
        if match.is_dir():
            reasons |= choose_in(match, held_out, output=output)
        elif not (is_leftover(match) or is_output(match, output)):
            # A glob gets what it asks for, but a bare `*` asks for no README.
            is_unasked = not path.name.strip("*.") and SIDE_FILE.fullmatch(match.name)
            reasons[index_if_paired(match)] = "side files" if is_unasked else None
    files = taken_files(spec, reasons)
    for folder in {file.parent for file in files if is_index(file) and file.parent.suffix == SHARDS_SUFFIX}:
        if (folder / UNFINISHED).exists():
            raise DataError(f"{folder} is not finished. {what_is_left(folder)}")
    if not (held_out or path.exists()):
        warn_if_held_out(spec, files)
    check_one_kind(spec, files)
    return files


def check_one_kind(spec: str, files: Sequence[Path]) -> None:
    tokenized = [file for file in files if holds_tokens(file)]
    raw = next((file for file in files if not holds_tokens(file)), None)
    if tokenized and raw:
        first = tokenized[0]
        choice = first.parent / f"*{first.suffix}" if is_index(first) or len(tokenized) > 1 else first
        raise DataError(
            f"{spec} holds both tokenized data ({first}) and raw files ({raw}), which may be the same text. "
            f"Choose with a glob, such as {choice}, or give each as a source in data.mixture."
        )
    flat = next((file for file in tokenized if not is_index(file)), None)
    if flat and any(map(is_index, tokenized)):
        raise DataError(
            f"{flat.with_suffix('.idx')} is missing, and the other files of {spec} have an index. Copy it too. "
            f"If {flat.name} never had one, give it as another source in data.mixture."
        )


def index_if_paired(file: Path) -> Path:
    """A tokenized pair goes by its `.idx`, whichever of its files was named."""
    if file.name in (PLAN, UNFINISHED):
        return file.with_name(MANIFEST)
    for suffix in COMPANIONS:
        if file.name.lower().endswith(suffix):
            prefix = file.with_name(file.name[: -len(suffix)] or file.name)
            index = beside(prefix, ".idx")
            if suffix not in (".bin", ".mask") or index.exists():
                return index
            return index if suffix == ".bin" and had_index(prefix) else file
    return file


def had_index(prefix: Path) -> bool:
    """Whether a `.bin` that stands alone is what is left of a pair, and so is not nanoGPT's."""
    is_ours = any(beside(prefix, suffix).exists() for suffix in (NOTE, SUMS, ".mask"))
    return is_ours or prefix.name.lower().endswith(MEGATRON_ENDINGS)
