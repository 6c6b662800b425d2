"""Writes the importers' tables: `python -m jaxlm.importers.reference > docs/recipe_keys.md`."""

from collections.abc import Iterator, Mapping

from jaxlm.base.errors import either
from jaxlm.hf.families import FAMILIES
from jaxlm.importers.frameworks import deepspeed, nemo
from jaxlm.importers.frameworks.megatron_keys import OTHER_NAMES, TABLE
from jaxlm.importers.sources import FRAMEWORKS
from jaxlm.importers.table import Row

INTRODUCTION = """\
# The keys of other frameworks

<!-- Generated from jaxlm/importers/ by `make docs`. -->

What [`jaxlm import`](recipes.md) makes of each key. Dashes count as underscores, `*` is any text, and `N` is an index.
Keys that start with `batch.` are the factors of `train.global_batch`.
"""
# What a framework shares with one above it, and its other names for keys.
SHARED = {"GPT-NeoX": ("DeepSpeed", deepspeed.ENGINE), "NeMo": ("Megatron", TABLE)}
RENAMED: dict[str, Mapping[str, str]] = {"Megatron": OTHER_NAMES, "NeMo": nemo.NAMES}


def code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def meaning(row: Row) -> str:
    if row.status == "mapped":
        choices = row.convert if isinstance(row.convert, Mapping) else {}
        values = f" It takes {either(choices)}." if choices and True not in choices else ""
        return f"{code(row.text) or 'It is read with others'}.{values} {row.remark}".rstrip()
    if row.status == "no_effect":
        return f"No effect. {row.text}"
    return f"Unsupported {f'unless it is {either(row.allowed)}' if row.allowed else 'when set'}. {row.text}"


def lines() -> Iterator[str]:
    yield INTRODUCTION
    for framework in FRAMEWORKS:
        other, shared = SHARED.get(framework.title, ("", {}))
        yield f"## {framework.title[0].upper()}{framework.title[1:]}\n"
        if other:
            yield f"It also has keys of {other}.\n"
        if names := RENAMED.get(framework.title):
            yield "Other names: " + "; ".join(f"`{a}` is `{b}`" for a, b in names.items() if a != b) + ".\n"
        yield "| Key | Its default | Here |\n|---|---|---|"
        for keys, row in framework.table.items():
            if keys not in shared:
                yield f"| {code(keys)} | {'' if row.default is None else row.default} | {meaning(row)} |"
        yield ""
    yield "## Hugging Face\n\n| Family | Key: ours, under `model` |\n|---|---|"
    for family in FAMILIES.values():
        keys = "; ".join(f"`{key}`: {code(' '.join(x[1:]))}" for key, x in family.all_keys.items())
        yield f"| {family.title} | {keys} |"


def render() -> str:
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    print(render(), end="")
