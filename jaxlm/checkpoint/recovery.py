"""Finds the checkpoint to go on from: the newest that is whole, here or in the mirror."""

import contextlib
import logging
import shutil
from collections.abc import Iterable, Iterator

from jaxlm.base.errors import ConfigError, DataError, RunError, either
from jaxlm.base.paths import sync
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import (
    Damaged,
    Manifest,
    check_digests,
    has_optimizer,
    read_manifest,
    sync_folders,
    verify_checkpoint,
    write_manifest,
)
from jaxlm.checkpoint.mirror import Mirror
from jaxlm.checkpoint.store import CheckpointStore

# Seconds for each answer of the mirror. A rollback waits less, since a signal is not heard meanwhile.
PATIENCE_AT_START = 60.0
PATIENCE_IN_ROLLBACK = 10.0

log = logging.getLogger("jaxlm")


def warn_of_damage(step: int, error: Damaged) -> None:
    log.warning(f"The mirror's checkpoint of step {step:,} is damaged: {error.fault}.")


class Recovery:
    """Every process makes the same calls. `damaged` gathers what was found so, by step."""

    def __init__(self, store: CheckpointStore, mirror: Mirror | None, is_running: bool = False) -> None:
        self.store = store
        self.peers = store.peers
        self.mirror = mirror
        self.damaged: dict[int, str] = {}
        self.mirrored, self.returns = self.peers.first(lambda: self.survey(is_running))

    def own_manifests(self) -> Iterator[Manifest]:
        for step in self.store.steps():
            with contextlib.suppress(Damaged):
                yield read_manifest(self.store.path(step))

    def mirror_manifests(self, is_running: bool) -> dict[int, Manifest | None]:
        patience = PATIENCE_IN_ROLLBACK if is_running else PATIENCE_AT_START
        try:
            return self.mirror.manifests(patience) if self.mirror else {}
        except RunError as error:
            if not (is_running or self.store.steps()):
                raise RunError(
                    f"{error} It may hold this run, so nothing is started. Mend that, and try again."
                ) from None
            log.warning(f"{error} Going on from the checkpoints in {self.store.folder}.")
            return {}

    def survey(self, is_running: bool) -> tuple[list[int], list[list[int]]]:
        """The mirror's steps that the run has not abandoned, and the fullest record of its going back."""
        theirs = self.mirror_manifests(is_running)
        manifests = (*self.own_manifests(), *theirs.values())
        histories = [History(**manifest["history"]) for manifest in manifests if manifest and "history" in manifest]
        histories += [self.mirror.history()] if self.mirror and is_running else []
        if self.mirror and theirs and len({history.run for history in histories}) > 1:
            if not is_running:  # later, the uploads warn of it
                raise ConfigError(self.mirror.another_run_message())
            theirs = {}
        latest = max(histories, key=lambda history: len(history.returns), default=History(""))
        steps = [step for step, manifest in theirs.items() if not (manifest and latest.has_abandoned(manifest))]
        return steps, latest.returns

    def steps(self) -> list[int]:
        """The newest first."""
        return sorted({*self.peers.first(self.store.steps), *self.mirrored}, reverse=True)

    def verified_manifest(self, step: int) -> Manifest | None:
        """The manifest of that step's checkpoint, once it is here and verified."""
        if step in self.peers.first(self.store.steps):
            try:
                return verify_checkpoint(self.store.path(step), self.peers)
            except Damaged as error:
                self.damaged[step] = error.fault
        return self.fetch(step) if step in self.mirrored else None

    def fetch(self, step: int) -> Manifest | None:
        """None if the mirror's copy is damaged."""
        assert self.mirror
        partial = self.store.partial_path(step)
        manifest = self.peers.first(lambda: self.begin_fetch(step))
        if manifest is None:
            return None
        try:
            check_digests(partial, self.mirror.download(step, manifest["files"], partial), manifest["files"])
        except Damaged as error:
            warn_of_damage(step, error)
            self.peers.first(lambda: shutil.rmtree(partial, ignore_errors=True))
            return None
        self.peers.first(lambda: self.end_fetch(step, manifest))
        return manifest

    def begin_fetch(self, step: int) -> Manifest | None:
        assert self.mirror
        shutil.rmtree(self.store.partial_path(step), ignore_errors=True)
        try:
            return self.mirror.manifest(step)
        except Damaged as error:
            warn_of_damage(step, error)
            return None

    def end_fetch(self, step: int, manifest: Manifest) -> None:
        assert self.mirror
        partial = self.store.partial_path(step)
        sync_folders(partial)
        write_manifest(partial, manifest)
        self.mirror.download_run_files(replace=step > max(self.store.steps(), default=-1))
        if step in self.store.steps():
            self.store.set_aside(step, "damaged")
        sync(partial.rename(self.store.path(step)).parent)

    def newest_whole(self, steps: Iterable[int]) -> Manifest | None:
        manifests = (self.verified_manifest(step) for step in steps)
        return next((manifest for manifest in manifests if manifest and has_optimizer(manifest)), None)

    def has_saved(self) -> bool:
        return bool(self.steps()) or self.peers.first(lambda: any(self.store.folder.glob("*.damaged*")))

    def starting_point(self, chosen: int | None) -> Manifest | None:
        """None only for a run that has never saved."""
        if chosen is None and not self.has_saved():
            return None
        steps = self.steps()
        folder = self.store.folder
        manifest = self.newest_whole(steps)
        # A checkpoint that was saved under the same resume.step comes from having gone back there already.
        if chosen is not None and not (manifest and manifest["config"]["resume"]["step"] == chosen):
            if chosen not in steps:
                raise ConfigError(
                    f"resume.step is {chosen}, and {folder} has {either(steps[::-1] or ['no checkpoint'])}."
                )
            manifest = self.newest_whole([chosen])
            steps = [chosen]
        if manifest is None:
            faults = (
                f"{step}: {self.damaged.get(step, 'it has no optimizer state, or no whole copy')}" for step in steps[:5]
            )
            raise DataError(
                f"No checkpoint in {folder} can be resumed ({'; '.join(faults) or 'all are set aside as damaged'}). "
                "Nothing was changed. Restore one from a copy, or give another --workdir to start afresh; "
                "train.init_from can take any whose weights are whole."
            )
        return manifest

    def clear_after(self, step: int) -> None:
        """Process 0 sets aside the later checkpoints, the newest first, so that a crash leaves a true history."""
        for later in (each for each in reversed(self.store.steps()) if each > step):
            place = self.store.set_aside(later, "damaged" if later in self.damaged else "abandoned")
            log.warning(f"The checkpoint of step {later:,} is set aside as {place}.")
