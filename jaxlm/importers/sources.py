"""Tells from its content which framework a source belongs to, and translates each framework's sources."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.account import Account, Note, Unsupported
from jaxlm.base.errors import ConfigError, DataError, did_you_mean
from jaxlm.base.hub import find_file, is_local
from jaxlm.config.objectives import objective_spec
from jaxlm.hf.config import read_config
from jaxlm.importers.frameworks.deepspeed import DEEPSPEED
from jaxlm.importers.frameworks.graphcore import GRAPHCORE
from jaxlm.importers.frameworks.megatron import MEGATRON, leave_to_deepspeed
from jaxlm.importers.frameworks.nemo import NEMO
from jaxlm.importers.frameworks.neox import NEOX
from jaxlm.importers.frameworks.staged import STAGED
from jaxlm.importers.interpolation import interpolate
from jaxlm.importers.reading import Entry, Section, entries, parse_recipe, plain_key, text_of
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.shell.launch import Script, is_script
from jaxlm.importers.table import Framework

FRAMEWORKS = (DEEPSPEED, NEOX, MEGATRON, NEMO, GRAPHCORE, STAGED)  # of two that know as many keys, the first wins
MOST_KEYS = 5000
LONGEST_ASSUMED = 4096  # the sequence length, for a model that only states its context


def locate(source: str) -> Path:
    is_file_name = source.lower().endswith((".yml", ".yaml", ".txt", ".sh"))
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if not path.is_dir() and (is_local(source) or is_file_name):
        neighbours = [each.name for each in path.parent.glob("*")]
        raise DataError(f"There is no file {source}.{did_you_mean(path.name, neighbours)}")
    file = find_file(source, "config.json", "model")
    if file is None:
        raise DataError(f"{source} has no config.json. Give a recipe's files, a hub name or a model's folder.")
    return file


def named_recipe(file: Path, section: Section, name: str | None) -> Section | None:
    """Graphcore keeps many in one file."""
    recipes = [key for key, value in section.items() if isinstance(value, dict) and "layers_per_ipu" in value]
    if recipes and (name or len(recipes) > 1) and name not in recipes:
        raise ConfigError(f"{file} holds the recipes {', '.join(recipes)}. Choose one with --recipe=NAME.")
    return section[name or recipes[0]] if recipes else None


def hydra_defaults(file: Path, section: Section, waived: Collection[str]) -> Account:
    """Takes the list out of the section. A file that it brings in stops the import, unless it only tunes speed."""
    place = f"{file}, line {next(line for key, _, line in section.pairs if key == 'defaults')}"
    section.pairs = [pair for pair in section.pairs if pair[0] != "defaults"]
    lacking = []
    for item in section["defaults"]:
        for group, option in item.items() if isinstance(item, dict) else [(".", item)]:
            row = NEMO.row(NEMO.rename(group.partition("@")[2]))
            if option not in (None, "_self_") and "hydra/" not in group and not (row and row.status == "no_effect"):
                lacking.append(f"{group.rpartition(' ')[2].partition('@')[0]}/{option}")
    if not lacking:
        return Account(keys=[Note("defaults", "no_effect", "It brings in nothing that changes the training.", place)])
    reason = f"It brings in {', '.join(lacking[:8])}, which jaxlm does not read."
    if "defaults" not in waived:
        advice = "Import what the Hydra program prints with --cfg job, or add --waive=defaults."
        raise ConfigError(f"defaults at {place}: {reason} {advice}")
    return Account(keys=[Note("defaults", "unsupported", reason, place, blocks=True)])


def take_variables(found: list[Entry], text: str) -> Account:
    """Takes out the top-level keys that no framework has, and that are there for others' `${...}`."""
    used = set(re.findall(r"\$\{(\w+)\}", text))
    variables = {entry.key: entry for entry in found if entry.key in used}
    variables = {key: x for key, x in variables.items() if not any(each.row(each.rename(key)) for each in FRAMEWORKS)}
    found[:] = [entry for entry in found if entry.key not in variables]
    return Account(keys=[Note(key, "no_effect", "It fills in other keys.", x.place) for key, x in variables.items()])


def known_share(framework: Framework, found: Sequence[Entry]) -> float:
    return sum(framework.row(framework.rename(plain_key(entry.key))) is not None for entry in found) / len(found)


