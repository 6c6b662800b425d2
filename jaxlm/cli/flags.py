"""The flags that commands share. Commands import JAX only once their flags and config are known to be good."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jaxlm.base.errors import ConfigError
from jaxlm.base.hub import WAYS_TO_NAME
from jaxlm.base.secrets import with_plain_urls
from jaxlm.config.components import Components
from jaxlm.config.files import ConfigFile
from jaxlm.config.load import parse_config, read_components, read_config
from jaxlm.config.parse import as_scalar, synonyms_of, walk
from jaxlm.config.schema import Config

if TYPE_CHECKING:
    from jaxlm.checkpoint.saved import SavedModel

OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares it.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        words = {word.lstrip("-").partition("=")[0] for word in message.split() if word.startswith("--")}
        keys = [key for key, _ in walk() if "unrecognized" in message and words & {key, key.rpartition(".")[2]}]
        if "unrecognized" in message and not keys:
            keys = [key for word in sorted(words) for key in synonyms_of(word.rpartition(".")[2])]
        hint = f"Did you mean {OVERRIDE}{keys[0]}?" if keys else f"See {self.prog} --help."
        raise ConfigError(f"{with_plain_urls(message)}. {hint}")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE` out of the arguments. A bare boolean key means True."""
    flags: list[str] = []
    overrides: dict[str, Any] = {}
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith(OVERRIDE):
            flags.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if equals:
            overrides[key] = value
        elif rest and not rest[0].startswith("--"):
            overrides[key] = rest.pop(0)
        elif key.startswith("custom.") or any(name == key and field.type is bool for name, field in walk()):
            overrides[key] = True
        else:
            raise ConfigError(f"{word} needs a value: {word}=VALUE.")
    return flags, overrides


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="a config file, a shipped one's name or a run's config.json; --config.KEY=VALUE overrides any of its keys",
    )


def config_from(args: argparse.Namespace, is_distributed: bool = False) -> Config:
    """The config of `--config`, with its overrides and its components."""
    with devices_untouched(args.config, is_distributed):
        file = ConfigFile(args.config)
        values = read_config(file, args.overrides)
        return parse_config(values, read_components(file, values))


def add_components_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE[:VARIANT]", help="for a run with components: its config file")


def components_from(args: argparse.Namespace, stored: Mapping[str, Any] | None) -> Components | None:
    """Those of `--config`, made for a run's `stored` config. A model that is no run gets the file's own."""
    if args.overrides:
        key = next(iter(args.overrides))
        raise ConfigError(f"jaxlm {args.command} uses the keys that the model has. Leave out {OVERRIDE}{key}.")
    if args.config is None:
        return None
    with devices_untouched(args.config):
        file = ConfigFile(args.config)
        return read_components(file, stored or read_config(file, {}))


def model_from(args: argparse.Namespace) -> "SavedModel":
    """`--model`, with its `--tokenizer` and the components of `--config`."""
    from jaxlm.pretrained.open import open_model, stored_config

    stored = stored_config(args.model) if args.config else None
    return open_model(args.model, args.tokenizer, components=components_from(args, stored))


def use_cpu() -> None:
    """Call it before a config file runs, since that may import JAX, which then reads the environment no more."""
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_platforms", "cpu")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"


def has_jax_started() -> bool:
    if "jax" not in sys.modules:
        return False
    from jaxlm.cluster.process import has_backend_started

    return has_backend_started()


@contextlib.contextmanager
def devices_untouched(file: str, is_distributed: bool = False) -> Iterator[None]:
    """Refuses a config file that starts JAX's backend, where a setting would then come too late."""
    had_started = has_jax_started()
    yield
    if had_started or not has_jax_started():
        return
    from jaxlm.cluster.process import has_default_gpu_pool

    if is_distributed or has_default_gpu_pool():
        setup = "the processes had joined" if is_distributed else "jaxlm had set the share of GPU memory"
        raise ConfigError(
            f"{file} made a JAX array or asked for devices while it was loaded, which started JAX before {setup}. "
            "Do that inside a component's own functions, or use NumPy for constants."
        )


def add_model_flags(parser: argparse.ArgumentParser, dtype_of: str) -> None:
    parser.add_argument("--model", required=True, metavar="M", help=WAYS_TO_NAME["model"])
    parser.add_argument("--tokenizer", metavar="NAME", help="for a model that was saved without one")
    types = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=types, default=types[0], help=f"the type {dtype_of} (default: float32)")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = as_scalar(kind, text)
        if value is None or not low <= value <= high:
            bounds = f"from {low} " + (f"to {high}" if high < math.inf else "up")
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"must be a {noun} {bounds}, not {text!r}")
        return value

    return parse


@contextlib.contextmanager
def messages_beside_output() -> Iterator[None]:
    """Standard output is kept for the command's result."""
    from jaxlm.monitor.console import show_messages

    show_messages()
    with contextlib.redirect_stdout(sys.stderr):
        yield
