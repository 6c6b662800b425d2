"""Reads transformers' `config.json` as our model's settings, and writes it from them."""

import dataclasses
import operator
import re
from collections.abc import Mapping
from typing import Any

from jaxlm.base.account import Account, Unsupported
from jaxlm.base.errors import ConfigError, either
from jaxlm.config.load import override
from jaxlm.config.model import DROPOUT_KEYS, TRAINING_KEYS, resolve_model
from jaxlm.config.moe import MOE_TRAINING_KEYS
from jaxlm.config.objectives import CAUSAL, for_objective, named_spec, objective_spec
from jaxlm.config.schema import Config, ModelConfig, RopeScaling
from jaxlm.config.schema.implications import unread_keys
from jaxlm.hf.families import ACTIVATIONS, FAMILIES, LLAMA3_KEYS, Family

READ_AS = {"model_type": "The options that the family fixes", "rope_parameters": "model.rope_theta and its scaling"}
NO_EFFECT = {
    r"_.*|architectures|transformers_version|transformers\.js_config|is_llama_config": "It describes the file.",
    r"(torch_)?dtype": "Weights are read in the type that they have, and trained in fp32.",
    r"(bos|eos|pad|sep|unk)_token_id|tokenizer_class": "Special tokens come from the tokenizer.",
    r"summary_.*|classifier_dropout|id2label|label2id|num_labels|problem_type": "It belongs to a classifier's head.",
    r"task_specific_params|use_cache|output_.*|return_dict|is_decoder": "It is a choice for inference in transformers.",
    r"pretraining_tp|reorder_and_upcast_attn|gradient_checkpointing|attn_implementation|chunk_size_feed_forward": (
        "It chooses how the same function is computed."
    ),
    r"n_ctx|attention_probs_dropout_prob|hidden_dropout_prob": "transformers does not read it for this family.",
}
# An unknown key with one of these words, and a value, is taken for an option of some other architecture.
ARCHITECTURE_WORDS = re.compile(
    r"softcap|window|rope|rotary|alibi|position|expert|moe|multiplier|scal|clip|bias|norm|quant|attention|attn|head"
    r"|layer|activation|residual|dropout|encoder"
)


def family_of(settings: Mapping[str, Any], source: object) -> Family:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        found = "has no model_type" if kind is None else f"has the model_type {kind!r}"
        raise ConfigError(f"{source} {found}. The families that jaxlm knows are {', '.join(FAMILIES)}.")
    if isinstance(code := settings.get("auto_map"), dict) and any(key.startswith("AutoModel") for key in code):
        raise ConfigError(
            f"{source} has an auto_map, so the model is defined by code of its own, which jaxlm never runs. "
            f"If it is a plain {FAMILIES[kind].title} model, copy its folder and take auto_map out of config.json."
        )
    return FAMILIES[kind]


