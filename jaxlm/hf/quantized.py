"""Widens the two kinds of quantised weights that models are published in: block-wise FP8, and MXFP4."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlm.base.account import Unsupported
from jaxlm.hf.files import FLOAT_TYPES, Stored
from jaxlm.hf.other_keys import QUANTIZATION_KEYS

Block = tuple[int, int]
USUAL_BLOCK = (128, 128)
EXPONENT_TYPES = ("U8", "F8_E8M0")  # a power of two, with a bias of 127
E2M1 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
BYTE_VALUES = np.stack([E2M1[np.arange(256) % 16], E2M1[np.arange(256) // 16]], axis=-1)  # the low half is first


def fp8_block(settings: Mapping[str, Any], source: object) -> Block:
    """Refuses any other quantisation that `config.json` states, before a weight is downloaded."""
    key = next((key for key in QUANTIZATION_KEYS if settings.get(key)), None)
    if key is None:
        return USUAL_BLOCK
    stated = settings[key] if isinstance(settings[key], dict) else {}
    method = stated.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in stated else settings[key])
    block = stated.get("weight_block_size", list(USUAL_BLOCK))
    advice = "It widens only block-wise fp8 and mxfp4. Start from the weights that this model was quantised from."
    if method not in ("fp8", "mxfp4"):
        raise Unsupported(source, key, method, advice)
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise Unsupported(source, f"{key}.weight_block_size", block, advice)
    return block[0], block[1]


def scale_values(scales: Stored) -> np.ndarray:
    x = scales.read()
    return np.ldexp(np.float32(1), x.astype(np.int32) - 127) if scales.dtype in EXPONENT_TYPES else x.astype(np.float32)


@dataclass(frozen=True)
class Plain:
    name: str
    values: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def fault(self) -> str | None:
        return None if self.values.dtype in FLOAT_TYPES else f"{self.name} is quantized to {self.values.dtype}"

    def read(self) -> np.ndarray:
        return self.values.read()


@dataclass(frozen=True)
class BlockFp8(Plain):
    """Each block of a matrix has a scale. Those at the edges may be smaller."""

    scales: Stored
    block: Block

    def fault(self) -> str | None:
        if self.values.dtype != "F8_E4M3" or self.scales.dtype not in (*FLOAT_TYPES, *EXPONENT_TYPES):
            return f"{self.name} is {self.values.dtype} with {self.scales.dtype} scales, which is not block-wise FP8"
        blocks = (*self.shape[:-2], *(-(-size // side) for size, side in zip(self.shape[-2:], self.block)))  # noqa: B905
        if len(self.shape) < 2 or self.scales.shape != blocks:
            return f"{self.scales.name} has the shape {self.scales.shape}, not {blocks} as for blocks of {self.block}"
        return None

    def read(self) -> np.ndarray:
        x = self.values.read().astype(np.float32)
        rows, columns = self.block
        scales = scale_values(self.scales)[..., np.arange(x.shape[-1]) // columns]
        for band in range(scales.shape[-2]):
            x[..., band * rows : (band + 1) * rows, :] *= scales[..., band : band + 1, :]
        return x


@dataclass(frozen=True)
class Mxfp4(Plain):
    """[experts, out, in / 32, 16] bytes of two numbers each. Each 32 numbers share a power of two."""

    scales: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups, size = self.values.shape
        return experts, groups * size * 2, outputs

    def fault(self) -> str | None:
        is_packed = self.values.dtype == "U8" and self.scales.dtype in EXPONENT_TYPES and len(self.values.shape) == 4
        fits = is_packed and self.scales.shape == self.values.shape[:-1]
        return None if fits else f"{self.values.name} and {self.scales.name} do not have the types and shapes of MXFP4"

    def read(self) -> np.ndarray:
        """In bf16, which holds each value exactly."""
        x = np.empty(self.shape, jnp.bfloat16)
        for expert, (packed, scales) in enumerate(zip(self.values.read(), scale_values(self.scales), strict=True)):
            x[expert] = (BYTE_VALUES[packed] * scales[..., None, None]).reshape(len(packed), -1).T
        return x


def with_scales(stored: Sequence[Stored], block: Block) -> Iterator[Plain]:
    """The tensors of the model before it was quantised."""
    by_name = {each.name: each for each in stored}
    for each in stored:
        stem, _, ending = each.name.rpartition("_")
        if f"{each.name}_scale_inv" in by_name:
            yield BlockFp8(each.name, each, by_name[f"{each.name}_scale_inv"], block)
        elif ending == "blocks" and f"{stem}_scales" in by_name:
            yield Mxfp4(stem, each, by_name[f"{stem}_scales"])
        elif ending == "scales" and f"{stem}_blocks" in by_name:
            continue
        elif ending != "inv" or each.name.removesuffix("_scale_inv") not in by_name:
            yield Plain(each.name, each)
