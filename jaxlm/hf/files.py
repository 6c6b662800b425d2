"""Finds a model's safetensors files, and reads single tensors from them."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxlm.base.errors import DataError, is_transient, some
from jaxlm.base.hub import find_file, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES: dict[str, Any] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
DTYPES: dict[str, Any] = FLOAT_TYPES | {"F8_E4M3": jnp.float8_e4m3fn, "U8": np.uint8, "F8_E8M0": np.uint8}
SAMPLE_BYTES = 2**14


class Stored(NamedTuple):
    """Where a tensor lies. safetensors' own reader would parse the file's whole header for each one."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int

    def read(self) -> np.ndarray:
        dtype = np.dtype(DTYPES[self.dtype])
        size = math.prod(self.shape) * dtype.itemsize
        try:
            data = np.fromfile(self.file, np.uint8, size, offset=self.offset)
        except OSError as error:
            raise DataError(f"{self.file} cannot be read: {error}.") from None
        if len(data) < size:
            raise DataError(f"{self.file} was cut short while it was being read. Copy or download it again.")
        return data.view(dtype).reshape(self.shape)

    def sample(self) -> bytes:
        """Some bytes from its middle. The first rows of an embedding are often of tokens that never train."""
        size = math.prod(self.shape) * np.dtype(DTYPES.get(self.dtype, np.uint8)).itemsize
        count = min(size, SAMPLE_BYTES)
        return np.fromfile(self.file, np.uint8, count, offset=self.offset + (size - count) // 2).tobytes()


def weight_map(index: Path) -> dict[str, str]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or any(not isinstance(x, str) or Path(x).name != x for x in listed.values()):
        raise DataError(f"{index} must have a weight_map from tensors to the names of files beside it.")
    return listed


def weight_files(name: str) -> list[Path]:
    single = find_file(name, SINGLE, "model")
    if single:
        return [single]
    index = find_file(name, INDEX, "model")
    if index:
        files = {shard: find_file(name, shard, "model") for shard in sorted(set(weight_map(index).values()))}
        missing = [shard for shard, file in files.items() if file is None]
        if missing:
            raise DataError(f"{name} lacks {some(missing)}, which {INDEX} lists. Copy or download it again.")
        return [file for file in files.values() if file]
    raise DataError(
        f"{name} has no {SINGLE}. Pickled weights, such as pytorch_model.bin, are never loaded, since a pickle can run "
        "code. If you trust them, convert them with transformers: "
        "AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(FOLDER), or an encoder's own class, and give that "
        "folder."
    )


def tensor_names(name: str) -> list[str] | None:
    """It downloads no shard. None: there are no weights."""
    single = find_file(name, SINGLE, "model")
    if single:
        return [stored.name for stored in header(single)]
    index = find_file(name, INDEX, "model")
    return list(weight_map(index)) if index else None


def header(file: Path) -> list[Stored]:
    try:
        with safe_open(file, "numpy"), file.open("rb") as opened:  # the first checks the header against the file
            length = int.from_bytes(opened.read(8), "little")
            entries = json.loads(opened.read(length))
    except (SafetensorError, OSError) as error:
        if is_transient(error):
            raise DataError(f"{file} cannot be read: {error}.") from None
        raise DataError(
            f"{file} is not a whole safetensors file ({error}). Download it again; in a git clone, run `git lfs pull`."
        ) from None
    return [
        Stored(name, tuple(entry["shape"]), entry["dtype"], file, 8 + length + entry["data_offsets"][0])
        for name, entry in sorted(entries.items())
        if name != "__metadata__"
    ]
