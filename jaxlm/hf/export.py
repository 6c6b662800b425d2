"""Writes a saved model as a Hugging Face folder, whole or not at all."""

import contextlib
import json
import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxlm.base.errors import ConfigError, DataError, RunError, some
from jaxlm.base.hub import read_json
from jaxlm.base.paths import sync
from jaxlm.checkpoint.integrity import Digest, digests
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.run_folder import locked
from jaxlm.checkpoint.saved import SavedModel, Weights
from jaxlm.cluster.peers import Peers
from jaxlm.config.model import DROPOUT_KEYS
from jaxlm.config.objectives import objective_spec
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.tokenize.tokenizer import named_tokens
from jaxlm.data.tokenize.tokenizer_files import TEMPLATE_FILE, tokenizer_files
from jaxlm.forward.build import specs_of
from jaxlm.hf.choice import as_family, exact_family
from jaxlm.hf.config import read_config
from jaxlm.hf.families import FAMILIES
from jaxlm.hf.files import INDEX, SINGLE
from jaxlm.hf.naming import Naming

FORMAT = 1
MARKER = "jaxlm.json"  # the checksums of what an export wrote, and so may replace
SHARD_BYTES = 2 * 10**9

log = logging.getLogger("jaxlm")


def export(saved: SavedModel, out: Path, dtype: str, shard_bytes: int = SHARD_BYTES) -> str:
    """Returns the family's title."""
    check_components(saved)
    out = out.expanduser().resolve()
    kind = exact_family(saved.model, saved.family)
    check_replaceable(out)
    saved = without_unplaced_mtp(saved.trained_part(), kind)
    texts = text_files(saved, kind, dtype)
    weights = saved.weights()
    check_spares_base(saved, weights, out)
    with appearing_whole(out) as folder:
        texts |= write_weights(folder, Naming(saved.model, FAMILIES[kind]), weights, jnp.dtype(dtype), shard_bytes)
        seal(folder, texts)
    return FAMILIES[kind].title


def check_spares_base(saved: SavedModel, weights: Weights, out: Path) -> None:
    """An earlier export may be replaced, but adapters are nothing without theirs."""
    while isinstance(weights, Merged):
        if Path(weights.base.name).expanduser().resolve() == out:
            raise DataError(f"{out} is the base of {saved.name}, which would be lost with it. Give another --out.")
        weights = weights.base_weights


def seal(folder: Path, texts: dict[str, str]) -> None:
    """Adds the text files to the weights, and the marker."""
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    marker = json.dumps({"format": FORMAT, "files": checksums(folder, [file.name for file in folder.iterdir()])})
    (folder / MARKER).write_text(marker)
    for file in folder.iterdir():
        shutil.copymode(folder / MARKER, file)  # safetensors lets only the owner read
        sync(file)


def check_components(saved: SavedModel) -> None:
    for key in ("attention", "transform_model"):
        if key in saved.trained_with:
            raise ConfigError(
                f"{saved.name} was trained with components.{key}, which no family of transformers has, so it cannot be "
                "exported. jaxlm eval and jaxlm generate take it, with --config."
            )
    ours = specs_of(saved.config)
    plain = specs_of(saved.model)
    if not plain.keys() <= ours.keys():
        raise ConfigError(f"The objective of {saved.name} has no head over the vocabulary, so it cannot be exported.")
    added = [name for name in ours if name not in plain]
    if added:
        log.warning(f"The export leaves out {some(added)}, which the objective added.")


def without_unplaced_mtp(saved: SavedModel, kind: str) -> SavedModel:
    """transformers would report those weights as unused."""
    model = saved.model
    if not model.mtp.depth or (model.layers, model.mtp.depth) == (FAMILIES[kind].mtp_layer, 1):
        return saved
    log.warning(
        "The export leaves out multi-token prediction, for which transformers has no place in a "
        f"{FAMILIES[kind].title} model of {model.layers} layers. The model's own predictions do not depend on it."
    )
    return replace(saved, model=replace(model, mtp=replace(model.mtp, depth=0)))


