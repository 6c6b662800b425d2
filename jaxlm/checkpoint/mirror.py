"""A copy of a run in object storage, laid out as its folder is.

A store has no rename, so a checkpoint counts there once its `checkpoint.json` exists: that is uploaded last, and
deleted first.
"""

import concurrent.futures
import contextlib
import errno
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.base.errors import ConfigError, RunError
from jaxlm.base.paths import sync
from jaxlm.base.threads import in_background
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import (
    MANIFEST,
    Damaged,
    Digest,
    Manifest,
    hash_file,
    is_optimizers,
    parse_manifest,
    read_manifest,
    without_optimizer,
)
from jaxlm.checkpoint.remote import Remote
from jaxlm.checkpoint.retention import kept_steps, may_prune, weights_only_steps
from jaxlm.checkpoint.run_folder import TOKENIZER_FOLDER
from jaxlm.checkpoint.sharing import balanced_shares, work_together
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.checkpoint.upload import Uploader

RUN_FILES = (
    *("run.json", "config.json", "metrics.jsonl", "time.json", "builtin.jsonl"),
    *(f"{TOKENIZER_FOLDER}/{name}" for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")),
)
FIRST_PAUSE = 1.0  # seconds between tries
LONGEST_PAUSE = 60.0
LAST_TRIES = 3  # at a run's end
GRACE_SECONDS = 5.0  # for the last upload of a run that must go. Slurm's KillWait is 30 s, for the save too.
LOOK_SECONDS = 0.5

log = logging.getLogger("jaxlm")


class LastUpload(NamedTuple):
    is_cut_short: bool
    failure: str | None  # of the latest try


def folder_of(step: int) -> str:
    return f"checkpoints/{step}"


class Mirror:
    """Every process has one, and moves a share of the bytes. Process 0 alone decides what it holds."""

    def __init__(self, url: str, store: CheckpointStore, history: Callable[[], History]) -> None:
        self.url = url
        self.store = store
        self.peers = store.peers
        self.workdir = store.folder.parent
        self.history = history
        self.remote = Remote(url, self.peers.index)
        if self.remote.is_folder and Path(self.remote.root).resolve() == self.workdir:
            raise ConfigError(f"checkpoint.mirror ({url}) is the run folder itself. Give another place.")
        self.uploader = Uploader(self.remote, self.workdir, self.peers)
        self.sent: dict[str, object] = {}  # for each file and checkpoint, the version that is there
        self.wanted = threading.Event()
        self.closing = threading.Event()
        work = self.keep_up if self.peers.is_first else self.uploader.help_out
        self.thread = threading.Thread(target=work, daemon=True)
        self.failure: str | None = None

    def manifests(self, patience: float | None = None) -> dict[int, Manifest | None]:
        """By rising step, for each finished upload. None stands for a damaged one.

        It fails if an answer takes more than `patience` seconds.
        """

        def answer(ask: Callable[..., Any], *names: str) -> Any:
            asked = in_background(lambda: ask(*names))
            if concurrent.futures.wait([asked], patience).not_done:
                raise TimeoutError(f"no answer in {patience:g} s")
            return asked.result()

        manifests: dict[int, Manifest | None] = {}
        with self.remote.named_failures():
            steps = answer(self.remote.steps)
            texts = {step: answer(self.remote.read, f"{folder_of(step)}/{MANIFEST}") for step in steps}
        for step, text in texts.items():
            if text is not None:
                manifests[step] = None
                with contextlib.suppress(Damaged):
                    manifests[step] = parse_manifest(text, f"{self.url}/{folder_of(step)}")
        return manifests

    def another_run_message(self) -> str:
        return f"The mirror {self.url} holds another run than {self.workdir}. Give each its own."

    def check_is_behind(self) -> None:
        """Before anything is written. It may have been down at the start, or been filled since."""
        newest = max(self.store.steps(), default=-1)  # read first: a rollback changes the history, then the steps
        for step, manifest in reversed(self.manifests().items()):
            if manifest and manifest["history"]["run"] != self.history().run:
                raise RunError(self.another_run_message())
            if manifest and step > newest and not self.history().has_abandoned(manifest):
                raise RunError(
                    f"The mirror {self.url} is ahead, at step {step:,}, and is left as it is. Restart the run to go "
                    "on from there."
                )

    def manifest(self, step: int) -> Manifest:
        with self.remote.named_failures():
            text = self.remote.read(f"{folder_of(step)}/{MANIFEST}")
        return parse_manifest(text or b"", f"{self.url}/{folder_of(step)}")

    def download(self, step: int, files: Mapping[str, str], folder: Path) -> dict[str, Digest]:
        """Every process fetches and hashes an equal share of the bytes. `files` has the digests that are expected."""

        def shares() -> list[list[str]]:
            with self.remote.named_failures():
                sizes = self.remote.sizes(folder_of(step))
            return balanced_shares({name: sizes.get(name, 0) for name in files}, self.peers.count)

        def fetch(name: str) -> Digest:
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            with self.remote.named_failures():
                try:
                    self.remote.download(f"{folder_of(step)}/{name}", file, self.peers.heartbeat)
                except FileNotFoundError:
                    return errno.ENOENT
            sync(file)
            return hash_file(file, self.peers.heartbeat)

        def try_to_fetch(name: str) -> Digest:
            with contextlib.suppress(RunError):
                return fetch(name)
            return errno.EIO

        log.info(f"Fetching the checkpoint of step {step:,} from {self.url}.")
        share = self.peers.first(shares)[self.peers.index]
        found = work_together(share, fetch if self.peers.is_first else try_to_fetch, self.peers)
        # Process 0 has the last word, since it may be the only one with the keys or the mount.
        again = [name for name in files if found[name] != files[name]] if self.peers.is_first else []
        return found | work_together(again, fetch, self.peers)

    def download_run_files(self, replace: bool) -> None:
        with self.remote.named_failures():
            for name in RUN_FILES:
                file = self.workdir / name
                if (replace or not file.exists()) and self.remote.size(name) is not None:
                    file.parent.mkdir(exist_ok=True)
                    partial = file.with_name(f".{file.name}.fetched")
                    self.remote.download(name, partial, self.peers.heartbeat)
                    sync(partial)
                    partial.replace(file)

    def upload_run_files(self) -> None:
        with self.remote.named_failures():
            for name in RUN_FILES:
                file = self.workdir / name
                if not file.exists():
                    continue
                stamp = file.stat().st_mtime_ns
                if self.sent.get(name) != stamp:
                    self.remote.stream(name, file)
                    self.sent[name] = stamp

    def upload(self, step: int, manifest: Manifest) -> None:
        try:
            there = self.manifest(step)
        except Damaged:
            there = {"files": {}}
        if not manifest["files"].items() <= there["files"].items():
            self.uploader.send_files(folder_of(step), manifest["files"])
            self.put_manifest(step, manifest)
        elif there != manifest:
            self.put_manifest(step, manifest, unlisted=there["files"].keys() - manifest["files"].keys())

    def put_manifest(self, step: int, manifest: Manifest, unlisted: Iterable[str] = ()) -> None:
        self.remote.write(f"{folder_of(step)}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        for name in unlisted:
            self.remote.delete(f"{folder_of(step)}/{name}")

    def bring_up_to_date(self) -> None:
        """The newest first. Nothing is deleted there until that one is whole."""
        self.check_is_behind()
        self.upload_run_files()
        newest = None
        for step in reversed(self.store.steps()):
            with self.store.changing:
                try:
                    manifest = read_manifest(self.store.path(step))
                    self.store.in_use = step
                except Damaged:  # or deleted since
                    continue
            try:
                if self.sent.get(str(step)) != manifest["checksum"]:
                    self.upload(step, manifest)
                    self.sent[str(step)] = manifest["checksum"]
            finally:
                self.store.in_use = None
            newest = newest or manifest
        if newest:
            self.prune(newest)

    def prune(self, newest: Manifest) -> None:
        """By the run's own rule, since an empty disk gets only the newest back."""
        manifests = self.manifests()
        history = self.history()
        steps = [
            s
            for s, manifest in manifests.items()
            if not (history.has_abandoned(manifest) if manifest else s > newest["step"])
        ]
        known = newest | {"history": newest["history"] | {"pinned": history.pinned}}  # the config may be newer
        kept = kept_steps(self.store.config, steps, known) if may_prune(newest) else steps
        for step in set(self.remote.steps()) - set(kept):
            self.sent.pop(str(step), None)
            self.remote.delete_checkpoint(folder_of(step))
        if not may_prune(newest):
            return
        for step in set(weights_only_steps(self.store.config, kept)) - set(self.store.steps()):
            with contextlib.suppress(Damaged):
                manifest = self.manifest(step)
                if unlisted := set(filter(is_optimizers, manifest["files"])):
                    self.put_manifest(step, without_optimizer(manifest), unlisted)

    def keep_up(self) -> None:
        pause = FIRST_PAUSE
        last_tries = 0
        while self.wanted.wait() and last_tries < LAST_TRIES and not self.remote.closed.is_set():
            self.wanted.clear()
            is_last = self.closing.is_set()
            try:
                with self.remote.named_failures():
                    self.bring_up_to_date()
            except RunError as error:
                if self.remote.closed.is_set():
                    return
                if not self.failure:
                    log.warning(f"{error} The run's own checkpoints are whole, and the upload will be tried again.")
                self.failure = str(error)
                last_tries = last_tries + is_last
                time.sleep(FIRST_PAUSE) if is_last else self.closing.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
                self.wanted.set()
                continue
            if self.failure and not self.remote.closed.is_set():
                log.info(f"The mirror {self.url} is up to date again.")
            self.failure = None
            pause = FIRST_PAUSE
            if is_last:
                return

    def start(self) -> None:
        self.store.on_change = self.wanted.set
        self.thread.start()
        self.wanted.set()

    def finish(self, must_go: Callable[[], bool]) -> LastUpload:
        """Waits for the last upload, but only for a few seconds in all once any process `must_go`. All call it."""
        self.closing.set()
        self.wanted.set()
        deadline = time.monotonic() + GRACE_SECONDS
        chunks_seen = self.remote.chunks_sent
        while True:
            if self.peers.is_first and self.thread.is_alive():
                self.thread.join(LOOK_SECONDS)
            if chunks_seen != self.remote.chunks_sent:
                chunks_seen = self.remote.chunks_sent
                self.peers.heartbeat()
            is_late = must_go() and time.monotonic() > deadline
            reports = self.peers.all_gather([is_late, self.thread.is_alive(), self.failure])
            _, is_uploading, failure = reports[0]
            if not is_uploading or any(is_late for is_late, _, _ in reports):
                return LastUpload(is_cut_short=is_uploading, failure=failure)

    def close(self) -> None:
        """Leaves the upload where it is, and waits for nothing. The next start goes on from there."""
        self.remote.closed.set()
        self.closing.set()
        self.wanted.set()
        self.uploader.withdraw_shares()
