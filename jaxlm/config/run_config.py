"""A run's `config.json` as a config file, with which to repeat the run."""

import contextlib
import glob
import json
import operator
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.base.log import warn_once
from jaxlm.config.parse import is_derived, parse_section, replace_at
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, ResumeConfig, Stated
from jaxlm.config.schema.implications import inherited
from jaxlm.config.tracking import FIELDS, with_stated

NOT_PATHS = ("builtin", "synthetic", "bytes")
# What a run fills in from its devices and its data, each with the keys that it then depends on.
FOLLOWS = {
    "train.micro_batch": (
        "train.global_batch",
        "mesh.data",
        "mesh.tensor",
        "mesh.context",
        "mesh.pipeline",
        "mesh.expert",
    ),
    "model.vocab_size": ("data.tokenizer",),
}


def read_object(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file.name} cannot be read as JSON: {error}.") from None
    return values if isinstance(values, dict) else {}


def is_run_config(file: Path) -> bool:
    with contextlib.suppress(ConfigError, OSError):
        return has_our_sections(read_object(file))
    return False


def has_our_sections(values: Mapping[str, Any]) -> bool:
    return all(isinstance(values.get(name), dict) for name in ("model", "data", "train", "mesh"))


def read_run_config(file: Path) -> Config:
    values = read_object(file)
    if not has_our_sections(values):
        way = f"To make a config of it, run: jaxlm import {file} --out=FILE.py."
        if "model_type" in values or "architectures" in values:
            raise ConfigError(f"It describes a Hugging Face model. {way} For its weights, set train.init_from.")
        raise ConfigError(f"It is not the config of a run. {way}")
    record = read_object(file.with_name("run.json")) if file.with_name("run.json").is_file() else {}
    if record.get("components"):
        raise ConfigError(
            f"This run had components ({', '.join(record['components'])}), and a run folder holds no code. "
            "To repeat it, name the Python config file that it was started with."
        )
    if record.get("hooks"):
        names = ", ".join(hook.partition("#")[0] for hook in record["hooks"])
        warn_once(f"{file.parent} had hooks ({names}), which are left out. To have them, name its Python file.")
    started_in = Path(record.get("started_in", Path.cwd()))
    config = parse_section(Config, values if started_in == Path.cwd() else with_paths_from(started_in, values))
    if config.checkpoint.mirror:
        warn_once(f"checkpoint.mirror of {file} is left out, since it holds that run. To have one, set it again.")
    config = replace(
        config,
        checkpoint=replace(config.checkpoint, mirror=None),
        mesh=replace(config.mesh, data=-1),  # the run used all its devices, as any run does
        resume=ResumeConfig(),
    )
    return with_stated(without_derived(config), Stated((frozenset(FIELDS),)))


def with_paths_from(folder: Path, value: Any, key: str = "") -> Any:
    """Relative paths are those of the folder that the run was started in. A name that is not there stays as it is."""
    if isinstance(value, dict):
        return {name: with_paths_from(folder, x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, list):
        return [with_paths_from(folder, x, f"{key}.{i}") for i, x in enumerate(value)]
    if not isinstance(value, str) or inherited(key, "tag") != "path" or value in NOT_PATHS:
        return value
    patterns = (glob.escape(value), value, f"{glob.escape(value)}.idx", f"{glob.escape(value)}.shards")
    is_there = any(next(glob.iglob(each, root_dir=folder, recursive=True), None) for each in patterns)  # noqa: PTH207
    return str(folder / value) + "/" * value.endswith("/") if is_there else value


def without_derived(config: Config) -> Config:
    """Leaves open each value that would be derived again, so that it follows an override, as in the original file."""
    resolved = resolve(config)
    keys = [key for key, field in FIELDS.items() if is_derived(field)] + ["train.samples", "optimizer.momentum"]
    if config.train.init_from:  # an open key would be the source's
        keys = [key for key in keys if not key.startswith("model.")]
    if not (config.stages or config.train.samples):
        keys.remove("train.steps")
    for key in keys:
        if operator.attrgetter(key)(config) is not None:
            left_open = replace_at(config, key, None)
            with contextlib.suppress(ConfigError):
                config = left_open if resolve(left_open) == resolved else config
    return config


def with_followers(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, which also leave open what the run had filled in from the keys that they change."""
    return {key: None for key, causes in FOLLOWS.items() if overrides.keys() & causes} | dict(overrides)
