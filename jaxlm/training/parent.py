"""The checkpoint that `train.branch_from` names. It is only ever read, and the branch begins with its own copy."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import EMA
from jaxlm.base.paths import nearest_path, sync
from jaxlm.checkpoint.finding import find_checkpoint, is_checkpoint
from jaxlm.checkpoint.integrity import (
    Manifest,
    check_digests,
    file_sizes,
    has_optimizer,
    hash_file,
    sync_folders,
    write_manifest,
)
from jaxlm.checkpoint.reading import OpenCheckpoint, Pruned
from jaxlm.checkpoint.run_folder import read_record
from jaxlm.checkpoint.sharing import balanced_shares, work_together
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.cluster.peers import Peers
from jaxlm.config.load import parse_config
from jaxlm.config.schema import CheckpointConfig, Config
from jaxlm.data.formats.builtin import FILE_NAME as BUILTIN
from jaxlm.optim.rates import rate_reached
from jaxlm.training.cooldown import warn_of_replaced_keys
from jaxlm.training.resume_source import is_same_source

log = logging.getLogger("jaxlm")


def run_folder_of(path: Path) -> Path:
    """Of a run, its `checkpoints` or one of those. A checkpoint that was copied elsewhere stands for itself."""
    if path.parent.name == "checkpoints" and (is_checkpoint(path) or (path.parent.parent / "run.json").exists()):
        return path.parent.parent
    return path.parent if path.name == "checkpoints" else path


def holds_branch_of(name: str, workdir: Path) -> bool:
    """A branch may have been moved to where its parent was."""
    with contextlib.suppress(DataError):
        return read_record(workdir)[0].train.branch_from == name
    return False


def check_apart_from_parent(config: Config, workdir: Path) -> None:
    name = config.train.branch_from
    if not name:
        return
    path = Path(name).expanduser().absolute()
    # Any part of the path may be a link, as to checkpoints on a scratch disk.
    folders = {run_folder_of(path).resolve(), run_folder_of(path.resolve())}
    folders |= {(folder / "checkpoints").resolve() for folder in folders}
    places = {} if holds_branch_of(name, workdir) else {"--workdir": workdir}
    mirror = (config.checkpoint.mirror or "://").removeprefix("file://")
    if "://" not in mirror:
        places["checkpoint.mirror"] = Path(mirror).expanduser()
    for key, place in places.items():
        if any(map(place.resolve().is_relative_to, folders)):
            raise ConfigError(
                f"{key} ({place}) lies in the folder of train.branch_from ({name}), which a branch never changes. "
                f"Give a {key} outside it. To take that run itself back to a step, set resume.step in its place."
            )


def names_same_fork(name: str, manifest: Manifest) -> bool:
    """Whether `name` is another way to spell where a branch began, or is that checkpoint after a move."""
    path = Path(name).expanduser()
    if path.resolve() == Path(manifest["config"]["train"]["branch_from"]).expanduser().resolve():
        return True
    fork = manifest["history"]["parent"]
    with contextlib.suppress(DataError, KeyError):
        checkpoint = find_checkpoint(name)
        theirs = checkpoint and checkpoint.manifest
        return bool(theirs and (theirs["history"]["run"], theirs["step"]) == (fork["run"], fork["step"]))
    return False


def check_same_parent(config: Config, manifest: Manifest, holder: object, key: str) -> None:
    """`manifest` is of the run in `holder`, the folder or mirror that `key` names."""
    name = config.train.branch_from
    before = manifest["config"]["train"].get("branch_from")
    if name == before or (name and before and names_same_fork(name, manifest)):
        return
    if not before:
        raise ConfigError(
            f"{holder} holds a run that is no branch, and train.branch_from is {name}. Give the branch its own {key}."
        )
    raise ConfigError(
        f"{holder} holds a branch of {before} from step {manifest['history']['parent']['step']:,}, and "
        f"train.branch_from is now {name}. To resume it, restore that value, even if the parent is gone. For a new "
        f"run, give another {key}."
    )


def open_with_optimizer(name: str, peers: Peers) -> OpenCheckpoint:
    checkpoint = find_checkpoint(name, peers, weights_only=False)
    if checkpoint is None:
        path = Path(name).expanduser()
        fault = "is not a run or a checkpoint." if path.exists() else f"does not exist here.{nearest_path(path)}"
        if path.name == EMA and path.parent.exists() and not path.exists():
            fault = "names a moving average, which has no optimizer state."
        raise DataError(
            f"train.branch_from ({name}) {fault} Name a run's folder, or RUN/checkpoints/STEP. To start from any "
            "other model's weights, set train.init_from in its place."
        )
    if not has_optimizer(checkpoint.manifest):
        raise DataError(
            f"train.branch_from needs the optimizer's state, and {checkpoint.path} holds weights alone, as after "
            "checkpoint.keep_optimizer or jaxlm average. Name another checkpoint, or set train.init_from in its place."
        )
    checkpoint.verify_once()
    return checkpoint


class Parent:
    """Holds the checkpoint's files open, so a parent that still trains may prune them. Every process makes one."""

    def __init__(self, name: str, peers: Peers) -> None:
        self.peers = peers
        self.checkpoint = open_with_optimizer(name, peers)
        self.manifest = self.checkpoint.manifest
        self.path = self.checkpoint.path
        self.step: int = self.manifest["step"]
        self.folder = run_folder_of(self.path.absolute()).resolve()
        self.rate = rate_reached(parse_config(self.manifest["config"]), self.step)

    @property
    def has_builtin(self) -> bool:
        return (self.folder / BUILTIN).is_file()

    @contextlib.contextmanager
    def as_store(self) -> Iterator[CheckpointStore]:
        """A store that holds just this checkpoint, as links in a temporary folder."""
        with self.checkpoint.as_folder() as links, tempfile.TemporaryDirectory(prefix="jaxlm-") as folder:
            store = CheckpointStore(Path(folder), CheckpointConfig(), self.peers)
            store.folder.mkdir()
            store.path(self.step).symlink_to(links)
            yield store

    def copy_to(self, store: CheckpointStore, manifest: Manifest) -> None:
        """Each process copies a share of the files. They count once process 0 has given them `manifest`."""
        peers = self.peers
        files = self.checkpoint.files
        partial = store.partial_path(self.step)
        log.info(f"Copying {self.path} to {store.folder}.")

        def copy(name: str) -> str:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(links / name, partial / name)
            sync(partial / name)
            return hash_file(partial / name, peers.heartbeat)

        def finish() -> None:
            sync_folders(partial)
            write_manifest(partial, manifest)
            sync(partial.rename(store.path(self.step)).parent)

        try:
            with self.checkpoint.as_folder() as links:
                shares = peers.first(lambda: balanced_shares(file_sizes(links, files), peers.count))
                check_digests(partial, work_together(shares[peers.index], copy, peers), files)
            peers.first(finish)
        except OSError as error:
            if self.checkpoint.is_replaced():  # NFS keeps no file open for another host
                raise Pruned(self.path) from error
            raise store.failed(self.step, error) from error
        self.checkpoint.close()  # or the space of a pruned checkpoint would not be freed until this run ends


def open_parent(config: Config, peers: Peers) -> Parent:
    """It refuses the other keys that say where to start, since a branch would ignore them."""
    assert config.train.branch_from
    parent = Parent(config.train.branch_from, peers)
    stored = parent.manifest["config"]
    before = stored["train"]["init_from"]
    now = config.train.init_from
    if now != before and not (before and now and is_same_source(before, now, parent.manifest, peers)):
        raise ConfigError(
            f"train.init_from is {now}, and that of {parent.path} was {before}. A branch takes its "
            f"model and weights from train.branch_from alone. Set train.init_from to {before}."
        )
    if config.resume.step not in (None, stored["resume"]["step"]):
        raise ConfigError(
            f"resume.step ({config.resume.step}) is for a run that has saved. To branch from that step, leave it out, "
            f"and set train.branch_from to {parent.folder}/checkpoints/{config.resume.step}."
        )
    warn_of_replaced_keys(config, parse_config(parent.manifest["asked"]))
    return parent
