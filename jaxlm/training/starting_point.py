"""Where a start of a run begins: at its own newest checkpoint, at its parent's, or at none."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.integrity import Damaged, Manifest
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.config.schema import Config
from jaxlm.training.branch import Branch
from jaxlm.training.cooldown import with_cooldown
from jaxlm.training.parent import Parent, check_same_parent, open_parent
from jaxlm.training.resume import Changes


class StartingPoint(NamedTuple):
    checkpoint: Manifest | None
    path: Path | None  # of that checkpoint
    data_folder: Path  # the run folder that holds the text of `builtin`, or is to
    parent: Parent | None = None  # only until a branch has its own copy of the checkpoint

    def with_cooldown(self, config: Config) -> Config:
        if self.parent:
            return with_cooldown(config, self.parent.step, self.parent.rate)
        fork = self.checkpoint and self.checkpoint["history"].get("parent")
        return with_cooldown(config, fork["step"], fork["lr"]) if fork else config

    def changes(self, config: Config, workdir: Path, saved: Sequence[int]) -> Changes | None:
        if self.parent:
            return Branch(self.parent, config)
        return Changes(self.checkpoint, config, workdir, saved) if self.checkpoint else None


def find_starting_point(config: Config, workdir: Path, recovery: Recovery) -> StartingPoint:
    if config.train.branch_from and not recovery.has_saved():
        parent = open_parent(config, recovery.peers)
        check_own_mirror(config, parent)
        return StartingPoint(parent.manifest, parent.path, parent.folder if parent.has_builtin else workdir, parent)
    if config.train.branch_from:
        recovery.peers.first(lambda: check_mirrored_run(config, recovery))
    checkpoint = recovery.starting_point(config.resume.step)
    if checkpoint is None:
        return StartingPoint(None, None, workdir)
    check_same_parent(config, checkpoint, workdir, "--workdir")
    return StartingPoint(checkpoint, recovery.store.path(checkpoint["step"]), workdir)


def check_own_mirror(config: Config, parent: Parent) -> None:
    mirror = config.checkpoint.mirror
    if mirror and mirror.rstrip("/") == (parent.manifest["config"]["checkpoint"]["mirror"] or "").rstrip("/"):
        raise ConfigError(f"checkpoint.mirror ({mirror}) is the parent's. Give the branch its own, or set it to None.")


def check_mirrored_run(config: Config, recovery: Recovery) -> None:
    """Before an empty folder fetches it. A branch that has its parent's config file has its mirror too."""
    if recovery.mirror and recovery.mirrored and not recovery.store.steps():
        with contextlib.suppress(Damaged):
            manifest = recovery.mirror.manifest(max(recovery.mirrored))
            check_same_parent(config, manifest, f"The mirror {recovery.mirror.url}", "checkpoint.mirror")
