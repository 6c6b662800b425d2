"""Which layers have a window, and which rotate. transformers lists every layer, and we give a pattern."""

from collections.abc import Mapping
from typing import Any

from jaxlm.config.layer_kinds import rotation_of, window_of
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.conversions.base import Conversion, Settings, Values

FULL, SLIDING = "full_attention", "sliding_attention"


def shortest_period(letters: str) -> str:
    return next(letters[:n] for n in range(1, len(letters) + 1) if letters.startswith(letters[n:]))


def window_letters(model: ModelConfig) -> str:
    return "".join("L" if window_of(model, layer) else "G" for layer in range(model.layers))


def rope_letters(model: ModelConfig) -> str:
    return "".join("N" if rotation_of(model, layer) == "none" else "R" for layer in range(model.layers))


def layer_types(model: ModelConfig) -> list[str]:
    return [SLIDING if letter == "L" else FULL for letter in window_letters(model)]


def window_settings(window: Any, letters: str) -> Values:
    if not window or "L" not in letters:
        return {"sliding_window": None, "window_pattern": None}
    return {"sliding_window": window, "window_pattern": shortest_period(letters) if "G" in letters else None}


def rope_pattern(letters: str) -> str | None:
    return shortest_period(letters) if "N" in letters else None


def listed_letters(theirs: Settings, key: str, letters: Mapping[Any, str], layers: int) -> str:
    listed = theirs[key]
    if not isinstance(listed, list) or len(listed) < layers or any(kind not in list(letters) for kind in listed):
        raise theirs.refusal(key, f"It must list {' or '.join(map(str, letters))} for each of the {layers} layers.")
    return "".join(letters[kind] for kind in listed[:layers])


def listed_windows(theirs: Settings, model: ModelConfig) -> str:
    return listed_letters(theirs, "layer_types", {SLIDING: "L", FULL: "G"}, model.layers)


def every_nth(n: int, usual: str, nth: str, layers: int) -> str:
    return "".join(usual if (layer + 1) % n else nth for layer in range(layers))


def alternating_windows(window: int, period: int, period_key: str = "") -> Conversion:
    """Unless `layer_types` says otherwise, the last layer of each period is global."""

    def read(theirs: Settings, model: ModelConfig) -> Values:
        if theirs["layer_types"] is not None:
            return window_settings(theirs["sliding_window"], listed_windows(theirs, model))
        letters = every_nth(theirs.count(period_key) if period_key else period, "L", "G", model.layers)
        return window_settings(theirs["sliding_window"], letters)

    def write(model: ModelConfig) -> Values:
        # transformers makes the window's mask even where no layer uses it
        values = {"sliding_window": model.sliding_window or model.max_positions, "layer_types": layer_types(model)}
        if period_key:  # all that early versions read
            values[period_key] = window_letters(model).find("G") + 1 or model.layers + 1
        return values

    keys = {"sliding_window": (window, "sliding_window"), "layer_types": (None, "window_pattern")}
    return Conversion(keys | ({period_key: (period, "window_pattern")} if period_key else {}), read, write)


def switched_window(theirs: Settings) -> Any:
    return theirs["sliding_window"] if theirs["use_sliding_window"] else None


def write_switched_window(model: ModelConfig) -> Values:
    return {"sliding_window": model.sliding_window, "use_sliding_window": bool(model.sliding_window)}


def read_later_windows(theirs: Settings, model: ModelConfig) -> Values:
    window = switched_window(theirs)
    if theirs["layer_types"] is not None:
        letters = listed_windows(theirs, model)
    else:
        full = theirs.count("max_window_layers", least=0) if window else 0
        letters = "".join("G" if layer < full else "L" for layer in range(model.layers))
    if window and "L" in letters and "LG" not in letters:
        return {"sliding_window": window, "full_attention_layers": letters.count("G")}
    return window_settings(window, letters) | {"full_attention_layers": 0}


def write_later_windows(model: ModelConfig) -> Values:
    letters = window_letters(model)
    listed = {"layer_types": layer_types(model)} if "LG" in letters else {}
    return write_switched_window(model) | {"max_window_layers": max(letters.find("L"), 0)} | listed


def read_unrotated_layers(theirs: Settings, model: ModelConfig) -> Values:
    """A window, if it is on, goes by default to the layers without positions."""
    if theirs["no_rope_layers"] is None:
        rotations = every_nth(theirs.count("no_rope_layer_interval"), "R", "N", model.layers)
    else:
        rotations = listed_letters(theirs, "no_rope_layers", {1: "R", 0: "N"}, model.layers)
    window = switched_window(theirs)
    if theirs["layer_types"] is None:
        windows = rotations.replace("R", "G").replace("N", "L")
    else:
        windows = listed_windows(theirs, model)
        if "L" in windows and not window:
            raise theirs.refusal("layer_types", "A sliding layer needs use_sliding_window and a sliding_window.")
    return window_settings(window, windows) | {"rope_pattern": rope_pattern(rotations)}


def write_unrotated_layers(model: ModelConfig) -> Values:
    rotates = [int(letter == "R") for letter in rope_letters(model)]
    return write_switched_window(model) | {"layer_types": layer_types(model), "no_rope_layers": rotates}


SWITCHED_WINDOW = Conversion(
    {"sliding_window": (4096, "sliding_window"), "use_sliding_window": (False, "sliding_window")},
    lambda theirs, model: {"sliding_window": switched_window(theirs)},
    write_switched_window,
)
LATER_WINDOWS = Conversion(
    {
        **SWITCHED_WINDOW.keys,
        "max_window_layers": (28, "full_attention_layers"),
        "layer_types": (None, "full_attention_layers", "window_pattern"),
    },
    read_later_windows,
    write_later_windows,
)
UNROTATED_LAYERS = Conversion(
    {
        **SWITCHED_WINDOW.keys,
        "sliding_window": (None, "sliding_window"),
        "layer_types": (None, "window_pattern"),
        "no_rope_layers": (None, "rope_pattern"),
        "no_rope_layer_interval": (4, "rope_pattern"),
    },
    read_unrotated_layers,
    write_unrotated_layers,
)
