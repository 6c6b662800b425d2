"""Reads transformers' `config.json` as our model's settings."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxlm.base.account import Account, Unsupported
from jaxlm.base.errors import ConfigError, either
from jaxlm.config.load import override
from jaxlm.config.model import resolve_model
from jaxlm.config.objectives import CAUSAL, for_objective, named_spec
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.config.schema.implications import unread_keys
from jaxlm.hf.conversions.base import Settings
from jaxlm.hf.conversions.experts import sparse_layers
from jaxlm.hf.families import FAMILIES, SYNONYMS, WITH_VISION
from jaxlm.hf.families.family import Family
from jaxlm.hf.other_keys import note_other_key
from jaxlm.hf.vision import note_vision, text_settings

MOST_LAYERS = 2**16  # conversions list them
NEVER_NULL = ("vocab_size", "max_positions", "mla.kv_rank")


def kind_of(settings: Mapping[str, Any], source: object) -> str:
    """The key in `FAMILIES`."""
    kind = settings.get("model_type")
    kinds = {name: name for name in FAMILIES} | SYNONYMS | WITH_VISION
    if not isinstance(kind, str) or kind not in kinds:
        found = "has no model_type" if kind is None else f"has the model_type {kind!r}"
        raise ConfigError(f"{source} {found}. The families that jaxlm knows are {', '.join(kinds)}.")
    return kinds[kind]


def check_own_code(family: Family, settings: Mapping[str, Any], source: object) -> None:
    code = settings.get("auto_map")
    if not isinstance(code, dict) or not any(key.startswith("AutoModel") for key in code):
        return
    # A model that was tuned from another names the code as REPOSITORY--CLASS.
    if not family.own_code or str(code.get("AutoModelForCausalLM")).rpartition("--")[2] != family.own_code:
        raise ConfigError(
            f"{source} has an auto_map, so the model is defined by code of its own, which jaxlm never runs. "
            f"If it is a plain {family.title} model, copy its folder and take auto_map out of config.json."
        )


def objective_of(family: Family, settings: Mapping[str, Any]) -> str:
    named = (objective for objective, (kind, _) in family.heads.items() if kind in str(settings.get("architectures")))
    return next(named, next(iter(family.heads), CAUSAL))


def read_config(given: Mapping[str, Any], source: object) -> tuple[ModelConfig, Account]:
    family = FAMILIES[kind_of(given, source)]
    if given["model_type"] in WITH_VISION:
        model, account = read_config(text_settings(given, source), source)
        note_vision(account, given, source)
        return model, account

    check_own_code(family, given, source)
    stated = {family.aliases.get(key, key): value for key, value in given.items()}
    theirs = Settings({key: default for key, (default, *_) in family.all_keys.items()} | stated, source)
    for key, (_, ours, *_) in family.keys.items():
        if theirs[key] is None and ours in NEVER_NULL:
            raise ConfigError(f"{source} has null for {key}. Give the number.")
    objective = objective_of(family, given)
    spec = named_spec(objective)
    try:
        account = Account(read_values(family, theirs, objective), states_model=True)
        model = model_of(account.values)
        note_keys(account, family, model, theirs, given)
        note_defaults(account, family, stated)
        if "model.moe.experts" in account.values and not sparse_layers(model):
            for key in [key for key in account.values if key.startswith("model.moe.")]:
                account.drop(key, "No layer is sparse.")
        model = spec.resolve_model(for_objective(model_of(account.values), objective))
        model = dataclasses.replace(model, max_positions=spec.fixed_length(model) or model.max_positions)
        return resolve_model(model), account
    except Unsupported:
        raise
    except ConfigError as error:
        ours = re.search(r"model\.((?:moe\.|mla\.|mtp\.|image\.)?\w+)", str(error))
        keys = family.keys_for(ours[1]) if ours else []
        keys = [key for key in keys if key in stated] or keys[:1]
        raise ConfigError(f"{source}, at {either(keys or ['its sizes'])}: {error}") from None


def model_of(values: Mapping[str, Any]) -> ModelConfig:
    return override(Config(), values).model


def read_values(family: Family, theirs: Settings, objective: str) -> dict[str, Any]:
    """By our dotted keys."""
    unread = unread_keys(objective)
    values = {f"model.{key}": value for key, value in family.fixed.items() if f"model.{key}" not in unread}
    for key, (default, *ours) in family.keys.items():
        is_off = theirs[key] is None and isinstance(default, bool)
        values |= {f"model.{name}": False if is_off else theirs[key] for name in ours}
    if (layers := model_of(values).layers) > MOST_LAYERS:
        raise ConfigError(f"model.layers would be {layers:,}, past the limit of {MOST_LAYERS:,}.")
    for conversion in family.conversions:
        values |= {f"model.{key}": value for key, value in conversion.read(theirs, model_of(values)).items()}
    return values | {"objective": objective}


def note_keys(account: Account, family: Family, model: ModelConfig, theirs: Settings, given: Mapping[str, Any]) -> None:
    keys = family.all_keys
    for spelt in given:
        key = family.aliases.get(spelt, spelt)
        if key in keys:
            account.note(spelt, "mapped", " and ".join(f"model.{name}" for name in keys[key][1:]))
        elif key == "model_type":
            account.note(spelt, "mapped", "The options that the family fixes")
        else:
            note_other_key(account, family, model, theirs, key)


def note_defaults(account: Account, family: Family, stated: Mapping[str, Any]) -> None:
    keys = family.all_keys
    decided = {name for key in stated if key in keys for name in keys[key][1:]}
    for key, (default, *ours) in keys.items():
        for name in ours:
            if default is not None and name not in decided and account.values.get(f"model.{name}") is not None:
                account.assumed[f"model.{name}"] = f"{key} is absent, so this is transformers' default."