def text_files(saved: SavedModel, kind: str, dtype: str) -> dict[str, str]:
    settings = as_family(saved.model, kind)
    back = read_config(settings, kind)[0]
    lost = [key for key in DROPOUT_KEYS if (getattr(back, key) or 0) != (getattr(saved.model, key) or 0)]
    if lost:
        log.warning(f"{FAMILIES[kind].title} cannot state model.{' or model.'.join(lost)}, which only training uses.")
    if saved.model.moe.capacity_factor:
        log.warning("The model was trained with a capacity for its experts. In transformers it drops no token.")
    if not objective_spec(saved.model).is_decoder:
        return encoder_files(saved, settings | {"dtype": dtype, "torch_dtype": dtype})
    # Left unstated, these would be the family's defaults: ids of some other tokenizer.
    ids: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    ids |= {key: saved.generation[key] for key in ids if key in saved.generation}
    texts = {}
    if saved.data.tokenizer is None:
        log.warning(f"{saved.name} has no tokenizer, so the export has none. To add one, give --tokenizer=NAME.")
    else:
        tokenizer = saved.tokenizer()
        texts = tokenizer_files(tokenizer, saved.data.chat_template)
        end_of_turn = ChatEncoder(tokenizer, saved.data.chat_template).end_of_turn()
        ends = saved.end_ids(tokenizer.eod, *end_of_turn)
        for key in ("bos_token", "pad_token"):
            ids[f"{key}_id"] = tokenizer.special.get(named_tokens(tokenizer).get(key, ""), ids[f"{key}_id"])
        ids["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if (ids["pad_token_id"] or 0) >= saved.model.vocab_size:  # transformers would look for its row
        ids["pad_token_id"] = None
    generation = {key: x for key, x in {**saved.generation, **ids}.items() if x is not None and key[0] != "_"}
    return texts | {
        "config.json": json.dumps(settings | ids | {"dtype": dtype, "torch_dtype": dtype}, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
    }


def encoder_files(saved: SavedModel, settings: dict[str, Any]) -> dict[str, str]:
    texts = {}
    image = saved.model.image
    if objective_spec(saved.model).reads_images:
        scaling = {
            f"image_{key}": np.broadcast_to(getattr(image, key), image.channels).tolist() for key in ("mean", "std")
        }
        size = {"height": image.height, "width": image.width}
        texts["preprocessor_config.json"] = json.dumps(
            {"image_processor_type": "ViTImageProcessor", "size": size, **scaling}
        )
    elif saved.data.tokenizer:
        texts = tokenizer_files(saved.tokenizer(), None)
        del texts[TEMPLATE_FILE]
    else:
        log.warning(f"{saved.name} has no tokenizer, so the export has none. To add one, give --tokenizer=NAME.")
    return texts | {"config.json": json.dumps(settings, indent=2)}


def write_weights(folder: Path, naming: Naming, weights: Weights, dtype: np.dtype, limit: int) -> dict[str, str]:
    """One shard is in memory at a time. Returns the index, if there is more than one."""
    originals = {tensor: tensor for tensor in naming.parts} | naming.copies
    sizes = {
        tensor: math.prod(naming.shape(original)) * dtype_of(naming, original, dtype).itemsize
        for tensor, original in originals.items()
    }
    shards = in_shards(sizes, limit)
    values = their_values(naming, weights, originals.values(), dtype)
    where: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        save_file({tensor: next(values) for tensor in shard}, folder / file, metadata={"format": "pt"})
        where |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
    return {INDEX: json.dumps(index, indent=2)} if len(shards) > 1 else {}


def in_shards(sizes: dict[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for tensor, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = limit
        shards[-1].append(tensor)
        room -= size
    return shards


def dtype_of(naming: Naming, tensor: str, dtype: np.dtype) -> np.dtype:
    """A balance bias moves in steps that are too small for 16 bits."""
    is_balance = naming.specs[naming.parts[tensor][0].name].role == "balance_bias"
    return np.dtype(np.float32) if is_balance else dtype


def their_values(naming: Naming, weights: Weights, tensors: Iterable[str], dtype: np.dtype) -> Iterator[np.ndarray]:
    """A stack of experts is read once, however many shards it spans."""
    held: dict[str, np.ndarray] = {}
    for tensor in tensors:
        parts = naming.parts[tensor]
        if parts[0].name not in held:
            held.clear()
            held.update(weights.read([part.name for part in parts]))
        expert = ... if parts[0].expert is None else parts[0].expert
        value = naming.joined(tensor, [held[part.name][expert] for part in parts])
        with np.errstate(over="ignore"):
            narrow = value.astype(dtype_of(naming, tensor, dtype), order="C")  # a copy, which lets the stack go
        if narrow.dtype == np.float16 and (np.isinf(narrow) & np.isfinite(value)).any():
            names = " or ".join(part.name for part in parts)
            raise ConfigError(f"{names} has values too large for float16. Use --dtype=bfloat16 or float32.")
        yield narrow


def checksums(folder: Path, names: Iterable[str]) -> dict[str, Digest]:
    return digests(folder, names, Peers())


def check_replaceable(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise DataError(f"{out} is a file. Give --out a new folder.")
    ours = read_json(out / MARKER).get("files") if (out / MARKER).is_file() else None
    names = {file.name for file in out.glob("*")}
    if isinstance(ours, dict):
        names -= {MARKER, *(name for name, x in checksums(out, names & set(ours)).items() if x == ours[name])}
    foreign = sorted(names)
    if foreign:
        raise DataError(f"{out} holds {some(foreign)}, which jaxlm did not write. Give --out a new folder.")


@contextlib.contextmanager
def appearing_whole(out: Path, check: Callable[[Path], None] = check_replaceable) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `out`, unless `check` refuses what is there by then."""
    work = out.with_name(f".{out.name}.partial")
    new = work / "new"
    old = work / "old"
    try:
        work.mkdir(parents=True, exist_ok=True)
        with locked(work, f"Another export or average is writing {out}. Wait for it, or give another --out."):
            try:
                for left_behind in (new, old):
                    shutil.rmtree(left_behind, ignore_errors=True)
                new.mkdir()
                yield new
                check(out)
                if out.exists():
                    out.rename(old)
                new.rename(out)
                sync(out.parent)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
                shutil.rmtree(work, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        kind = DataError if isinstance(error, PermissionError | NotADirectoryError | FileExistsError) else RunError
        raise kind(f"Cannot write {out}: {error}. Make room, or give another --out.") from None
