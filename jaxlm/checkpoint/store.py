"""A run's checkpoints: written in the background by Orbax, and listed only once they are whole.

`checkpoints/STEP/` holds `state/`, the arrays under names that depend on no layout, and `checkpoint.json`, with the
checksums and what a resume must know. It is written as `STEP.partial/` and renamed last. Every process writes its own
shards; process 0 alone renames and deletes.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxlm.base.errors import DataError, RunError, some
from jaxlm.base.paths import sync
from jaxlm.checkpoint.integrity import (
    OPTIMIZER,
    WEIGHTS,
    Manifest,
    file_sizes,
    hash_file,
    read_manifest,
    steps_in,
    sync_folders,
    without_optimizer,
    write_manifest,
)
from jaxlm.checkpoint.names import EMA, PARAMS, by_stored_name, stored_names, unmatched
from jaxlm.checkpoint.orbax_errors import hide_repeated_failures, reason_for
from jaxlm.checkpoint.retention import kept_steps, may_prune, weights_only_steps
from jaxlm.checkpoint.sharing import balanced_shares, work_together
from jaxlm.checkpoint.stored_weights import stored_shapes, unreadable
from jaxlm.cluster.peers import Peers
from jaxlm.config.schema import CheckpointConfig
from jaxlm.model.params import Params
from jaxlm.optim.state import describe_array, is_random_key

log = logging.getLogger("jaxlm")

Arrays = dict[str, Any]  # by their stored names

# In place of Orbax's 20 minutes for a whole save. The watchdog ends a run whose save makes no progress.
NO_TIME_LIMIT = 365 * 24 * 3600
# Seconds between two looks at a save that the run waits for. They grow, since each lists the shared folder.
FIRST_LOOK = 0.5
RAREST_LOOK = 30.0
BYTES_FOR_A_HEARTBEAT = 32 * 10**9  # of a restore, in which Orbax reports no progress


def in_parts(arrays: Arrays) -> dict[str, Arrays]:
    parts: dict[str, Arrays] = {WEIGHTS: {}, OPTIMIZER: {}}
    for name, array in arrays.items():
        parts[WEIGHTS if name.startswith((PARAMS, EMA)) else OPTIMIZER][name] = array
    return parts


def storable(state: Any) -> Arrays:
    """Orbax refuses an array of no elements, which a user's optimizer may keep."""
    return {name: x for name, x in by_stored_name(state).items() if x.size}


def safe_from_donation(x: jax.Array) -> jax.Array:
    """Orbax copies an array off its device, but only views one that is offloaded, which the next step overwrites."""
    return own_copy(x) if x.sharding.memory_kind == "pinned_host" else x


def own_copy(x: jax.Array) -> jax.Array:
    """Through NumPy: `jnp.copy` compiles, and `may_alias=False` fails across hosts and on a CPU's offloaded output."""
    copies = [jax.device_put(np.array(shard.data), shard.data.sharding) for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, copies)


def checkpointer(peers: Peers, reading_gb: int | None = None) -> ocp.AsyncCheckpointer:
    hide_repeated_failures()
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for part in (WEIGHTS, OPTIMIZER):
        # Weights hardly compress, so compressing them would only take the host's time.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False, restore_concurrent_gb=reading_gb)
        for args in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            handlers.add(part, args, handler)
    options = ocp.AsyncOptions(timeout_secs=NO_TIME_LIMIT, barrier_sync_fn=lambda **_: peers.barrier("orbax"))
    return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers), async_options=options)


def in_groups(arrays: Arrays, most_bytes: int) -> list[Arrays]:
    groups: list[Arrays] = [{}]
    size = 0
    for name, x in arrays.items():
        if size >= most_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = x
        size += x.size * x.dtype.itemsize
    return groups


def bytes_in(folder: Path) -> int:
    """Its files may come and go meanwhile."""
    return sum(sum(file_sizes(Path(parent), files).values()) for parent, _, files in os.walk(folder))


def delete(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:  # NFS keeps a file that a reader on this host has open
        log.warning(f"{folder} cannot be deleted yet ({error.strerror}). It is tried again later.")


def gigabytes_in_flight(arrays: Arrays) -> int:
    """By default Orbax reads up to 96 GB before it places any. It needs room for the largest array."""
    return max(x.size * x.dtype.itemsize for x in arrays.values()) // 10**9 + 1


def as_stored(x: Any) -> jax.ShapeDtypeStruct:
    """Orbax stores a random key as its bits."""
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(x.shape, x.dtype)) if is_random_key(x) else x


