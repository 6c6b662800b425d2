"""Finds the files of a Hugging Face model or tokenizer, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, errno_of, is_transient

MAIN_FILE = {"tokenizer": "tokenizer.json", "model": "config.json"}
WAYS_TO_NAME = {
    "tokenizer": "bytes, a hub name, a tokenizer.json or its folder",
    "model": "a run folder, a checkpoint, a Hugging Face folder or a hub name",
}


def is_local(name: str) -> bool:
    """Whether it is a path, even one that does not exist."""
    is_spelt_so = name.startswith(("/", ".", "~")) or name.endswith((".json", "/")) or name.count("/") > 1
    return is_spelt_so or Path(name).exists()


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
        return hub_file(name, filename, kind)
    path = Path(name).expanduser()
    if not path.exists():
        raise DataError(f"The {kind} {name} does not exist. Give {WAYS_TO_NAME[kind]}.")
    file = path if path.is_file() and filename == MAIN_FILE[kind] else None
    file = file or (path if path.is_dir() else path.parent) / filename
    return file if file.is_file() else None


def hub_file(repo: str, filename: str, kind: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    def unavailable(reason: str) -> DataError:
        return DataError(f"The {kind} {repo} cannot be loaded: {reason}.")

    try:
        # A copy at hand is used without asking the hub, so that a resume needs no network and sees no new revision.
        cached = try_to_load_from_cache(repo, filename)
        if cached is not None:  # a path, or the knowledge that the hub has no such file
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo, filename))
    except errors.GatedRepoError:
        raise unavailable("it is gated. Accept its terms on huggingface.co and run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such file, folder or hub name. Check the spelling, or log in if it is private"
        raise unavailable(reason) from None
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        # A mirror answers a plain 404 for a missing file, and offline there is only what the cache holds.
        is_absent = status == 404 or (constants.HF_HUB_OFFLINE and "safetensors." not in filename)
        if filename != MAIN_FILE[kind] and is_absent and not is_transient(error):
            return None
        if status:
            answer = f"the hub answered {status}"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            answer = "the hub cannot be reached, and the cache lacks it"
        else:
            answer = f"the download failed ({str(error)[:300]})"
            if type(error) in (RuntimeError, OSError) and not errno_of(error):  # Xet's errors, and a wrong size
                raise unavailable(f"for {filename} {answer}") from ConnectionError(error)
        advice = "" if is_transient(error) else ". Check the name, or give a local folder"
        raise unavailable(f"for {filename} {answer}{advice}") from None
