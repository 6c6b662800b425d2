"""Makes a global batch ready for the devices, and cuts a device's rows into micro-batches."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlm.base.errors import DataError
from jaxlm.config import layouts
from jaxlm.config.batch_sizes import is_ramped
from jaxlm.config.model import DROPOUT_KEYS
from jaxlm.config.objectives import needs_one_micro_batch, objective_spec
from jaxlm.config.schema import Config, TrainConfig
from jaxlm.forward.losses import DROPOUT_SEED, ROW_WEIGHTS, WEIGHT_SCALE, Batch
from jaxlm.ops.dropout import fold
from jaxlm.parallel.axes import REPLICA_AXES
from jaxlm.step.state import StepPlan


def prepare_batch(
    plan: StepPlan, batch: Batch, scale: Array | float, step: Array | None = None, seed: ArrayLike = 0
) -> tuple[Batch, Array]:
    """The batch with what makes its weights add up to `scale`, and their sum. Sums over any split then give the mean.

    For a training `step`, each row also gets the seed of its dropout, which follows from the run's `seed`.
    """
    config = plan.config
    batch = plan.model.objective.check_batch(batch)
    check_fits_mesh(config, batch)
    rows = len(batch["weights"])
    total = batch["weights"].sum()
    is_real = (batch["weights"] != 0).reshape(rows, -1).any(axis=1)
    batch[WEIGHT_SCALE] = jnp.full(rows, scale / jnp.where(total == 0, 1, total))
    batch[ROW_WEIGHTS] = jnp.where(jnp.isnan(total), jnp.nan, is_real * scale / jnp.maximum(is_real.sum(), 1))
    draws = config.model.moe.overflow == "uniform" or any(getattr(config.model, key) for key in DROPOUT_KEYS)
    if step is not None and draws:
        batch[DROPOUT_SEED] = fold(fold(fold(jnp.uint32(seed), 0), step), jnp.arange(rows))
    if is_ramped(config.train):  # deal the rows out in turn, so that the first rows fill the first micro-batches
        replicas = layouts.replicas(config.mesh)
        batch = {
            name: x.reshape(-1, replicas, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape) for name, x in batch.items()
        }
    return batch, total


def check_fits_mesh(config: Config, batch: Batch) -> None:
    rows = len(batch["weights"])
    replicas = layouts.replicas(config.mesh)
    micro = config.train.micro_batch or 1
    if rows % (replicas * micro):
        raise DataError(
            f"The batch has {rows} sequences, which is not a multiple of train.micro_batch ({micro}) x {replicas} "
            "data-parallel replicas. Add rows of weight 0."
        )
    parts = layouts.sequence_parts(config.mesh)
    length = batch["inputs"].shape[-1] if "inputs" in batch else config.data.seq_len
    if length % parts:
        raise DataError(
            f"The mesh cuts each sequence into {parts} parts, and the batch's have {length} tokens. Pad them."
        )
    if objective_spec(config).needs_whole_batch and config.train.micro_batch and rows > replicas * micro:
        raise needs_one_micro_batch(f"train.micro_batch ({micro})")


def micro_batches(batch: Batch, train: TrainConfig) -> tuple[Batch, Array | int]:
    """Stacked, and how many of them to compute."""
    parts = {name: x.reshape(-1, train.micro_batch or len(x), *x.shape[1:]) for name, x in batch.items()}
    count = len(parts["weights"])
    if not is_ramped(train):
        return parts, count
    has_targets = (parts["weights"] != 0).reshape(count, -1).any(axis=1)
    return parts, lax.pmax(jnp.max(jnp.arange(1, count + 1) * has_targets), REPLICA_AXES)  # up to any replica's last
