"""`train.init_from`: a run's first weights, from a saved model. `source_settings.py` gives it that model's config."""

import logging
from collections.abc import Container, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxlm.base.errors import some
from jaxlm.checkpoint.saved import SavedModel, Weights, source_shapes
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.forward.build import specs_of
from jaxlm.model.params import Params, ParamSpec

log = logging.getLogger("jaxlm")


def find_names(saved: SavedModel, weights: Weights, config: Config) -> dict[str, str]:
    """For each parameter that the source can give, its name there. Both towers of a retriever may come from one."""
    theirs = source_shapes(saved, weights)
    is_same_task = saved.model.objective == config.model.objective
    found = {}
    for name, spec in specs_of(config).items():
        source = name if name in theirs else spec.copy_of
        if source not in theirs or (spec.of_task and not is_same_task):
            continue
        if theirs[source] == spec.shape or (is_table(spec) and theirs[source][1:] == spec.shape[1:]):
            found[name] = source
    return found


def warn_of_unmatched(saved: SavedModel, weights: Weights, config: Config) -> None:
    theirs = source_shapes(saved, weights)
    found = find_names(saved, weights, config)
    fresh = [name for name, spec in specs_of(config).items() if name not in found and not spec.adapts]
    if fresh:
        what = "weights" if config.components.change_the_model or config.model.mtp.depth else "head"
        log.warning(f"{saved.name} has no such {what}, so {some(fresh)} start at random.")
    for key in ("attention", "transform_model"):
        if key in saved.trained_with and not getattr(config.components, key):
            log.warning(f"{saved.name} was trained with components.{key}, and this run has none.")
    unused = [name for name in theirs if name not in specs_of(saved.model) and name not in found]
    if unused:
        log.warning(f"{saved.name} has {some(unused)} from its components, and this run has no place for them.")


def load_params(saved: SavedModel, shardings: Mapping[str, Sharding], config: Config) -> Params:
    """Those that `shardings` names, in fp32, each straight into its sharding."""
    warn_of_unmatched(saved, saved.weights(), config)
    return {name: placed(value, shardings[name]) for name, value in read_params(saved, config, shardings)}


def read_params(saved: SavedModel, config: Config, names: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Those that the source has. Only a table of tokens or positions can change its length."""
    specs = specs_of(config)
    weights = saved.weights()
    takers: dict[str, list[str]] = {}
    for name, source in find_names(saved, weights, config).items():
        if name in names:
            takers.setdefault(source, []).append(name)
    for source, value in weights.read(takers):
        if specs[source].of_task:
            value = objective_spec(config).adopt_head(value, saved.model, config.model, saved.name)
        if value.shape != specs[source].shape:
            value = resized(value, specs[source], config)
        yield from ((name, value) for name in takers[source])


def is_table(spec: ParamSpec) -> bool:
    """Whether it has a row for each token, or for each position."""
    return spec.axes[:1] in (("vocab",), ("positions",))


def resized(table: np.ndarray, spec: ParamSpec, config: Config) -> np.ndarray:
    rows = spec.shape[0]
    if rows < len(table):
        return table[:rows]
    table = np.asarray(table, np.float32)
    shape = (rows - len(table), *table.shape[1:])
    if spec.axes[0] == "vocab":
        # A new token's logit is then the mean of the others, so it takes at most 1 / len(table) of the probability.
        more = np.broadcast_to(table.mean(0, dtype=np.float64), shape)
        start = "as the mean of the others"
    else:
        more = np.random.default_rng(config.train.seed).normal(0, config.model.init_std, shape)
        start = "at random"
    log.warning(f"{spec.name} grows from {len(table):,} rows to {rows:,}. The new rows start {start}.")
    return np.concatenate([table, more.astype(np.float32)])


def placed(value: np.ndarray, sharding: Sharding, dtype: Any = np.float32) -> jax.Array:
    array = jax.make_array_from_callback(value.shape, sharding, lambda index: np.asarray(value[index], dtype))
    return array.block_until_ready()  # or the host would hold every tensor that is still on its way
