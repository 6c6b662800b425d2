"""The flags that commands share. Commands import JAX only once their flags and config are known to be good."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxlm.config.errors import ConfigError
from jaxlm.config.load import checked, load_config
from jaxlm.config.parse import walk
from jaxlm.config.schema import Config

OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares it.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        words = {word.lstrip("-").partition("=")[0] for word in message.split() if word.startswith("--")}
        keys = [key for key, _ in walk() if "unrecognized" in message and words & {key, key.rpartition(".")[2]}]
        hint = f"Did you mean {OVERRIDE}{keys[0]}?" if keys else f"See {self.prog} --help."
        raise ConfigError(f"{message}. {hint}")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE` out of the arguments. A bare boolean key means True."""
    flags, overrides, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith(OVERRIDE):
            flags.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals and rest and not rest[0].startswith("--"):
            value = rest.pop(0)
        elif not equals:
            if not any(name == key and field.type is bool for name, field in walk()):
                raise ConfigError(f"{word} needs a value: {word}=VALUE.")
            value = "True"
        overrides[key] = value
    return flags, overrides


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="a config file, or the name of a shipped one; --config.KEY=VALUE overrides any of its keys",
    )


def config_from(args: argparse.Namespace) -> Config:
    return checked(load_config(args.config, args.overrides))
