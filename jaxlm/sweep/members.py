"""Gives each combination its config and its folder, which may be one that an earlier command began."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, some
from jaxlm.base.secrets import without_secrets
from jaxlm.config.components import component_differences, describe_components
from jaxlm.config.files import find_config
from jaxlm.config.parse import flattened, parse_section
from jaxlm.config.schema import Config, as_dict
from jaxlm.config.schema.implications import resume_kind
from jaxlm.sweep.grid import Overrides, combinations, describe, folder_name, typed
from jaxlm.sweep.record import Entry, Record

Load = Callable[[str, Overrides], Config]  # from a config file, with these keys on top of the command's own

# A run may change these on a resume, but members that differ in them cannot be ranked together.
BEAR_ON_THE_RANKING = ("eval.", "stop.when", "stop.patience", "stop.metric", "stop.higher_is_better", "stop.min_delta")

log = logging.getLogger("jaxlm")


@dataclasses.dataclass(frozen=True)
class Member:
    workdir: Path
    overrides: Overrides  # typed. Among several config files, `config` names its own.
    config: Config


@dataclasses.dataclass(frozen=True)
class Point:
    """A combination, before it has a folder."""

    entry: Entry
    config: Config

    @property
    def takes_sweeps_eval_size(self) -> bool:
        settings = self.config.eval
        counts_batches = settings.every and settings.batches and not settings.tokens
        return bool(counts_batches and "eval.batches" not in self.entry.overrides)

    def identity(self) -> str:
        """Under `train.init_from` a key that is set counts even if it has its default's value."""
        overrides = self.entry.overrides if self.config.train.init_from else {}
        set_keys = sorted(key for key in overrides if key.startswith(("model.", "data.")))
        return json.dumps([self.entry.config_name, self.entry.config, set_keys], sort_keys=True)


def name_files(files: Sequence[str]) -> dict[str, str]:
    """By names that do not depend on where the command is run."""
    named: dict[str, str] = {}
    for file in files:
        path, variant = find_config(file)
        stem = path.resolve().parent.name if path.suffix == ".json" else path.stem
        name = f"{stem}:{variant}" if variant else stem
        if name in named:
            raise ConfigError(f"--config names {name} twice: as {named[name]} and as {file}. Rename one, or drop it.")
        named[name] = file
    return named


def stored_form(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(as_dict(config)))


def has_begun(workdir: Path) -> bool:
    return (workdir / "config.json").exists()