def unfold_rotation(settings: dict[str, Any], source: object) -> None:
    """transformers 5 nests in `rope_parameters` what 4 spreads over three keys."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    nested = settings.get(key) or {}
    rope = dict(nested) if isinstance(nested, dict) else {"type": nested}
    settings.pop("rope_parameters", None)
    settings |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "llama3" and set(rope) == set(LLAMA3_KEYS):
        settings["rope_scaling"] = {ours: rope[theirs] for theirs, ours in LLAMA3_KEYS.items()}
    elif kind != "default" or rope:
        raise Unsupported(source, key, nested, f"It has plain rotation, and llama3 with {', '.join(LLAMA3_KEYS)}.")


def unfold_window(settings: dict[str, Any], source: object) -> None:
    """Qwen has a switch for its window, and two ways to say which layers lack it."""
    layers = settings["num_hidden_layers"]
    kinds = settings.pop("layer_types", None)
    full = settings["max_window_layers"]
    if kinds is not None:
        listed = kinds if isinstance(kinds, list) else []
        full = listed.count("full_attention")
        if kinds != ["full_attention"] * full + ["sliding_attention"] * (len(listed) - full):
            raise Unsupported(source, "layer_types", kinds, "Only the first layers can do without the window.")
    is_used = settings.pop("use_sliding_window", False) and settings["sliding_window"]
    if not is_used or (isinstance(full, int) and isinstance(layers, int) and full >= layers):
        settings["sliding_window"] = None
        full = 0
    settings["max_window_layers"] = full


def objective_of(family: Family, settings: Mapping[str, Any]) -> str:
    named = (objective for objective, (kind, _) in family.heads.items() if kind in str(settings.get("architectures")))
    return next(named, next(iter(family.heads), CAUSAL))


def image_settings(settings: Mapping[str, Any], source: object) -> dict[str, Any]:
    size = settings["image_size"]
    labels = settings["id2label"] or {"0": "LABEL_0", "1": "LABEL_1"}
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        raise Unsupported(source, "id2label", labels, "It must name each class, from 0 up.")
    sides = dict(zip(("model.image.height", "model.image.width"), size, strict=False)) if isinstance(size, list) else {}
    return sides | {"model.image.labels": tuple(labels[str(i)] for i in range(len(labels)))}


def read_config(given: Mapping[str, Any], source: object) -> tuple[ModelConfig, Account]:
    family = family_of(given, source)
    account = Account(states_model=True)
    stated = {family.aliases.get(key, key): value for key, value in given.items()}
    unfold_rotation(stated, source)
    settings = {key: default for key, (default, *_) in family.keys.items()} | stated
    if "max_window_layers" in family.keys:
        unfold_window(settings, source)

    objective = objective_of(family, given)
    spec = named_spec(objective)
    unread = unread_keys(objective)
    account.values |= {f"model.{key}": value for key, value in family.fixed.items() if f"model.{key}" not in unread}
    for key, (_, *ours) in family.keys.items():
        value = settings[key]
        if value is None and ours[0] in ("vocab_size", "max_positions"):
            raise ConfigError(f"{source} has null for {key}. Give the number.")
        if ours == ["activation"] and (value := ACTIVATIONS.get(str(value))) is None:
            raise Unsupported(source, key, settings[key], f"It has {either(ACTIVATIONS)}.")
        for name in ours:
            if ours == ["rope_scaling"] and not value:
                value = dataclasses.asdict(RopeScaling())
            account.values[f"model.{name}"] = value
            if key not in stated and settings[key] is not None:
                account.assume(f"model.{name}", value, f"{key} is absent, so this is transformers' default.")

    account.values |= {"objective": objective} | (image_settings(settings, source) if spec.reads_images else {})

    for spelt, value in given.items():
        key = family.aliases.get(spelt, spelt)
        if key in family.keys:
            account.note(spelt, "mapped", " and ".join(f"model.{name}" for name in family.keys[key][1:]))
        elif key == "model_type" or key not in settings:  # unfolded above
            account.note(spelt, "mapped", READ_AS.get(key, "model.sliding_window and model.full_attention_layers"))
        else:
            note_other(account, family, key, value, source)
    if "partial_rotary_factor" not in family.keys and settings.get("partial_rotary_factor") not in (None, 1):
        raise Unsupported(source, "partial_rotary_factor", settings["partial_rotary_factor"], "Only GPT-NeoX has it.")
    try:
        model = spec.resolve_model(for_objective(override(Config(), account.values).model, objective))
        model = dataclasses.replace(model, max_positions=spec.fixed_length(model) or model.max_positions)
        return resolve_model(model), account
    except ConfigError as error:
        ours = re.findall(r"model\.((?:moe\.|image\.)?\w+)", str(error))
        theirs = [key for key, (_, *names) in family.keys.items() if set(names) & set(ours[:1])]
        raise ConfigError(f"{source}, at {either(theirs or ['its sizes'])}: {error}") from None


def note_other(account: Account, family: Family, key: str, value: Any, source: object) -> None:
    only = {"partial_rotary_factor": 1, "is_causal": True, **family.only}
    if key == "layer_types" and isinstance(value, list) and "sliding_window" not in family.keys:
        only[key] = ["full_attention"] * len(value)
    if key in only and value != only[key]:
        raise Unsupported(source, key, value, f"For {family.title} it has only {only[key]}.")
    if key in only:
        account.note(key, "no_effect", "That is how the model always is.")
    elif reason := next((why for name, why in {**family.unread, **NO_EFFECT}.items() if re.fullmatch(name, key)), None):
        account.note(key, "no_effect", reason)
    elif value and ARCHITECTURE_WORDS.search(key):
        raise Unsupported(source, key, value, f"If the model is a plain {family.title}, take that key out of a copy.")
    else:
        account.note(key, "unsupported", f"It is no setting of {family.title}, and transformers passes over it too.")
        if value:
            account.warnings.append(f"{source} has the key {key}, which is no setting of {family.title}: left out.")


def as_family(model: ModelConfig, kind: str) -> dict[str, Any]:
    """The family's nearest settings, in the spelling that transformers 4 and 5 both read."""
    family = FAMILIES[kind]
    settings: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    if model.objective in family.heads:
        settings["architectures"] = [family.heads[model.objective][0] if model.next_sentence else "BertForMaskedLM"]
    for key, (_, ours, *_) in family.keys.items():
        value = operator.attrgetter(ours)(model)
        if ours == "activation":
            value = next(theirs for theirs, name in ACTIVATIONS.items() if name == value)
        elif ours == "rope_scaling":
            scaling = {theirs: getattr(value, name) for theirs, name in LLAMA3_KEYS.items()}
            value = None if value.factor == 1 else {"rope_type": "llama3", **scaling}
        settings[key] = value or 0.0 if ours in DROPOUT_KEYS else value
    if objective_spec(model).reads_images:
        image = model.image
        labels = [*image.labels, *(f"LABEL_{i}" for i in range(len(image.labels), image.classes))]
        settings["id2label"] = {str(i): name for i, name in enumerate(labels)}
        settings["label2id"] = {name: i for i, name in enumerate(labels)}
        settings["image_size"] = image.height if image.height == image.width else [image.height, image.width]
    if "max_window_layers" in settings:
        settings["use_sliding_window"] = bool(model.sliding_window)
    if kind == "gpt_neox":
        settings |= {old: settings.pop(new) for old, new in family.aliases.items()}
    return settings


