"""Data sets on the Hugging Face hub: `hf://datasets/ORG/NAME[@REVISION][/PATH][?subset=S&split=T]`."""

import functools
import glob
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from jaxlm.base.errors import DataError, did_you_mean, some
from jaxlm.base.hub_repository import repository
from jaxlm.base.log import warn_once
from jaxlm.base.secrets import HUB_CHOICE
from jaxlm.data.formats.cards import CARD, Subset, subsets_in
from jaxlm.data.formats.splits import PREFERRED, role_of
from jaxlm.data.remote.store import ANSWER_SECONDS, Store, store_of

PREFIX = "hf://datasets/"
# As in HfFileSystem, any other revision with a slash has it as %2F.
PARTS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
SHARDED = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*"  # after data/SPLIT, as `push_to_hub` writes
CHOICES_SHOWN = 12


class HubUrl(NamedTuple):
    repo: str
    revision: str
    path: str
    subset: str | None = None
    split: str | None = None

    @property
    def name(self) -> str:
        """Under which a run records its commit."""
        return f"{PREFIX}{self.repo}@{self.revision}"

    @property
    def has_query(self) -> bool:
        return self.subset is not None or self.split is not None

    def commit(self) -> str:
        """The same from the first call on, unless `pin_commits` names another."""
        pin = repository(self.name)
        pin.commit = commit_at(store_of("hf"), self.repo, pin.commit or self.revision)
        return pin.commit

    def root(self) -> str:
        return f"{PREFIX}{self.repo}@{self.commit()}"


def hub_url(spec: str) -> HubUrl | None:
    """None for any other path."""
    if not f"{spec.lower()}/".startswith(PREFIX):
        return None
    query = HUB_CHOICE.search(spec)
    parts = PARTS.fullmatch(spec[len(PREFIX) : query.start() if query else None])
    if parts is None:
        raise DataError(f"{spec} names no data set. Write {PREFIX}ORG/NAME, with the owner that its page shows.")
    choices = {key: unquote(value) for key, value in re.findall(r"(\w+)=([^&]*)", query[0] if query else "")}
    return HubUrl(parts[1], unquote(parts[2] or "main"), (parts[3] or "").strip("/"), **choices)


def data_set_commits(paths: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Of those paths that lie on the hub, but for the `known` names."""
    return {url.name: url.commit() for url in map(hub_url, paths) if url and url.name not in known}


def without_commit(url: str) -> str:
    """A file is the same at every commit that leaves its content alone."""
    return re.sub(rf"^({PREFIX}[^@]+)@[0-9a-f]{{40}}", r"\1", url)


@functools.cache
def commit_at(store: Store, repo: str, revision: str) -> str:
    from huggingface_hub import HfApi, errors

    api = HfApi(store.fs.endpoint, store.fs.token)

    def look_up() -> str | DataError:
        try:
            return str(api.dataset_info(repo, revision=revision, expand=["sha"], timeout=ANSWER_SECONDS).sha)
        except errors.RevisionNotFoundError:
            refs = api.list_repo_refs(repo, repo_type="dataset")
            names = [ref.name for ref in (*refs.branches, *refs.tags)] + [ref.ref for ref in refs.converts]
            return DataError(f"{PREFIX}{repo} has no revision {revision}.{choices_among(revision, names)}")
        except errors.GatedRepoError:  # which is one of the next, and which the store names
            raise
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            return DataError(
                f"The hub has no data set {repo}. Check the spelling, or if it is private, set HF_TOKEN or run "
                "`hf auth login`."
            )

    found = store.ask(f"{PREFIX}{repo}", look_up)
    if isinstance(found, DataError):
        raise found
    return found


def choices_among(wrong: str, names: Collection[str]) -> str:
    return f"{did_you_mean(wrong, names)} It has {some(names, CHOICES_SHOWN)}."


def read_subsets(url: HubUrl, root: Path) -> dict[str, Subset]:
    """A data set that declares none has one, as in `datasets`."""
    card = (root / CARD).read_bytes() if (root / CARD).is_file() else b""
    try:
        return subsets_in(root, card) or {"default": Subset(True, root, {})}
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise DataError(
            f"The configs in the {CARD} of {PREFIX}{url.repo} cannot be read ({reason}). "
            f"Name its files instead, as in {PREFIX}{url.repo}/FOLDER or with a glob."
        ) from None


def choose_subset(url: HubUrl, root: Path) -> Subset:
    subsets = read_subsets(url, root)
    defaults = [name for name, subset in subsets.items() if subset.is_default] or list(subsets)
    if url.subset is None and len(defaults) > 1:
        raise DataError(
            f"{PREFIX}{url.repo} has {len(subsets)} subsets and no one default: {some(subsets, CHOICES_SHOWN)}. "
            f"Choose one, as in {PREFIX}{url.repo}?subset={defaults[0]}, or give each as a source in data.mixture."
        )
    name = defaults[0] if url.subset is None else url.subset
    if name not in subsets:
        raise DataError(f"{PREFIX}{url.repo} has no subset {name!r}.{choices_among(name, subsets)}")
    subset = subsets[name]
    if subset.patterns:
        return subset
    splits = sorted({re.split(r"-\d{5}-of-", file.name)[0] for file in subset.matches(f"data/*{SHARDED}")})
    return subset._replace(patterns={split: [f"data/{split}{SHARDED}"] for split in splits})


def choose_split(spec: str, named: str | None, splits: Collection[str], held_out: bool) -> str:
    if named is not None:
        if named not in splits:
            raise DataError(f"{spec} has no split {named!r}.{choices_among(named, splits)}")
        return named
    roles = {split: role_of(split) or "train" for split in splits}
    role = next(role for role in PREFERRED[held_out] if role in roles.values())
    candidates = [role] if role in splits else [split for split in splits if roles[split] == role]
    if len(candidates) > 1:
        raise DataError(
            f"{spec} has the splits {some(splits, CHOICES_SHOWN)}. Choose one by adding "
            f"{'&' if HUB_CHOICE.search(spec) else '?'}split={candidates[0]}, or give each as a source."
        )
    if role != PREFERRED[held_out][0]:
        warn_once(f"{spec} has no {PREFERRED[held_out][0]} split, so its {candidates[0]} split is taken.")
    return candidates[0]


def files_of_split(spec: str, subset: Subset, split: str) -> list[Path]:
    """Only the folders that its patterns reach are listed."""
    files = set[Path]()
    for pattern in subset.patterns[split]:
        matches = [match for match in subset.matches(pattern) if match.is_file()]
        if not matches and glob.escape(pattern) == pattern:
            raise DataError(f"The card of {spec} lists {pattern}, which is not there. Name another @REVISION.")
        files.update(matches)
    if not files:
        raise DataError(f"No file of {spec} matches {some(subset.patterns[split])}, which its card gives for {split}.")
    return sorted(files)
