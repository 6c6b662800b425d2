"""Keeps a new run out of folders that hold something else, which its files would replace or hide."""

from pathlib import Path

from jaxlm.base.errors import DataError
from jaxlm.base.paths import is_sweep
from jaxlm.checkpoint.integrity import MANIFEST
from jaxlm.config.schema import Config
from jaxlm.training.parent import check_apart_from_parent


def other_contents(workdir: Path) -> str | None:
    """As a clause."""
    if is_sweep(workdir):
        return "holds a sweep"
    if (workdir / "config.json").exists() and any(workdir.glob("*.safetensors")):
        return "holds a Hugging Face model"
    place = workdir.resolve()
    for folder in (place, *place.parents):
        if (folder / MANIFEST).exists() and (folder / "state").is_dir():
            return f"{'is' if folder == place else f'lies in {folder},'} a checkpoint or an average"
    return None


def check_workdir(config: Config, workdir: Path) -> None:
    """Call it before anything is written there, even a lock."""
    check_apart_from_parent(config, workdir)
    try:
        contents = None if (workdir / "run.json").exists() else other_contents(workdir)
    except OSError:  # the first write names the cause
        return
    if contents:
        raise DataError(f"{workdir} {contents}, and a run needs a folder of its own. Give another --workdir.")
