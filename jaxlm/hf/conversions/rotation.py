"""Rotary positions. transformers 5 nests in `rope_parameters` what 4 spreads over several keys, and reads both."""

import math
from dataclasses import asdict, replace
from typing import Any

from jaxlm.base.errors import either
from jaxlm.config.rotation import SCALING_KEYS, attention_factor
from jaxlm.config.schema import ModelConfig, RopeScaling
from jaxlm.hf.conversions.base import Conversion, Keys, Settings, Values, is_number
from jaxlm.hf.conversions.derived import attention_scale
from jaxlm.hf.conversions.layers import FULL, SLIDING

ORIGINAL = "original_max_position_embeddings"
FRACTION = "partial_rotary_factor"
THEIR_NAMES = {"original_length": ORIGINAL, "short_factors": "short_factor", "long_factors": "long_factor"}
REQUIRED = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "linear": ("factor",),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}
MSCALES = ("mscale", "mscale_all_dim")
UNSCALED = asdict(RopeScaling())


def rope_key(theirs: Settings) -> str:
    return "rope_scaling" if theirs["rope_scaling"] else "rope_parameters"


def as_rope(theirs: Settings, key: str, stated: Any) -> Values:
    """With one name for its kind, and no nulls."""
    if stated and not isinstance(stated, dict):
        raise theirs.refusal(key, "It must be an object, with a rope_type.")
    rope = {name: value for name, value in (stated or {}).items() if value is not None}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def stated_rope(theirs: Settings) -> Values:
    return as_rope(theirs, rope_key(theirs), theirs[rope_key(theirs)])


def mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def read_scaling(theirs: Settings, rope: Values, model: ModelConfig) -> Values:
    """Our `rope_scaling`, from one set of their parameters."""
    key = rope_key(theirs)
    kind = str(rope.get("rope_type", "default"))
    if kind not in ("default", *SCALING_KEYS):
        raise theirs.refusal(key, f"Its rope_type must be {either(['default', *SCALING_KEYS])}.")
    ours = () if kind == "default" else ("factor", *SCALING_KEYS[kind])
    names = {THEIR_NAMES.get(name, name): name for name in ours}
    known = ("rope_type", "rope_theta", FRACTION, ORIGINAL, *names, *(MSCALES if kind == "yarn" else ()))
    for name in rope:
        if name not in known:
            raise theirs.refusal(key, f"Its {name} is no part of the rope_type {kind}.")
    if kind == "default":
        return UNSCALED
    for name in REQUIRED[kind]:
        if name not in rope:
            raise theirs.refusal(key, f"The rope_type {kind} needs {name}.")
    if not all(is_number(rope[name]) and rope[name] >= 0 for name in ("factor", ORIGINAL, *MSCALES) if name in rope):
        raise theirs.refusal(key, "Its factors and lengths must be numbers from 0 up.")

    original = theirs.count(ORIGINAL) if theirs.get(ORIGINAL) else rope.get(ORIGINAL) or model.max_positions
    rope = {"factor": max(model.max_positions / original, 1)} | rope | {ORIGINAL: original}
    if all(rope.get(name) for name in MSCALES):
        whole, of_scores = (mscale(rope["factor"], rope[name]) for name in MSCALES)
        rope.setdefault("attention_factor", whole / of_scores)
    return UNSCALED | {"kind": kind} | {name: rope[spelt] for spelt, name in names.items() if spelt in rope}


def write_scaling(scaling: RopeScaling) -> Values | None:
    if scaling == RopeScaling():
        return None
    values = {name: getattr(scaling, name) for name in ("factor", *SCALING_KEYS[scaling.kind])}
    if math.isclose(attention_factor(scaling), attention_factor(replace(scaling, attention_factor=None))):
        values.pop("attention_factor", None)
    if scaling.truncate:
        values.pop("truncate", None)
    listed = {THEIR_NAMES.get(name, name): list(x) if isinstance(x, tuple) else x for name, x in values.items()}
    return {"rope_type": scaling.kind} | listed


def check_whole_heads_turn(theirs: Settings, rope: Values) -> None:
    if rope.get(FRACTION, 1) != 1:
        raise theirs.refusal(rope_key(theirs), f"Only GPT-NeoX and Phi-3 have a {FRACTION}.")


def rotation_keys(theta: float) -> dict[str, tuple[Any, ...]]:
    return {
        "rope_theta": (theta, "rope_theta"),
        "rope_scaling": (None, "rope_scaling"),
        "rope_parameters": (None, "rope_theta", "rope_scaling"),
    }


def rotation(theta: float = 10_000.0, fraction: float | None = None, scaling: Values | None = None) -> Conversion:
    """One rotation for all layers, with these defaults. With no `fraction`, the family turns whole heads."""

    def read(theirs: Settings, model: ModelConfig) -> Values:
        rope = stated_rope(theirs) or scaling or {}
        if not fraction:
            check_whole_heads_turn(theirs, rope)
        ours = {"rope_theta": rope.get("rope_theta", theirs["rope_theta"])}
        ours["rope_scaling"] = read_scaling(theirs, rope, model)
        return ours | ({"rotary_fraction": rope.get(FRACTION, theirs[FRACTION])} if fraction else {})

    def write(model: ModelConfig) -> Values:
        unscaled = {"rope_type": "default"} if scaling else None  # where null would mean the family's scaling
        values = {"rope_theta": model.rope_theta, "rope_scaling": write_scaling(model.rope_scaling) or unscaled}
        return values | ({FRACTION: model.rotary_fraction} if fraction else {})

    keys = rotation_keys(theta) | {ORIGINAL: (None, "rope_scaling")}
    return Conversion(keys | ({FRACTION: (fraction, "rotary_fraction")} if fraction else {}), read, write)


