"""A repository on the Hugging Face hub, `NAME` or `NAME@REVISION`, all of whose files come from one commit."""

import functools
from pathlib import Path
from urllib.parse import quote

from jaxlm.base.errors import DataError, errno_of, is_transient
from jaxlm.base.log import warn_once
from jaxlm.base.paths import cache_folder, nearest_path, recall, remember

MAIN_FILE = {"tokenizer": "tokenizer.json", "model": "config.json", "adapter": "adapter_config.json"}


class Repository:
    """The first file settles the commit. A cached copy is used without asking the hub, so a resume needs no network."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.repo, _, revision = name.partition("@")
        self.revision = revision or "main"
        self.commit: str | None = None
        self.has_answered = False
        self.is_out_of_reach = False

    def file(self, filename: str, kind: str) -> Path | None:
        """None if that commit has no such file."""
        if self.commit is None and filename != MAIN_FILE[kind]:
            self.file(MAIN_FILE[kind], kind)
        try:
            file = self.fetch(filename, kind)
        except Exception as error:  # the hub's, its HTTP client's or the disk's
            if self.may_go_without(filename, kind, error):
                return None
            is_xets = type(error) in (RuntimeError, OSError) and not errno_of(error)  # or a wrong size
            reason = self.reason(filename, error)
            hint = "" if self.commit else nearest_path(Path(self.name))  # it may be a mistyped path
            raise DataError(f"The {kind} {self.name} cannot be loaded: {reason}.{hint}") from (
                ConnectionError(error) if is_xets else None
            )
        if file and self.commit is None:
            self.commit = file.parents[filename.count("/")].name  # the cache keeps it in snapshots/COMMIT/
        return file

    def cached(self, filename: str) -> object:
        """A path, the knowledge that the hub has no such file, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repo, filename, revision=self.commit or self.revision)

    def absence_memo(self, filename: str) -> Path:
        """The hub's own cache does not note the plain 404 of a mirror."""
        return cache_folder() / "absent" / quote(f"{self.repo}@{self.commit}/{filename}", safe="")

    def fetch(self, filename: str, kind: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        cached = self.cached(filename)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None or recall(self.absence_memo(filename)):
            return None
        try:
            # The client tries for half a minute, which is spent only once on the files that may be absent.
            offline = self.is_out_of_reach and self.is_optional(filename, kind)
            file = hf_hub_download(self.repo, filename, revision=self.commit or self.revision, local_files_only=offline)
        except errors.RemoteEntryNotFoundError:
            return None
        self.has_answered = True
        return Path(file)

    def is_optional(self, filename: str, kind: str) -> bool:
        if filename == "model.safetensors":
            return isinstance(self.cached("model.safetensors.index.json"), str)
        return filename != MAIN_FILE[kind] and "safetensors" not in filename

    def may_go_without(self, filename: str, kind: str, error: Exception) -> bool:
        from huggingface_hub import constants, errors

        if filename == MAIN_FILE[kind] or isinstance(error, errors.RevisionNotFoundError):
            return False
        if status_of(error) == 404:
            remember(self.absence_memo(filename), b"404")
            return True
        if self.has_answered and not constants.HF_HUB_OFFLINE:  # it will be back, and may well have the file
            return False
        is_offline = isinstance(error, errors.LocalEntryNotFoundError) and not status_of(error)
        if not (is_offline and self.is_optional(filename, kind)):
            return False
        self.is_out_of_reach = True
        warn_once(
            f"The hub is out of reach and the cache has no {filename} of {self.name}, so it is taken to have none."
        )
        return True

    def reason(self, filename: str, error: Exception) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Accept its terms on huggingface.co and run `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"it has no revision {self.commit or self.revision}. "
                f"Name a branch, a tag or a commit, as in {self.repo}@REVISION"
            )
        # A mirror or a proxy refuses a name that it does not know with a bare status.
        is_refused = self.commit is None and status_of(error) in (401, 403, 404)
        if is_refused or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "there is no such file, folder or hub name. Check the spelling, or log in if it is private"
        if status_of(error):
            answer = f"the hub answered {status_of(error)}"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            answer = "the hub cannot be reached, and the cache lacks it"
        else:
            return f"for {filename} the download failed ({str(error)[:300]})"
        advice = "" if is_transient(error) else ". Check the name, or give a local folder"
        no_path = "" if self.commit else "there is no such file or folder, and "
        return f"{no_path}for {filename} {answer}{advice}"


def status_of(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


@functools.cache
def repository(name: str) -> Repository:
    return Repository(name)
