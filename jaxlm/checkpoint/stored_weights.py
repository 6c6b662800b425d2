"""Reads a checkpoint's shapes and weights without a run."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxlm.base.errors import DataError
from jaxlm.checkpoint.integrity import WEIGHTS, checksum
from jaxlm.checkpoint.names import EMA, PARAMS
from jaxlm.checkpoint.orbax_errors import hide_repeated_failures, reason_for
from jaxlm.checkpoint.reading import OpenCheckpoint, Pruned


def unreadable(checkpoint: Path, error: Exception) -> DataError:
    return DataError(f"The checkpoint {checkpoint} cannot be read: {reason_for(error)}")


def stored_shapes(checkpoint: Path, part: str) -> dict[str, jax.ShapeDtypeStruct]:
    """From Orbax's metadata. No array is read."""
    arrays = ocp.PyTreeCheckpointHandler().metadata(epath.Path(checkpoint / "state" / part)).tree
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}


class StoredWeights:
    """A checkpoint's parameters alone, on the host. With `ema`, a weight that trains is its moving average."""

    def __init__(self, checkpoint: OpenCheckpoint, ema: bool = False) -> None:
        self.checkpoint = checkpoint
        hide_repeated_failures()
        self.averaged = self.shapes(EMA) if ema else {}
        if ema and not self.averaged:
            raise DataError(
                f"{checkpoint.path} holds no moving average. A run keeps one with optimizer.ema_decay, and jaxlm "
                "average makes the mean of its checkpoints."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        with self.checkpoint.as_folder() as folder:
            try:
                yield folder
            except Exception as error:  # Orbax passes on whatever its storage layer raises
                if self.checkpoint.is_replaced():  # NFS keeps no file open for another host
                    raise Pruned(self.checkpoint.path) from error
                raise unreadable(self.checkpoint.path, error) from error

    def fingerprint(self) -> str:
        files = self.checkpoint.manifest["files"]
        own = {name: digest for name, digest in files.items() if name.startswith(f"state/{WEIGHTS}/")}
        return checksum(own | {EMA: True} if self.averaged else own)

    def shapes(self, prefix: str = PARAMS) -> dict[str, tuple[int, ...]]:
        with self.reading() as folder:
            stored = stored_shapes(folder, WEIGHTS)
        return {name.removeprefix(prefix): x.shape for name, x in stored.items() if name.startswith(prefix)}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        handler = ocp.PyTreeCheckpointHandler()
        with self.reading() as folder:
            for name in names:
                prefix = EMA if name in self.averaged else PARAMS
                wanted = {prefix + name: ocp.RestoreArgs(restore_type=np.ndarray)}
                request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True)
                (value,) = handler.restore(epath.Path(folder / "state" / WEIGHTS), args=request).values()
                self.checkpoint.peers.heartbeat()
                yield name, value
