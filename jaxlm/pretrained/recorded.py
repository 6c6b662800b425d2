"""How a run notes a model that its frozen arrays come from, and finds that very model again."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, is_transient
from jaxlm.base.hub import EMA, at_commit, commit_of, is_local
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.merged import digest_of
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.cluster.peers import Peers

FORMAT = 1
LINKS_FOLDER = "frozen"
Record = Mapping[str, Any]


def lasting_name(saved: SavedModel) -> str:
    """One that means the same from any folder, and after the hub's model has moved on."""
    if is_local(saved.name):
        return str(Path(saved.name).expanduser().resolve())
    return at_commit(saved.name, commit_of(saved.name, "model"))


def record_of(name: str, digest: str, workdir: Path) -> Record:
    from_run = os.path.relpath(name, workdir.resolve()) if is_local(name) else None  # for when both have moved
    return {"format": FORMAT, "name": name, "from_run": from_run, "digest": digest}


def names_of(record: Record, workdir: Path) -> list[str]:
    if record["format"] > FORMAT:
        raise DataError(f"{workdir} notes its frozen weights in the format of a later jaxlm. Upgrade jaxlm.")
    moved = [os.path.normpath(workdir.resolve() / record["from_run"])] if record["from_run"] else []
    return list(dict.fromkeys([record["name"], *moved]))


def linked_folder(record: Record, workdir: Path) -> Path:
    """Where the run has its own links to the model's files, if that is a checkpoint."""
    return workdir.resolve() / LINKS_FOLDER / record["digest"][:16]


def linked_name(record: Record, workdir: Path) -> str:
    folder = linked_folder(record, workdir)
    return str(folder / EMA if Path(record["name"]).name == EMA else folder)


def find_again(
    names: list[str],
    digest: str,
    role: str,
    open_model: Callable[[str], SavedModel],
    peers: Peers | None = None,
    linked: str | None = None,
) -> SavedModel:
    """The first that still has these weights, or else `linked`. `role` is a clause, such as "the base of runs/lora"."""
    faults: list[str] = []
    for name in filter(None, (*names, linked)):
        try:
            saved = open_model(name)
            if digest_of(saved, peers) == digest:
                if name == linked and faults:
                    warn_once(f"{names[0]} was {role}, and {faults[0]} The run's own links stand in for it: {name}.")
                return saved
            faults.append("it has changed since: it holds other weights.")
        except DataError as error:
            if is_transient(error):
                raise
            faults.append(f"it cannot be opened. {error}")
    raise DataError(
        f"{names[0]} was {role}, and {faults[0]} Put the model back there, or make that name a link to where it is now."
    )
