"""From `--over=KEY=A,B,C` to the grid's combinations, and to the names of their folders."""

import ast
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.base.secrets import without_secrets
from jaxlm.config.load import literal_or_text
from jaxlm.config.parse import quoted
from jaxlm.config.schema import Config, as_dict

Overrides = dict[str, Any]  # by dotted keys

LONGEST_VALUE = 32  # characters, in a folder's name
LONGEST_NAME = 160
MOST_MEMBERS = 10_000
TOKEN = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


def split_values(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    values = [""]
    depth = 0
    for token in TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def overrides_of(key: str, value: str) -> Overrides:
    """What one value sets: that key, or with a dict several keys of that section."""
    if re.fullmatch(r"""'[^']*'|"[^"]*\"""", value):
        return {key: value[1:-1]}
    if not value.startswith("{"):
        return {key: value}
    try:
        return {f"{key}.{name}": each for name, each in ast.literal_eval(value).items()}
    except (ValueError, SyntaxError, TypeError, AttributeError):
        raise ConfigError(
            f"--over={key} has {quoted(value)}. Write keys that change together as a Python dict, and quote the flag: "
            "\"--over=model={'width': 64, 'heads': 2},{'width': 128, 'heads': 4}\"."
        ) from None


def parse_axis(flag: str) -> list[Overrides]:
    key, _, text = flag.partition("=")
    values = split_values(text)
    if not key or not all(values):
        raise ConfigError(
            f"--over has {quoted(flag)}. Give a key, and its values with commas between: --over=optimizer.lr=1e-3,3e-3."
        )
    return [overrides_of(re.sub(r"\[(\d+)\]", r".\1", key), value) for value in values]


def combinations(flags: Sequence[str]) -> list[Overrides]:
    """The last flag's values change fastest."""
    axes = [parse_axis(flag) for flag in flags]
    keys = [key for axis in axes for key in {key for overrides in axis for key in overrides}]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"Two --over flags set {key}. Give all its values in one.")
    grid = list(itertools.islice(itertools.product(*axes), MOST_MEMBERS + 1))
    if len(grid) > MOST_MEMBERS:
        raise ConfigError(f"The grid has more than {MOST_MEMBERS:,} members. Give --over fewer values.")
    return [{key: value for overrides in parts for key, value in overrides.items()} for parts in grid]


def typed(overrides: Overrides, config: Config) -> Overrides:
    """With the values as the config took them: 0.001 for the text `1e-3`."""
    values = as_dict(config)

    def value_of(key: str) -> Any:
        value: Any = values
        for part in key.split("."):
            value = value[part] if isinstance(value, Mapping) else value[int(part)]
        return value

    # None may have been filled in, and a share of the steps turned into their number.
    given = {key: literal_or_text(text) for key, text in overrides.items()}
    return {key: value if value is None or value_of(key) is None else value_of(key) for key, value in given.items()}


def describe(overrides: Overrides) -> str:
    return " ".join(f"{key}={value}" for key, value in without_secrets(overrides).items())


def folder_name(config_name: str | None, overrides: Overrides, taken: Collection[str]) -> str:
    """Such as `lr=0.001_seed=1`. Whatever the values hold, it is one plain name, which is not among `taken`."""

    def plain(value: Any) -> str:
        return re.sub(r"[^\w.+-]+", "-", str(without_secrets(value)), flags=re.ASCII)[-LONGEST_VALUE:].strip(".-")

    leaves = [key.rpartition(".")[2] for key in overrides]
    parts = [plain(config_name)] if config_name else []
    for leaf, (key, value) in zip(leaves, overrides.items(), strict=True):
        sign = "-" if isinstance(value, int | float) and value < 0 else ""
        parts.append(f"{plain(key if leaves.count(leaf) > 1 else leaf)}={sign}{plain(value)}")
    name = "_".join(parts)[:LONGEST_NAME] or "run"
    used = {each.lower() for each in taken}  # some file systems ignore the case
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each.lower() not in used)
