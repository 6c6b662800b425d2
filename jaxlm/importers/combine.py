"""Makes one config of the flags, the sources, their frameworks' defaults and the base, in that order of rank."""

import dataclasses
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.account import Account
from jaxlm.base.errors import ConfigError, did_you_mean
from jaxlm.base.hub import is_local
from jaxlm.config.load import override
from jaxlm.config.model import TRAINING_KEYS
from jaxlm.config.parse import walk
from jaxlm.config.resolve import LENGTH_KEYS, with_length
from jaxlm.config.schema import Config, Custom, ModelConfig, ScheduleConfig
from jaxlm.config.schema.implications import idle_keys, idle_note
from jaxlm.importers.layout import PARTS, fit_layout, settle_batch
from jaxlm.importers.recipe import ASKED, BRANCHES, PATHS, is_named, is_waived

SIZES = ("width", "layers", "heads", "vocab_size")
LENGTHS = tuple(f"train.{key}" for key in LENGTH_KEYS)
NEEDED = "model.width model.layers model.heads data.seq_len data.train optimizer.lr schedule.kind train.global_batch"
REPORTS = ("trackers.", "checkpoint.", "eval.", "stats.", "trace.", "train.log_every")
# Each of a group takes the place of the others, where those are of a lower rank.
RIVALS = (
    LENGTHS,
    ("schedule.warmup_steps", "schedule.warmup_share"),
    ("data.train", "data.mixture"),
    ("data.eval", "data.eval_sets"),
)
LARGEST = {"model.layers": 4096, "train.global_batch": 2**24, "model.": 2**24, "mesh.": 4096}


def value_of(config: Config, key: str) -> Any:
    value = operator.attrgetter(key)(config)
    if isinstance(value, Custom):
        return value.to_dict()
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def merge_accounts(accounts: Sequence[Account]) -> Account:
    result = Account(states_model=any(account.states_model for account in accounts))
    if sum(account.states_model for account in accounts) > 1:
        places = " and ".join(a.keys[0].place.rpartition(", line")[0] for a in accounts if a.states_model)
        raise ConfigError(f"{places} each state a whole model. Import one of them.")
    for account in accounts:
        for key, value in account.values.items():
            is_stated = key in result.values and key not in result.assumed
            if is_stated and key not in account.assumed and result.values[key] != value:
                raise ConfigError(f"{account.places(key)} contradicts {result.places(key)}, on {key}. Make them agree.")
            if key not in account.assumed:
                result.values[key] = value
                result.assumed.pop(key, None)
            elif key not in result.values:
                result.assume(key, value, account.assumed[key])
        result.keys += account.keys
        result.warnings += account.warnings
        result.left_open |= account.left_open
    return result


def clear_stated_parts(base: Config, account: Account, flags: Mapping[str, Any]) -> Config:
    """The base, without what would mix into a part that the sources state as a whole."""
    given = {*account.values, *flags}
    if account.states_model:
        base = replace(base, model=ModelConfig(**{key: getattr(base.model, key) for key in (*TRAINING_KEYS, *SIZES)}))
    if "schedule.kind" in account.values:
        kept = ("warmup_steps", "warmup_share") if "schedule.warmup_steps" in account.left_open else ()
        base = replace(base, schedule=ScheduleConfig(**{key: getattr(base.schedule, key) for key in kept}))
    groups = [*RIVALS, ("stages", *LENGTHS)]
    cleared = {
        key: value_of(Config(), key) for group in groups if given & set(group) for key in group if key not in given
    }
    if {"data.tokenizer", "model.vocab_size"} & set(account.values) and "model.vocab_size" not in given:
        cleared["model.vocab_size"] = None
    return override(base, cleared)


def check_values(account: Account) -> None:
    """Gives them our types. A bad one is told with its place, or left out if it is only about reports."""
    plain = {key: x for key, x in account.values.items() if not (callable(x) or key in PARTS)}
    try:
        config = override(Config(), plain)
    except ConfigError as error:
        key = next((key for key in plain if str(error).startswith((f"{key} ", f"{key}."))), "")
        message = f"{account.places(key) or 'The recipe'}: {error}"
        if not key.startswith(REPORTS):
            raise ConfigError(f"{message} Mend it, or give --config.{key}." if key else message) from None
        account.warnings.append(f"{message} It is left out.")
        account.drop(key, "jaxlm does not take this value.")
        return check_values(account)
    for key in plain:
        account.values[key] = value = value_of(config, key)
        limit = next((limit for start, limit in LARGEST.items() if key.startswith(start)), None)
        if limit and type(value) is int and value > limit:
            raise ConfigError(f"{account.places(key)}: {key} would be {value:,}, past the limit of {limit:,}.")


