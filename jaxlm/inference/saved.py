"""Puts a saved model on this host's devices, to evaluate it or to generate."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.checkpoint.init_from import load_params
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.errors import ConfigError
from jaxlm.config.load import override
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config
from jaxlm.data.files import find_files, is_index, warn_once
from jaxlm.data.held_out import held_out_batches
from jaxlm.data.packing import PackedConversations
from jaxlm.data.sources import Sources
from jaxlm.inference.engine import Engine, least_tensor_split
from jaxlm.inference.held_out import totals
from jaxlm.inference.scoring import PASS_TOKENS
from jaxlm.model.transformer import specs_of
from jaxlm.parallel.process import all_devices, use_compile_cache
from jaxlm.step.compile import jit_eval_step
from jaxlm.step.state import Setup, TrainState


def devices_and_split(saved: SavedModel, item_bytes: int) -> tuple[list[jax.Device], int]:
    use_compile_cache()
    devices = all_devices()
    return devices, least_tensor_split(saved.model, devices, item_bytes)


def load_engine(saved: SavedModel, dtype: str, most_replicas: int | None = None) -> Engine:
    weights = saved.weights()
    devices, tensor = devices_and_split(saved, jnp.dtype(dtype).itemsize)
    engine = Engine(saved.model, dtype, devices[: most_replicas and most_replicas * tensor], tensor)
    engine.load(weights.read(specs_of(saved.model)))
    return engine


def file_loss(
    saved: SavedModel, path: str, seq_len: int | None, text_field: str | None, dtype: str
) -> dict[str, float]:
    """As a run measures its held-out data, and over all of it."""
    length = seq_len or saved.data.seq_len
    if length > saved.model.max_positions and saved.model.positions == "learned":
        raise ConfigError(f"--seq_len ({length}) passes the model's context. Give at most {saved.model.max_positions}.")
    if path not in ("builtin", "synthetic") and not is_index(find_files(path)[0]):
        saved.tokenizer()  # for its message, if there is none
    devices, tensor = devices_and_split(saved, 4 + jnp.dtype(dtype).itemsize)
    rows = max(PASS_TOKENS[devices[0].platform] // length, 1) * len(devices) // tensor
    model = replace(saved.model, attention="auto", scan_layers=False)
    data = replace(saved.data, train="synthetic", eval=path, seq_len=length, text_field=text_field)
    settings = {"train.global_batch": rows, "eval.batches": None, "precision.compute": dtype, "mesh.tensor": tensor}
    config = resolve(override(Config(model=model, data=data), settings))
    (batches,), setup = held_out_batches(Sources(config)).values(), Setup(config, devices)

    if length > saved.model.max_positions:
        warn_once(f"--seq_len ({length:,}) passes the model's context of {saved.model.max_positions:,}.")
    cut = batches.samples.cut if isinstance(batches.samples, PackedConversations) else 0
    if cut:
        warn_once(f"{cut:,} conversations are cut at {length:,} tokens, and their ends do not count. Raise --seq_len.")
    unused: Any = None
    state = TrainState(unused, load_params(saved.weights(), setup.layout.stored, config), unused, unused, unused)
    nats, tokens, text_bytes = totals(jit_eval_step(setup), state, batches)
    loss = nats / tokens if tokens else math.nan
    result = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": round(tokens)}
    result |= {"cut_conversations": cut} if cut else {}
    return result | ({"bits_per_byte": nats / math.log(2) / text_bytes, "bytes": text_bytes} if text_bytes else {})
