"""Puts a saved model on this host's devices, to evaluate it or to generate."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm.base.errors import ConfigError, some
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.saved import SavedModel, Weights, source_shapes
from jaxlm.cluster.process import all_devices, own_process, use_compile_cache
from jaxlm.config.load import override
from jaxlm.config.objectives import objective_spec
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config
from jaxlm.data.formats.tfrecord import RecordFile, is_tfrecord
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.packing import PackedConversations
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.tokenize.no_tokenizer import is_tokenized
from jaxlm.forward.build import specs_of
from jaxlm.inference.engine import Engine, least_tensor_split
from jaxlm.inference.held_out import totals
from jaxlm.inference.scoring import PASS_TOKENS
from jaxlm.ops.grouped.check import with_checked_kernel
from jaxlm.pretrained.init_from import load_params
from jaxlm.step.compile import jit_eval_step
from jaxlm.step.component_checks import check_components
from jaxlm.step.state import StepPlan, TrainState


def devices_and_split(saved: SavedModel, item_bytes: int) -> tuple[list[jax.Device], int]:
    own_process()
    use_compile_cache()
    devices = all_devices()
    return devices, least_tensor_split(saved.config, devices, item_bytes)


def check_has_weights(saved: SavedModel, weights: Weights) -> None:
    """The components may have been edited since the run."""
    if saved.components.change_the_model:
        held = source_shapes(saved, weights)
        lacking = [name for name, spec in specs_of(saved.config).items() if held.get(name) != spec.shape]
        if lacking:
            raise ConfigError(
                f"{saved.name} has no {some(lacking)} as these components declare them. Name its own config file."
            )


def load_engine(saved: SavedModel, dtype: str, most_replicas: int | None = None) -> Engine:
    """For a command, which has the process to itself."""
    devices, tensor = devices_and_split(saved, jnp.dtype(dtype).itemsize)
    return engine_on(saved, dtype, devices[: most_replicas and most_replicas * tensor], tensor)


def engine_on(saved: SavedModel, dtype: str, devices: list[jax.Device], tensor: int) -> Engine:
    config = saved.config
    weights = saved.weights()
    engine = Engine(config, dtype, devices, tensor)
    check_has_weights(saved, weights)
    engine.load(weights.read(specs_of(config)))
    return engine


def config_for(saved: SavedModel, path: str, seq_len: int | None, text_field: str | None, dtype: str) -> Config:
    """That of a run whose held-out data is all of `path`."""
    model = replace(saved.model, attention="auto", scan_layers=False)
    length = seq_len or saved.data.seq_len
    spec = objective_spec(model)
    if seq_len and spec.reads_images:
        raise ConfigError(f"{saved.name} reads images, whose size it fixes itself. Leave out --seq_len.")
    if length > model.max_positions and model.positions == "learned":
        raise ConfigError(f"--seq_len ({length}) passes the model's context. Give at most {model.max_positions}.")
    if length > model.max_positions:
        warn_once(f"--seq_len ({length:,}) passes the model's context of {model.max_positions:,}.")
    data = replace(saved.data, train="synthetic", eval=path, seq_len=length, text_field=text_field)
    if not (spec.reads_images or saved.components.objective or path in ("builtin", "synthetic")):
        if is_tfrecord(file := saved.reading.find_files(path, True)[0]) and not seq_len:  # it states its own sizes
            sizes = {name: len(x) for name, x in RecordFile(file).record(0, 0).items()}
            masking = replace(data.masking, most=sizes.get("masked_lm_ids"))
            data = replace(data, seq_len=min(sizes.get("input_ids", length), model.max_positions), masking=masking)
        elif not (is_tfrecord(file) or is_tokenized(file, text_field)):
            saved.tokenizer()  # for its message, if there is none
    data = data if spec.is_decoder else replace(data, chat_template=None)
    settings = {"objective": model.objective, "eval.batches": None, "precision.compute": dtype}
    return resolve(
        override(Config(model=model, data=data, custom=saved.custom, components=saved.config.components), settings)
    )


def file_loss(saved: SavedModel, config: Config) -> dict[str, float]:
    """As a run measures its held-out data."""
    length = config.data.seq_len
    devices, tensor = devices_and_split(saved, 4 + jnp.dtype(config.precision.compute).itemsize)
    rows = max(PASS_TOKENS[devices[0].platform] // length, 1) * len(devices) // tensor
    config = resolve(override(config, {"train.global_batch": rows, "mesh.tensor": tensor}))
    (batches,) = held_out_batches(open_sources(config, reading=saved.reading)).values()
    step_plan = StepPlan(with_checked_kernel(config, Mesh(devices, "device")), devices)

    cut = batches.samples.cut if isinstance(batches.samples, PackedConversations) else 0
    if cut:
        warn_once(f"{cut:,} conversations are cut at {length:,} tokens, and their ends do not count. Raise --seq_len.")
    check_components(step_plan)
    check_has_weights(saved, saved.weights())
    unused: Any = None
    state = TrainState(unused, load_params(saved, step_plan.layout.stored, config), unused, unused, unused)
    found = totals(jit_eval_step(step_plan), state, batches)
    result = found.means()
    if isinstance(batches.samples, Examples):
        return result | {"examples": round(found.counts["rows"])}
    if not config.components.objective:  # whose loss need not be the cross-entropy
        result["perplexity"] = math.exp(min(result["loss"], 700))
    result["tokens"] = round(found.counts["weight"])
    counts = {"cut_conversations": cut, "bytes": round(found.counts["bytes"])}
    return result | {name: count for name, count in counts.items() if count}
