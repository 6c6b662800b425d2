"""Writes a config as the Python file that a person would write: only what differs from the defaults."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from jaxlm.config.schema import Config

LINE = 120


def literal(value: Any) -> str:
    """Text is always escaped, so that nothing from a source can become code."""
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else ascii(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if dataclasses.is_dataclass(value):
        return f"dict({', '.join(f'{key}={literal(each)}' for key, each in changed(value))})"
    return f"{value:_}" if type(value) is int and value >= 10_000 else repr(value)


def changed(section: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(section):
        if getattr(section, field.name) != field.default:
            yield field.name, getattr(section, field.name)


def statements(section: Any, name: str) -> Iterator[str]:
    plain = {key: value for key, value in changed(section) if not dataclasses.is_dataclass(value)}
    arguments = [f"{key}={literal(value)}" for key, value in plain.items()]
    if len(plain) == 1:
        yield from (f"{name}.{key} = {literal(value)}" for key, value in plain.items())
    elif len(line := f"{name}.update({', '.join(arguments)})") > LINE - 4:
        yield "\n".join([f"{name}.update(", *(f"    {argument}," for argument in arguments), ")"])
    elif plain:
        yield line
    for key, value in changed(section):
        if key not in plain:
            yield from statements(value, f"{name}.{key}")


def as_python(config: Config, origin: str) -> str:
    title = "".join(c if c.isascii() and c.isprintable() and c not in '"\\' else "?" for c in origin)[-90:]
    body = "\n".join(["config = jaxlm.default_config()", *statements(config, "config"), "return config"])
    return (
        f'"""Imported from {title}."""\n\nfrom ml_collections import ConfigDict\n\nimport jaxlm\n\n\n'
        f"def get_config() -> ConfigDict:\n{textwrap.indent(body, '    ')}\n"
    )
