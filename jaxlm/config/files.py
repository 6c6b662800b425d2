"""Finds a config file and runs it. No other code of a user's is ever loaded."""

import contextlib
import difflib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxlm.base.errors import ConfigError, did_you_mean, either
from jaxlm.config.components import Components, check_signature
from jaxlm.config.parse import synonyms_of
from jaxlm.config.run_config import read_run_config
from jaxlm.config.schema import ModelConfig

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package; a checkout holds them beside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


class ModelOfSource:
    """Stands for `config.model` while that is still to be read from `train.init_from`."""

    def __getitem__(self, key: str) -> Any:
        raise ConfigError(
            f"get_components reads config.model.{key}, and the model is that of train.init_from, which is not open "
            "yet. Read it from the config that the component itself is given."
        )

    def __getattr__(self, key: str) -> Any:
        if not hasattr(ModelConfig, key) or key.startswith("_"):
            raise AttributeError(key)
        return self[key]


class ConfigFile:
    """`FILE[:VARIANT]`, or a shipped config's name, run once as a module. A run's `config.json` is only read."""

    def __init__(self, spec: str | os.PathLike[str]) -> None:
        self.path, self.variant = find_config(os.fspath(spec))
        self.folder = str(self.path.resolve().parent)
        self.module = types.ModuleType("jaxlm_config_" + re.sub(r"\W", "_", self.path.stem))
        self.module.__file__ = str(self.path)
        sys.modules[self.module.__name__] = self.module  # dataclasses, typing and pickle look a class's module up there
        self.is_stored = self.path.suffix == ".json"
        if self.is_stored:
            vars(self.module)["get_config"] = lambda: read_run_config(self.path)
            return
        with self.running():
            exec(compile(self.path.read_bytes(), str(self.path), "exec"), vars(self.module))

    @property
    def has_components(self) -> bool:
        return hasattr(self.module, "get_components")

    def get_config(self) -> Any:
        function = getattr(self.module, "get_config", None)
        with self.running():
            if not callable(function):
                raise ConfigError("It must define get_config(), which returns jaxlm.default_config() with its changes.")
            if self.variant and not inspect.signature(function).parameters:
                raise ConfigError(f"It has no variants. Leave out ':{self.variant}'.")
            return function(self.variant) if self.variant else function()

    def get_components(self, config: ConfigDict) -> Components:
        if not self.has_components:
            for name in difflib.get_close_matches("get_components", vars(self.module), cutoff=0.9):
                raise ConfigError(f"{self.path} defines {name}. Call it get_components, or it would be ignored.")
            return Components()
        if config.train.init_from:
            config.model = ModelOfSource()
        if self.folder not in sys.path:
            sys.path.append(self.folder)  # for good: a component may import a neighbour when it is first called
        before = config.to_dict()
        with self.running():
            check_signature("get_components", self.module.get_components, ("config",))
            components = self.module.get_components(config)
            if not isinstance(components, Components):
                raise ConfigError(f"get_components must return a jaxlm.Components, not {type(components).__name__}.")
            if config.to_dict() != before:
                raise ConfigError("get_components changed the config, which has no effect. Set keys in get_config().")
        return components

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The file's code may import its neighbours, and its errors name the file and the line."""
        sys.path.append(self.folder)
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
            place = f"{self.path}, line {lines[-1]}" if lines else str(self.path)
            raise ConfigError(f"{place}: {describe_error(error)}") from error
        finally:
            sys.path.remove(self.folder)


def describe_error(error: Exception) -> str:
    if isinstance(error, AttributeError) and isinstance(error.obj, ConfigDict) and error.name:
        synonyms = synonyms_of(error.name)
        hint = f" Did you mean {either(synonyms)}?" if synonyms else did_you_mean(error.name, error.obj.keys())
        return f"{error.name} is not a config key.{hint}"
    return str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"


def shipped_names() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.py"))


def find_config(spec: str) -> tuple[Path, str | None]:
    candidates: list[tuple[str, str | None]] = [(spec, None)]
    if ":" in spec:
        name, _, suffix = spec.rpartition(":")
        candidates.append((name, suffix))
    for name, variant in candidates:
        file = Path(name).expanduser()
        if file.is_file():
            return file, variant
        # Outside a checkout `configs/quickstart.py` still means the shipped one, so that the docs' commands work.
        if file.parent in (Path(), Path("configs")) and file.name.removesuffix(".py") in shipped_names():
            return SHIPPED / f"{file.name.removesuffix('.py')}.py", variant
    if Path(spec, "config.json").expanduser().is_file():
        raise ConfigError(f"{spec} is a folder. Did you mean {Path(spec, 'config.json')}?")
    raise ConfigError(
        f"There is no config file {spec}.{did_you_mean(Path(spec).stem, shipped_names())} "
        f"The shipped configs are {', '.join(shipped_names())}."
    )