def obstacles(model: ModelConfig, kind: str) -> list[str]:
    """What the family cannot express: whatever does not come back from its settings."""
    if FAMILIES[kind].heads_divide_width and model.width % model.heads:
        return [f"model.heads ({model.heads}), which does not divide model.width ({model.width})"]
    if bool(model.moe.experts) != ("num_local_experts" in FAMILIES[kind].keys):
        return [f"model.moe.experts ({model.moe.experts})"] * len(FAMILIES)
    try:
        back = read_config(as_family(model, kind), kind)[0]
    except ConfigError:  # the family derives a head size that it cannot rotate
        return [f"model.head_dim ({model.head_dim})"] * len(FAMILIES)
    if model.rope_scaling.factor == 1:
        back = dataclasses.replace(back, rope_scaling=model.rope_scaling)
    keys = [key for key in vars(model) if key not in (*TRAINING_KEYS, "moe", "image", "next_sentence")]
    keys += [f"moe.{key}" for key in vars(model.moe) if key not in MOE_TRAINING_KEYS]
    values = {key: operator.attrgetter(key)(model) for key in keys}
    return [f"model.{key} ({value})" for key, value in values.items() if value != operator.attrgetter(key)(back)]


def exact_family(model: ModelConfig, preferred: str | None = None) -> str:
    kinds = [kind for kind, f in FAMILIES.items() if f.is_exported and model.objective in (f.heads or [CAUSAL])]
    if not kinds:
        raise ConfigError(
            f"transformers has no class for a {model.objective} model like this. Use it with jaxlm index and search."
        )
    lacking = {kind: obstacles(model, kind) for kind in sorted(kinds, key=lambda kind: kind != preferred)}
    ranked = sorted(lacking, key=lambda kind: len(lacking[kind]))
    if not lacking[ranked[0]]:
        return ranked[0]
    nearest = (kind for kind in ranked if len(lacking[kind]) == len(lacking[ranked[0]]))
    raise ConfigError(
        "No family of transformers expresses this model exactly, so it cannot be exported. Of the nearest, "
        + "; ".join(f"{FAMILIES[kind].title} cannot have {' or '.join(lacking[kind])}" for kind in nearest)
        + f". jaxlm eval {'and jaxlm generate take' if objective_spec(model).is_decoder else 'takes'} it as it is."
    )
