"""A run's checkpoints: written in the background by Orbax, and listed only once they are whole.

`checkpoints/STEP/` holds `state/`, the arrays under names that depend on no layout, and `checkpoint.json`, with the
format's version and what a resume must know. It is written as `STEP.partial/` and renamed last.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxlm.config.errors import DataError, RunError
from jaxlm.config.paths import sync, write_whole
from jaxlm.config.schema import CheckpointConfig

FORMAT = 1
NOTE = "checkpoint.json"

log = logging.getLogger("jaxlm")


def by_name(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(state)}


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def newest_checkpoint(workdir: Path) -> Path:
    if not (steps := steps_in(workdir / "checkpoints")):
        raise DataError(f"The run {workdir} has no checkpoint yet. Train it further, with checkpoint.every above 0.")
    return workdir / "checkpoints" / str(steps[-1])


def unreadable(checkpoint: Path, error: Exception) -> DataError:
    return DataError(
        f"The checkpoint {checkpoint} cannot be read ({str(error)[:300]}). "
        "Move it out of that folder to resume from the one before."
    )


def read_note(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / NOTE
    try:
        note = json.loads(file.read_bytes())
        newer = note["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(checkpoint, error) from None
    if newer:
        raise DataError(f"{file} has format {note['format']}, and this jaxlm reads up to {FORMAT}. Upgrade jaxlm.")
    return note


class StoredWeights:
    """A checkpoint's parameters alone, on the host."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint.resolve()

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        handler, on_host = ocp.PyTreeCheckpointHandler(), ocp.RestoreArgs(restore_type=np.ndarray)
        for name in names:
            wanted = {f"params.{name}": on_host}
            try:
                request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True)
                (value,) = handler.restore(epath.Path(self.checkpoint / "state"), args=request).values()
            except Exception as error:
                raise unreadable(self.checkpoint, error) from error
            yield name, value


class CheckpointStore:
    def __init__(self, workdir: Path, config: CheckpointConfig) -> None:
        self.folder, self.config = workdir.resolve() / "checkpoints", config
        # Weights hardly compress, so compressing them would only take the host's time.
        self.orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
        self.background = ThreadPoolExecutor(1)
        self.saving: tuple[int, Future[None]] | None = None

    def steps(self) -> list[int]:
        return steps_in(self.folder)

    def restore(self, step: int, abstract_state: Any) -> Any:
        """Reads each array straight into the sharding that `abstract_state` gives it."""
        wanted = by_name(abstract_state)
        request = ocp.args.PyTreeRestore(wanted, restore_args=ocp.checkpoint_utils.construct_restore_args(wanted))
        try:
            arrays = self.orbax.restore(self.folder / str(step) / "state", request)
        except Exception as error:  # Orbax passes on whatever its storage layer raises
            raise unreadable(self.folder / str(step), error) from error
        return jax.tree.unflatten(jax.tree.structure(abstract_state), [arrays[name] for name in wanted])

    def discard_partial(self) -> None:
        for path in self.folder.glob("*.partial"):
            log.warning(f"Discarding {path}: the run ended while it was being written or deleted.")
            shutil.rmtree(path)

    def save(self, step: int, state: Any, note: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, when the step may reuse their memory."""
        self.wait()
        partial = self.folder / f"{step}.partial"
        try:
            partial.mkdir(parents=True)
            self.orbax.save(partial / "state", ocp.args.PyTreeSave(by_name(state)))
        except Exception as error:
            raise self.failed(step, error) from error
        self.saving = step, self.background.submit(self.finish, step, partial, note)

    def finish(self, step: int, partial: Path, note: dict[str, Any]) -> None:
        self.orbax.wait_until_finished()
        write_whole(partial / NOTE, json.dumps({"format": FORMAT, "step": step, **note}, indent=1))
        sync(partial)
        partial.rename(self.folder / str(step))
        sync(self.folder)
        regular = [old for old in self.steps() if old not in self.config.extra_steps]
        for old in regular[: -self.config.keep] if self.config.keep else ():
            shutil.rmtree((self.folder / str(old)).rename(self.folder / f"{old}.partial"))  # never listed half gone

    def wait(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        if self.saving:
            (step, future), self.saving = self.saving, None
            if error := future.exception():
                raise self.failed(step, error) from error

    def check(self) -> None:
        if self.saving and self.saving[1].done():
            self.wait()

    def failed(self, step: int, error: BaseException) -> RunError:
        # Orbax's threads may still be writing there. The next start discards whatever they leave.
        shutil.rmtree(self.folder / f"{step}.partial", ignore_errors=True)
        whole = self.steps()
        return RunError(
            f"The checkpoint of step {step} could not be saved in {self.folder}: {str(error)[:300]}\n"
            + (f"That of step {whole[-1]} is whole. " if whole else "")
            + "Make room or mend the storage, then run the same command again."
        )

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self.background.shutdown()