def fill_in(arrays: Arrays, wanted: Arrays, state_around: Callable[[Params], Any]) -> Arrays:
    """The rest of the wanted arrays, as a run that began with these weights would have them."""
    shardings = {name: x.sharding for name, x in wanted.items() if name not in arrays}

    def first_values(params: Params) -> Arrays:
        fresh = by_stored_name(state_around(params))
        return {name: fresh[name] for name in shardings}

    params = {name.removeprefix(PARAMS): x for name, x in arrays.items() if name.startswith(PARAMS)}
    return jax.jit(first_values, out_shardings=shardings)(params)


def as_state(arrays: Arrays, abstract_state: Any) -> Any:
    """Leaves that share a stored name each get a buffer of their own, which the step can then donate."""
    leaves = []
    used = set()
    for name in stored_names(abstract_state):
        leaves.append(own_copy(arrays[name]) if name in used else arrays[name])
        used.add(name)
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


class CheckpointStore:
    def __init__(self, workdir: Path, config: CheckpointConfig, peers: Peers | None = None) -> None:
        self.folder = workdir.resolve() / "checkpoints"
        self.config = config
        self.peers = peers or Peers()
        self.orbax = checkpointer(self.peers)
        self.background = concurrent.futures.ThreadPoolExecutor(1)
        self.saving: tuple[int, concurrent.futures.Future[None]] | None = None
        self.chunks_hashed = 0
        self.changing = threading.RLock()  # held to rename or delete
        self.in_use: int | None = None  # retention leaves this step alone
        self.on_change: Callable[[], None] = lambda: None

    def steps(self) -> list[int]:
        return steps_in(self.folder)

    def path(self, step: int) -> Path:
        return self.folder / str(step)

    def partial_path(self, step: int) -> Path:
        return self.folder / f"{step}.partial"

    def stored_shapes(self, step: int) -> dict[str, jax.ShapeDtypeStruct]:
        try:
            return stored_shapes(self.path(step), WEIGHTS) | stored_shapes(self.path(step), OPTIMIZER)
        except Exception as error:  # Orbax passes on whatever its storage layer raises
            raise unreadable(self.path(step), error) from error

    def differences(self, step: int, abstract_state: Any) -> list[str]:
        """In words, each array that only the checkpoint or only the state has, or that has another shape or type.

        Freezing or unfreezing a weight is no difference: `restore` drops its optimizer state, or starts it afresh.
        The same holds for a moving average that is turned off or on.
        """
        stored = self.stored_shapes(step)
        wanted = storable(abstract_state)
        found = [f"{name} is not in the checkpoint" for name in unmatched(wanted, stored)]
        found += [f"{name} is only in the checkpoint" for name in unmatched(stored, wanted)]
        for name in sorted(wanted.keys() & stored.keys()):
            before = describe_array(stored[name])
            now = describe_array(as_stored(wanted[name]))
            if before != now:
                found.append(f"{name} is {before} in the checkpoint, and {now} now")
        return found

    def restore(self, step: int, abstract_state: Any, state_around: Callable[[Params], Any] | None = None) -> Any:
        """Reads each array straight into the sharding that `abstract_state` gives it. Verify the checkpoint first.

        `state_around(params)` is the state before the first step. A weight that was frozen when the checkpoint was
        saved takes its optimizer state from there.
        """
        differences = self.differences(step, abstract_state)
        if differences:
            raise DataError(f"The checkpoint {self.path(step)} does not fit this run: {some(differences, most=3)}.")
        wanted = by_stored_name(abstract_state)
        stored = self.stored_shapes(step)
        arrays: Arrays = {}
        for group in in_groups({name: x for name, x in wanted.items() if name in stored}, BYTES_FOR_A_HEARTBEAT):
            arrays |= self.read(step, group)
            self.peers.heartbeat()
        if len(arrays) < len(wanted):
            assert state_around, f"the checkpoint lacks {some(wanted.keys() - arrays.keys())}"
            arrays |= fill_in(arrays, wanted, state_around)
        return as_state(arrays, abstract_state)

    def read(self, step: int, wanted: Arrays) -> Arrays:
        requests = {
            part: ocp.args.PyTreeRestore(
                arrays, restore_args=ocp.checkpoint_utils.construct_restore_args(arrays), partial_restore=True
            )
            for part, arrays in in_parts(wanted).items()
            if arrays
        }
        try:
            self.orbax.wait_until_finished()
            reader = checkpointer(self.peers, gigabytes_in_flight(wanted))
            parts = reader.restore(self.path(step) / "state", ocp.args.Composite(**requests))
        except Exception as error:
            raise unreadable(self.path(step), error) from error
        return {name: x for part in requests for name, x in parts[part].items()}

    def discard_partial(self) -> None:
        for path in self.folder.glob("*.partial"):
            log.warning(f"Discarding {path}: the run ended while it was being written or deleted.")
            delete(path)

    def set_aside(self, step: int, why: str) -> Path:
        """Out of the run's way, and not deleted."""
        names = (self.folder / f"{step}.{why}{f'-{i}' * (i > 1)}" for i in itertools.count(1))
        with self.changing:
            return self.path(step).rename(next(name for name in names if not name.exists()))

    def save(self, step: int, state: Any, manifest: Manifest) -> None:
        """Returns once the arrays are on the host, when the step may reuse their memory."""
        self.wait()
        partial = self.partial_path(step)
        try:
            self.peers.first(lambda: partial.mkdir(parents=True))
            kept = in_parts(jax.tree.map(safe_from_donation, storable(state)))
            parts = {part: ocp.args.PyTreeSave(arrays) for part, arrays in kept.items()}
            self.orbax.save(partial / "state", ocp.args.Composite(**parts))
        except Exception as error:
            raise self.failed(step, error) from error
        self.saving = step, self.background.submit(self.finish, step, partial, manifest)

    def finish(self, step: int, partial: Path, manifest: Manifest) -> None:
        def note_progress() -> None:
            self.chunks_hashed += 1

        def make_durable(name: str) -> str:
            sync(partial / name)
            return hash_file(partial / name, note_progress)

        self.orbax.wait_until_finished()
        self.peers.barrier(channel="save")
        sizes = file_sizes(partial, sync_folders(partial)) if self.peers.is_first else {}
        shares = self.peers.all_gather(balanced_shares(sizes, self.peers.count) if sizes else None, "save")[0]
        files = work_together(shares[self.peers.index], make_durable, self.peers, "save")
        if self.peers.is_first:
            write_manifest(partial, {"step": step, **manifest, "files": files})
            partial.rename(self.path(step))
            sync(self.folder)
            if may_prune(manifest):
                self.prune(manifest)
            self.on_change()

    def prune(self, newest: Manifest) -> None:
        with self.changing:
            kept = kept_steps(self.config, self.steps(), newest)
            for step in set(self.steps()) - {*kept, self.in_use}:
                delete(self.path(step).rename(self.partial_path(step)))  # never listed half gone
            for step in set(weights_only_steps(self.config, kept)) - {self.in_use}:
                self.drop_optimizer(self.path(step))

    @staticmethod
    def drop_optimizer(checkpoint: Path) -> None:
        if (checkpoint / "state" / OPTIMIZER).exists():
            try:
                manifest = read_manifest(checkpoint)
            except DataError as error:
                return log.warning(error)
            write_manifest(checkpoint, without_optimizer(manifest))
            delete(checkpoint / "state" / OPTIMIZER)

    def wait(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        if not self.saving:
            return
        step, future = self.saving
        self.saving = None
        self.watch(step, future)
        error = future.exception()
        if error:
            raise self.failed(step, error) from error

    def watch(self, step: int, save: concurrent.futures.Future[None]) -> None:
        """Returns when the save has ended. Sends heartbeats while its files grow, or are hashed."""
        began = time.monotonic()
        pause = FIRST_LOOK
        seen = (0, self.chunks_hashed)
        while concurrent.futures.wait([save], pause).not_done:
            written = bytes_in(self.partial_path(step)) if self.peers.is_first else 0  # it sees every host's
            if (written, self.chunks_hashed) != seen:
                seen = (written, self.chunks_hashed)
                self.peers.heartbeat()
            pause = min(FIRST_LOOK + (time.monotonic() - began) / 20, RAREST_LOOK)

    def check(self) -> None:
        if self.saving and self.saving[1].done():
            self.wait()

    def failed(self, step: int, error: BaseException) -> RunError:
        # Orbax's threads may still be writing there, and other hosts, which would then fail with a false cause. The
        # next start discards what is left.
        if self.peers.count == 1:
            shutil.rmtree(self.partial_path(step), ignore_errors=True)
        whole = []
        with contextlib.suppress(OSError):
            whole = self.steps()
        return RunError(
            f"The checkpoint of step {step} could not be saved in {self.folder}: {reason_for(error)}.\n"
            + (f"That of step {whole[-1]} is whole. " if whole else "")
            + "Make room or mend the storage, then run the same command again."
        )
