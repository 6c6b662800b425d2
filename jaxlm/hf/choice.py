"""Writes our model's settings as a family's `config.json`, and chooses the family that expresses it exactly."""

import operator
from dataclasses import replace
from typing import Any

from jaxlm.base.account import Unsupported
from jaxlm.base.errors import ConfigError
from jaxlm.config.model import DROPOUT_KEYS
from jaxlm.config.moe import expert_width
from jaxlm.config.objectives import CAUSAL, objective_spec
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.canonical import canonical, differing_keys
from jaxlm.hf.config import read_config
from jaxlm.hf.families import FAMILIES

MOST_NAMED = 4  # of the nearest families


def as_family(model: ModelConfig, kind: str) -> dict[str, Any]:
    """The family's nearest settings, in the spelling that transformers 4 and 5 both read."""
    family = FAMILIES[kind]
    model = canonical(model)
    if model.moe.experts and not family.keys_for("moe.mlp_width"):
        model = replace(model, mlp_width=expert_width(model))
    settings: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    if model.objective in family.heads:
        settings["architectures"] = [family.heads[model.objective][0] if model.next_sentence else "BertForMaskedLM"]
    for key, (_, ours, *_) in family.keys.items():
        value = operator.attrgetter(ours)(model)
        settings[key] = value or 0.0 if ours in DROPOUT_KEYS else value
    for conversion in family.conversions:
        settings |= conversion.write(model)
    if family.exports_aliases:
        settings |= {old: settings.pop(new) for old, new in family.aliases.items()}
    return settings


def obstacles(model: ModelConfig, kind: str) -> list[str]:
    """What the family cannot express: whatever does not come back from its settings."""
    family = FAMILIES[kind]
    far = len(FAMILIES)  # so that any family of the right kind counts as nearer
    if family.heads_divide_width and model.width % model.heads:
        return [f"model.heads ({model.heads}), which does not divide model.width ({model.width})"]
    if bool(model.mla.kv_rank) != bool(family.keys_for("mla.kv_rank")):
        return [described(model, "mla.kv_rank")] * 2 * far
    if not model.mla.kv_rank and bool(model.moe.experts) != bool(family.keys_for("moe.experts")):
        return [described(model, "moe.experts")] * far
    if family.keys_for("token_types") and not model.token_types:  # transformers always looks one up
        return [described(model, "token_types")]
    try:
        back = read_config(as_family(model, kind), kind)[0]
    except Unsupported as error:
        return [described(model, family.all_keys[error.key][1])] * (far // 2)
    except ConfigError:  # it derives a head size that it cannot rotate, or fixes a bias that would do nothing
        return [described(model, "moe.top_k" if model.mla.kv_rank else "head_dim")] * far
    return [described(model, key) for key in differing_keys(model, back)]


def described(model: ModelConfig, key: str) -> str:
    if key == "window_pattern" and model.full_attention_layers:
        key = "full_attention_layers"
    value = model.rope_scaling.kind if key == "rope_scaling" else operator.attrgetter(key)(model)
    return f"model.{key} ({value})"


def exact_family(model: ModelConfig, preferred: str | None = None) -> str:
    kinds = [kind for kind, f in FAMILIES.items() if f.is_exported and model.objective in (f.heads or [CAUSAL])]
    if not kinds:
        raise ConfigError(
            f"transformers has no class for a {model.objective} model like this. Use it with jaxlm index and search."
        )
    if model.rope_scaling.kind == "longrope":  # only Phi-3's class renews its cache where the long factors set in
        preferred = preferred or "phi3"
    lacking = {}
    for kind in sorted(kinds, key=lambda kind: kind != preferred):
        lacking[kind] = obstacles(model, kind)
        if not lacking[kind]:
            return kind
    fewest = min(map(len, lacking.values()))
    nearest = [kind for kind in lacking if len(lacking[kind]) == fewest][:MOST_NAMED]
    reasons = (f"{FAMILIES[kind].title} cannot have {' or '.join(dict.fromkeys(lacking[kind]))}" for kind in nearest)
    raise ConfigError(
        "No family of transformers expresses this model exactly, so it cannot be exported. Of the nearest, "
        + "; ".join(reasons)
        + f". jaxlm eval {'and jaxlm generate take' if objective_spec(model).is_decoder else 'takes'} it as it is."
    )
