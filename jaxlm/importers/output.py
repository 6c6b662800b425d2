"""Writes a config as the Python file that a person would write: only what differs from the defaults."""

import dataclasses
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from jaxlm.config.schema import Config, Custom, keys_of

LINE = 120
INDENT = "    "


def quote_text(text: str) -> str:
    """Always escaped, so that nothing from a source can become code."""
    quote = "'" if text.count('"') > text.count("'") else '"'
    return quote + text.encode("unicode_escape").decode().replace(quote, f"\\{quote}") + quote


def changed_keys(section: Any, name: str = "", stated: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    for field in keys_of(section):
        is_stated = any(f"config.{key}.".startswith(f"{name}.{field.name}.") for key in stated)
        if is_stated or getattr(section, field.name) != field.default:
            yield field.name, getattr(section, field.name)


def call(start: str, items: list[tuple[str, Any]], room: int, used: int = 0, end: str = ")") -> str:
    """On one line if it fits, and otherwise with a line for each item. An item is its prefix and its value."""
    line = start + ", ".join(prefix + literal(value, 10**9) for prefix, value in items) + end
    if used + len(line) <= room:
        return line
    lines = (f"{prefix}{literal(value, room - len(INDENT), len(prefix) + 1)}," for prefix, value in items)
    return f"{start}\n{textwrap.indent(chr(10).join(lines), INDENT)}\n{end[-1]}"


def literal(value: Any, room: int, used: int = 0) -> str:
    """`used` is what else stands on its first line."""
    if isinstance(value, str):
        if used + len(quote_text(value)) <= room or len(value) < 2:
            return quote_text(value)
        size = max(60 * len(value) // len(quote_text(value)), 1)
        return "(\n" + "".join(f"{INDENT}{quote_text(value[i : i + size])}\n" for i in range(0, len(value), size)) + ")"
    if isinstance(value, tuple):
        return call("(", [("", each) for each in value], room, used, ",)" if len(value) == 1 else ")")
    if isinstance(value, Custom):
        return call("{", [(f"{quote_text(key)}: ", each) for key, each in value.items()], room, used, "}")
    if dataclasses.is_dataclass(value):
        return call("dict(", [(f"{key}=", each) for key, each in changed_keys(value)], room, used)
    return f"{value:_}" if type(value) is int and value >= 10_000 else repr(value).replace("e+", "e")


def statements(section: Any, name: str, stated: Collection[str]) -> Iterator[str]:
    """Plain values share an `update`. Sections and tuples of them follow."""
    values = dict(changed_keys(section, name, stated))
    room = LINE - len(INDENT)
    plain = {
        key: x for key, x in values.items() if not dataclasses.is_dataclass(x[0] if x and isinstance(x, tuple) else x)
    }
    together = plain if len(plain) > 1 and name != "config" else {}
    if together:
        yield call(f"{name}.update(", [(f"{key}=", value) for key, value in plain.items()], room)
    for key, value in values.items():
        if dataclasses.is_dataclass(value):
            yield from statements(value, f"{name}.{key}", stated)
        elif key not in together:
            yield f"{name}.{key} = {literal(value, room, len(f'{name}.{key} = '))}"


def as_python(config: Config, origin: str, stated: Collection[str] = ()) -> str:
    """The keys in `stated` are written even at their defaults."""
    title = "".join(c if c.isascii() and c.isprintable() and c not in '"\\' else "?" for c in origin)[-90:]
    body = "\n".join(["config = jaxlm.default_config()", *statements(config, "config", stated), "return config"])
    return (
        f'"""Imported from {title}."""\n\nfrom typing import Any\n\nimport jaxlm\n\n\n'
        f"def get_config() -> Any:\n{textwrap.indent(body, INDENT)}\n"
    )
