"""What sets one layer of a model apart from another."""

import re
from typing import Literal, NamedTuple

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import ModelConfig

RotationKind = Literal["usual", "window", "none"]
Cycle = list[range]  # layers that one loop runs: for each block of its body, the layers that it takes in turn


class LayerKind(NamedTuple):
    """Layers of one kind differ only in their weights, so they can share a program."""

    attends: bool
    window: int | None
    rotation: RotationKind
    is_sparse: bool


def kind_of(model: ModelConfig, layer: int) -> LayerKind:
    window = window_of(model, layer)
    return LayerKind(has_attention(model, layer), window, rotation_of(model, layer), is_sparse(model, layer))


def block_count(model: ModelConfig) -> int:
    """The blocks of multi-token prediction are numbered after the layers, and are of the last one's kind."""
    return model.layers + model.mtp.depth


def letter_of(model: ModelConfig, pattern: str, layer: int) -> str:
    return pattern[min(layer, model.layers - 1) % len(pattern)]


def has_attention(model: ModelConfig, layer: int) -> bool:
    if model.attention_pattern in ("all", "none"):
        return model.attention_pattern == "all"
    layer = min(layer, model.layers - 1)
    share, every = map(int, model.attention_pattern[1:].split("M"))
    return layer < model.layers / share or (layer + 1) % every == 0


def is_sparse(model: ModelConfig, layer: int) -> bool:
    layer = min(layer, model.layers - 1)
    return bool(model.moe.experts) and layer >= model.moe.dense_layers and (layer + 1) % model.moe.every == 0


def window_of(model: ModelConfig, layer: int) -> int | None:
    is_local = layer >= model.full_attention_layers and letter_of(model, model.window_pattern or "L", layer) == "L"
    return model.sliding_window if is_local else None


def rotation_of(model: ModelConfig, layer: int) -> RotationKind:
    if model.positions != "rope" or letter_of(model, model.rope_pattern or "R", layer) == "N":
        return "none"
    return "window" if model.window_rope_theta and window_of(model, layer) else "usual"


def cycles(model: ModelConfig) -> list[Cycle]:
    """Cuts the layers into stretches in which their kinds repeat, each as long as it can be."""
    kinds = [kind_of(model, layer) for layer in range(model.layers)]

    def repeated_until(start: int, period: int) -> int:
        end = start + period
        while kinds[end : end + period] == kinds[start : start + period]:
            end += period
        return end

    found = []
    start = 0
    while start < model.layers:
        ends = {period: repeated_until(start, period) for period in range(1, model.layers - start + 1)}
        period = max((each for each, end in ends.items() if end > start + each), key=ends.__getitem__, default=1)
        found.append([range(start + i, ends[period], period) for i in range(period)])
        start = ends[period]
    return found


def check_layer_kinds(model: ModelConfig) -> None:
    if not re.fullmatch(r"all|none|F[1-9]\d{0,5}M[1-9]\d{0,5}", model.attention_pattern):
        raise ConfigError(f"model.attention_pattern ({model.attention_pattern}) must be all, none, or like F4M2.")
    if model.full_attention_layers and not (model.sliding_window and model.full_attention_layers < model.layers):
        raise ConfigError(
            f"model.full_attention_layers ({model.full_attention_layers}) needs a model.sliding_window, and fewer "
            f"than model.layers ({model.layers}). Set it to 0."
        )
    for key, letters, example in (("window_pattern", "LG", "LLLG"), ("rope_pattern", "RN", "RRRN")):
        pattern = getattr(model, key)
        if pattern is not None and not re.fullmatch(f"[{letters}]+", pattern):
            raise ConfigError(
                f"model.{key} ({pattern}) must be of the letters {' and '.join(letters)}, like {example}."
            )
    if model.window_pattern and not model.sliding_window:
        raise ConfigError("model.window_pattern does nothing without model.sliding_window. Set that too, or neither.")
    if model.window_pattern and model.full_attention_layers:
        raise ConfigError("model.window_pattern and model.full_attention_layers both choose layers. Keep one.")