class Grid:
    """The members that a command asks for. To make one checks all their configs."""

    def __init__(self, files: Sequence[str], over: Sequence[str], load: Load) -> None:
        self.files = name_files(files)
        self.load = load
        self.points = [self.point(name, overrides) for name in self.files for overrides in combinations(over)]
        self.check_distinct()

    def point(self, name: str, overrides: Overrides) -> Point:
        try:
            config = self.load(self.files[name], overrides)
        except ConfigError as error:
            label = f"{name} {describe(overrides)}".strip()
            raise ConfigError(f"For the member {label}: {error}") from None
        return Point(Entry(name, overrides, stored_form(config), describe_components(config.components)), config)

    def check_distinct(self) -> None:
        seen: dict[str, Entry] = {}
        for point in self.points:
            first = seen.setdefault(point.identity(), point.entry)
            if first is not point.entry:
                raise ConfigError(
                    f"The members {describe(first.overrides)} and {describe(point.entry.overrides)} have the same "
                    "config. Give --over each value once."
                )

    def members(self, workdir: Path, stored: Record) -> tuple[list[Member], Record]:
        """Also returns the record that has them all, beside the members of earlier grids."""
        entries = self.renamed(stored.members)
        begun = {folder: entry for folder, entry in entries.items() if has_begun(workdir / folder)}
        by_identity = self.recognise(workdir, begun)
        by_spelling = {
            entry.spelling: folder for folder, entry in entries.items()
        }  # another task may be about to begin
        eval_tokens = stored.eval_tokens if begun else self.eval_tokens()
        taken = {*entries, *(path.name for path in workdir.glob("*"))}
        has_several_files = len(self.files) > 1
        members = []
        for point in self.points:
            name = point.entry.config_name
            overrides = typed(point.entry.overrides, point.config)
            folder = by_identity.get(point.identity()) or by_spelling.get(point.entry.spelling)
            folder = folder or folder_name(name if has_several_files else None, overrides, taken)
            taken.add(folder)
            entries[folder] = begun.get(folder, point.entry)
            shown = {"config": name, **overrides} if has_several_files else overrides
            members.append(Member(workdir / folder, shown, as_member(point, folder, eval_tokens)))
        return members, Record(eval_tokens, entries)

    def renamed(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """If the command names none of the sweep's files, its first one has taken their place."""
        if any(entry.config_name in self.files for entry in entries.values()):
            return dict(entries)
        return {folder: replace(entry, config_name=next(iter(self.files))) for folder, entry in entries.items()}

    def recognise(self, workdir: Path, begun: Mapping[str, Entry]) -> dict[str, str]:
        """The folders that have begun, by their configs' identities. Today's files and flags must give those again."""
        known = {point.entry.spelling: point for point in self.points}
        folders = {}
        for folder, entry in begun.items():
            if entry.config_name not in self.files:
                continue
            try:
                point = known.get(entry.spelling) or self.point(entry.config_name, entry.overrides)
                changes = differences(entry, point.entry)
            except ConfigError as error:
                changes = [str(error).rstrip(".")]
            if changes:
                raise ConfigError(
                    f"{workdir} holds a sweep of another config: {some(changes)}. Restore that, or give another "
                    "--workdir. To widen the sweep, give a key's values with --over, or add a second --config."
                )
            folders[point.identity()] = folder
        return folders

    def eval_tokens(self) -> int | None:
        """The most that `eval.batches` gives any member."""
        configs = [point.config for point in self.points if point.takes_sweeps_eval_size]
        sizes = [(config.eval.batches or 0) * config.train.global_batch * config.data.seq_len for config in configs]
        return max(sizes, default=None)


def differences(before: Entry, now: Entry) -> list[str]:
    """Those that would make new members unlike the old ones."""
    old = flattened(stored_form(parse_section(Config, before.config)))  # a later version's keys get their defaults
    new = flattened(now.config)
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    keys = [
        key for key in keys if resume_kind(key) not in ("silent", "harmless") or key.startswith(BEAR_ON_THE_RANKING)
    ]
    texts = [without_secrets(f"{key} was {old.get(key)!r} and is now {new.get(key)!r}") for key in keys]
    return texts + component_differences(before.components, now.components)


def as_member(point: Point, folder: str, eval_tokens: int | None) -> Config:
    """With the sweep's held-out size, and with a mirror and a tracker's name that no other member has."""
    config = point.config
    if point.takes_sweeps_eval_size:
        config = replace(config, eval=replace(config.eval, tokens=eval_tokens))
    mirror = config.checkpoint.mirror
    if mirror:
        config = replace(config, checkpoint=replace(config.checkpoint, mirror=f"{mirror.rstrip('/')}/{folder}"))
    wandb = config.trackers.wandb
    if wandb.name:
        config = replace(config, trackers=replace(config.trackers, wandb=replace(wandb, name=f"{wandb.name}/{folder}")))
    return config


def warn_if_not_comparable(members: Sequence[Member]) -> None:
    """Each of these keys changes what a held-out loss is a loss of."""
    keys = ["objective", "data.tokenizer", "data.seq_len", "data.split", "data.eval", "eval.tokens", "dpo.beta"]
    if not all(member.config.data.eval or member.config.data.eval_sets for member in members):
        keys.append("data.train")
    values = [flattened(stored_form(member.config)) for member in members]
    differing = [key for key in keys if len({each[key] for each in values}) > 1]
    if differing:
        log.warning(f"The members differ in {some(differing)}, so their losses do not measure the same thing.")