def combine(
    accounts: Sequence[Account], base: Config | None, flags: Mapping[str, Any], devices: int | None
) -> tuple[Config, Account]:
    account = merge_accounts(accounts)
    if base and account.assumed.get("data.seq_len"):
        account.drop("data.seq_len", "")
    for group in RIVALS:
        for key in (key for key in group if key not in flags and set(group) & set(flags)):
            account.drop(key, "A flag takes its place.")
    account.values |= {key: flags[key] for key, x in account.values.items() if key in flags and isinstance(x, str)}
    check_values(account)
    start = clear_stated_parts(base or Config(), account, flags)

    def known_values() -> Config:
        """Without the values that wait for it."""
        values = {key: x for key, x in account.values.items() if not (callable(x) or key in PARTS)}
        return override(override(start, values), flags)

    def build() -> Config:
        config = known_values()
        known = replace(config, train=replace(config.train, steps=config.train.steps or with_length(config).steps or 1))
        waiting = {key: x for key, x in account.values.items() if callable(x) and key not in flags}
        return override(config, {key: compute(known) for key, compute in waiting.items()})

    try:
        config = known_values()
        idle = idle_keys(config)
        for key in list(account.values):
            if why := idle_note(key, idle):
                account.drop(key, why)
        for note in account.keys:
            if why := idle_note(note.under, idle):
                note.status = "no_effect"
                note.note = why
                note.blocks = False
        account.keys = [note for note in account.keys if ", line" in note.place or note.status != "no_effect"]
        start = override(start, {key: value_of(Config(), key) for key in idle})
        settle_batch(account, config, devices, flags)
        config = fit_layout(account, build, devices, flags)
    except ConfigError as error:
        named = dict.fromkeys(re.findall(r"\b[a-z]+(?:\.\w+)+|stages", str(error)))
        places = [account.places(key) for key in named if key not in flags and account.places(key)]
        raise ConfigError(f"{error} The recipe has {' and '.join(places[:3])}." if places else str(error)) from None
    warn_of_mistakes(account, config, flags)
    note_the_rest(account, config, start, flags, "the base's" if base else "jaxlm's default")
    return config, account


def is_elsewhere(path: str) -> bool:
    try:
        folder = Path(path.partition("*")[0] + "_").expanduser().parent
        return "://" not in path and is_local(path) and not folder.is_dir()
    except (OSError, RuntimeError):  # too long, forbidden, or the home of a user who is not here
        return True


def warn_of_mistakes(account: Account, config: Config, flags: Mapping[str, Any]) -> None:
    for key in sorted(PATHS & {*account.values} - {*flags}):
        value = account.values[key]
        paths = [source.path for source in value] if isinstance(value, tuple) else [value]
        advice = f"Give --config.{ASKED.get(key, key)}" + (f", or mend {key} in the output." if key in ASKED else ".")
        if unknown := re.search(r"\$\{?[\w.:]+\}?", str(value)):
            account.warnings.append(f"{key} holds {unknown[0]}, which the recipe does not define. {advice}")
        elif absent := next(filter(is_elsewhere, paths), None):
            account.warnings.append(f"{key} has {absent}, whose folder is not on this machine. {advice}")
    if account.states_model and config.train.init_from and "train.init_from" not in (*account.values, *flags):
        account.warnings.append(
            f"train.init_from is the base's, and a run takes its model from there ({config.train.init_from}). "
            "Set it to the weights of this model, or to None."
        )
    if config.schedule.unit == "steps" and config.schedule.warmup_steps > (config.train.steps or math.inf):
        account.warnings.append("The warm-up is longer than the run. Set schedule.warmup_steps.")


def note_the_rest(account: Account, config: Config, start: Config, flags: Mapping[str, Any], whose: str) -> None:
    keys = [key for key, _ in walk() if ".N." not in key]
    has_length = config.stages or any(value_of(config, key) for key in LENGTHS)
    idle = idle_keys(config)
    needed = [key for key in NEEDED.split() if key != "data.train" or not config.data.mixture]
    if not has_length:
        needed.append("train.steps")
    for key in keys:
        is_open = key in account.left_open or key in needed or value_of(start, key) != value_of(Config(), key)
        if is_open and key not in account.values and not idle_note(key, idle):
            account.assumed[key] = f"{account.left_open.get(key, 'No source sets it')}, so this is {whose}."
    account.assumed = {key: why for key, why in account.assumed.items() if key not in flags}
    for note in (note for note in account.keys if note.status == "mapped" and note.targets):
        own = " and ".join(key + " (a flag takes its place)" * (key in flags) for key in dict.fromkeys(note.targets))
        note.note = own if note.note in ("", " and ".join(note.targets)) else f"{own}. {note.note}"


def blocking(account: Account, waived: Collection[str]) -> list[str]:
    """What stops the import."""
    blockers = [note for note in account.keys if note.status == "unsupported" and note.blocks]
    named = (word for word in waived if word != BRANCHES)
    unused = next((word for word in named if not any(is_named(note.key, [word]) for note in account.keys)), None)
    if unused:
        hint = did_you_mean(unused, [note.key for note in blockers])
        raise ConfigError(f"--waive names {unused}, which no source has.{hint}")
    for note in blockers:
        if is_waived(note.key, note.note, waived):
            note.blocks = False
            note.note = f"{note.note} It is waived, so the training differs."
    return [f"{note.key} at {note.place}: {note.note}" for note in blockers if note.blocks]