def rotation_by_layer_type(theta: float, window_key: str = "", window_theta: float | None = None) -> Conversion:
    """The flat spelling scales only global layers. With no `window_key`, it gives all layers one base."""

    def read(theirs: Settings, model: ModelConfig) -> Values:
        stated = as_rope(theirs, "rope_parameters", theirs["rope_parameters"])
        by_type = stated if stated.keys() <= {FULL, SLIDING} else {FULL: stated}
        full = as_rope(theirs, "rope_parameters", by_type.get(FULL))
        full |= as_rope(theirs, "rope_scaling", theirs["rope_scaling"])
        sliding = as_rope(theirs, "rope_parameters", by_type.get(SLIDING))
        for rope in (full, sliding):
            check_whole_heads_turn(theirs, rope)
            if not rope.get("truncate", True):
                raise theirs.refusal(rope_key(theirs), "transformers passes over truncate in this family.")
        base = full.get("rope_theta", theirs["rope_theta"])
        window_base = sliding.get("rope_theta", theirs[window_key] if window_key else base)
        scaling = read_scaling(theirs, full, model)
        window_scaling = read_scaling(theirs, sliding, model)
        is_scaled = window_scaling != UNSCALED
        if is_scaled and (window_base, window_scaling) != (base, scaling):
            raise theirs.refusal("rope_parameters", "Sliding layers must be unscaled, or rotate as the others do.")
        has_own = model.sliding_window and not is_scaled
        return {"rope_theta": base, "rope_scaling": scaling, "window_rope_theta": window_base if has_own else None}

    def write(model: ModelConfig) -> Values:
        scaling = write_scaling(model.rope_scaling)
        window_base = model.window_rope_theta or model.rope_theta
        plain = {"rope_type": "default", "rope_theta": window_base}
        full = plain | (scaling or {}) | {"rope_theta": model.rope_theta}
        sliding = full if model.sliding_window and not model.window_rope_theta else plain
        flat = {"rope_theta": model.rope_theta, "rope_scaling": scaling}
        flat |= {window_key: window_base} if window_key else {}
        return flat | {"rope_parameters": {FULL: full, SLIDING: sliding}}

    keys = rotation_keys(theta) | {"rope_parameters": (None, "rope_theta", "rope_scaling", "window_rope_theta")}
    return Conversion(keys | ({window_key: (window_theta, "window_rope_theta")} if window_key else {}), read, write)


def read_longrope(theirs: Settings, model: ModelConfig) -> Values:
    """Phi-3 has no other scaling, and its early configs call this one `su` or `yarn`."""
    rope = stated_rope(theirs)
    kind = rope.get("rope_type", "default")
    if kind not in ("default", "longrope", "su", "yarn"):
        raise theirs.refusal(rope_key(theirs), "Phi-3 has only longrope.")
    renamed = rope | {"rope_type": "default" if kind == "default" else "longrope"}
    return PARTIAL_ROTATION.read(Settings(theirs | {rope_key(theirs): renamed}, theirs.source), model)


def write_longrope(model: ModelConfig) -> Values:
    """transformers 4 allows Phi-3 three keys in `rope_scaling`, and takes the factor from the two lengths."""
    values = PARTIAL_ROTATION.write(model)
    rope = values["rope_scaling"]
    if rope is None:
        return values | {ORIGINAL: model.max_positions}
    original = rope.pop(ORIGINAL, model.max_positions)
    rope["type"] = rope.pop("rope_type")
    if math.isclose(rope["factor"], model.max_positions / original):
        del rope["factor"]
    return values | {ORIGINAL: original}


def read_scaled_scores(theirs: Settings, model: ModelConfig) -> Values:
    """DeepSeek's YaRN sharpens whole scores, and not only their rotated part."""
    weight = stated_rope(theirs).get("mscale_all_dim")
    scale = model.head_dim**-0.5 * mscale(model.rope_scaling.factor, weight) ** 2 if weight else None
    return {"attention_scale": scale}


def write_scaled_scores(model: ModelConfig) -> Values:
    scaling = model.rope_scaling
    rope = write_scaling(scaling)
    of_scores = math.sqrt(attention_scale(model) * math.sqrt(model.head_dim))
    if not rope or scaling.kind != "yarn" or scaling.factor == 1 or math.isclose(of_scores, 1):
        return {}
    rope.pop("attention_factor", None)
    for name, value in zip(MSCALES, (of_scores * attention_factor(scaling), of_scores), strict=True):
        rope[name] = round((value - 1) / (mscale(scaling.factor, 1) - 1), 12)
    return {"rope_scaling": rope}


ROTATION = rotation()
PARTIAL_ROTATION = rotation(fraction=1.0)
LONGROPE_KEYS: Keys = {**PARTIAL_ROTATION.keys, ORIGINAL: (4096, "rope_scaling")}
LONGROPE = Conversion(LONGROPE_KEYS, read_longrope, write_longrope)
YARN_SCALES_SCORES = Conversion({}, read_scaled_scores, write_scaled_scores)  # it follows ROTATION