def read_hugging_face(source: str, file: Path, section: Section) -> Account:
    """An option that we lack is taken out and noted, so that the rest still gets its account."""
    settings = dict(section)
    lines = {key: line for key, _, line in section.pairs}
    refused = list[Note]()
    while True:
        try:
            model, account = read_config(settings, file if is_local(source) else source)
            break
        except Unsupported as error:
            if settings.pop(error.key, None) is None:
                raise
            refused.append(Note(error.key, "unsupported", error.reason, blocks=True))
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"{file} has a value of the wrong kind for transformers: {error}.") from None
    account.keys += refused
    for note in account.keys:
        note.place = f"{file}, line {lines.get(note.key) or lines['text_config']}"
    if not objective_spec(model).reads_images:
        account.assume("data.seq_len", min(model.max_positions, LONGEST_ASSUMED), "The model states only its context.")
        if not is_local(source) or file.with_name("tokenizer.json").exists():
            account.assume("data.tokenizer", str(file.parent) if is_local(source) else source, "It is the model's own.")
    return account


def translate(
    grouped: Mapping[Framework, list[Entry]], flags: Mapping[str, Any], waived: Collection[str]
) -> list[Account]:
    rows = [each.row(each.rename(plain_key(entry.key))) for each, found in grouped.items() for entry in found]
    has_batch = "train.global_batch" in (*flags, *(row.text for row in rows if row))
    recipes = {each: Recipe(each, found, flags, waived, has_batch) for each, found in grouped.items()}
    accounts = [recipe.translate() for recipe in recipes.values()]
    if MEGATRON in recipes:
        leave_to_deepspeed(recipes[MEGATRON], recipes.get(DEEPSPEED))
    return accounts


def read_sources(
    sources: Sequence[str],
    recipe: str | None,
    flags: Mapping[str, Any],
    env: Mapping[str, str] | None = None,
    waived: Collection[str] = (),
) -> list[Account]:
    accounts = list[Account]()
    scripts = list[Account]()
    lists = list[Account]()
    files = list[list[Entry]]()
    grouped = dict[Framework, list[Entry]]()
    has_recipes = False
    for source in sources:
        file = locate(source)
        text = text_of(file)
        if is_script(file, text):
            script = Script(file, text, env or {}, waived)
            scripts.append(script.account)
            grouped.setdefault(MEGATRON, []).extend(script.arguments)
            if script.deepspeed and script.deepspeed_file not in {Path(s).resolve() for s in sources if s != source}:
                files.append(script.deepspeed)
            continue
        section = parse_recipe(file, text)
        if "layers_per_ipu" not in section and ("model_type" in section or "architectures" in section):
            accounts.append(read_hugging_face(source, file, section))
            continue
        if isinstance(section.get("defaults"), list):
            lists.append(hydra_defaults(file, section, waived))
        chosen = named_recipe(file, section, recipe)
        found = interpolate(list(entries(file, chosen or section)))
        lists.append(take_variables(found, text))
        has_recipes = has_recipes or bool(chosen)
        if not 0 < len(found) <= MOST_KEYS:
            raise DataError(f"{file} has {len(found):,} keys, and a recipe has from 1 to {MOST_KEYS:,}.")
        if max(known_share(framework, found) for framework in FRAMEWORKS) < min(0.4, 8 / len(found)):
            titles = ", ".join(framework.title for framework in FRAMEWORKS)
            raise ConfigError(f"{file} is not a config of {titles} or Hugging Face: they know few of its keys.")
        files.append(found)
    if env and not scripts:
        raise ConfigError("--env gives the variables of a launch script, and no source is one.")
    if recipe and not has_recipes:
        raise ConfigError("--recipe chooses among the named recipes of Graphcore's YAML, and no source has any.")

    files.sort(key=lambda found: not any(plain_key(entry.key).endswith("num_layers") for entry in found))
    for found in files:
        # A part of a recipe, such as its paths, goes with the rest of it if it can.
        shares = {framework: known_share(framework, found) for framework in (*grouped, *FRAMEWORKS)}
        grouped.setdefault(max(shares, key=shares.__getitem__), []).extend(found)
    return accounts + translate(grouped, flags, waived) + scripts + lists
