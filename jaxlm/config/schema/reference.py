"""Writes the config reference from the schema: `python -m jaxlm.config.schema.reference > docs/config.md`."""

import dataclasses
import itertools
import typing
from typing import Any, Literal

from jaxlm.base.errors import either
from jaxlm.config.parse import item_type, unwrap, walk
from jaxlm.config.schema import REQUIRED, Custom
from jaxlm.config.schema.implications import readers_of, resume_kind

INTRODUCTION = """\
# Config reference

<!-- Generated from jaxlm/config/schema/ by `make docs`. -->

A config file defines `get_config()`, starts from the defaults and sets what differs:

```python
import jaxlm


def get_config():
    config = jaxlm.default_config()
    config.model.width = 512
    config.data.train = "corpus/*.jsonl"
    config.data.tokenizer = "openai-community/gpt2"
    config.optimizer.groups = (dict(name="embedding", pattern="^embedding", decay_multiplier=0.0),)
    return config
```

`--config=FILE:VARIANT` calls `get_config("VARIANT")`. Any key can be set on the command line:
`--config.train.steps=100`, `--config.train.micro_batch=None`, `--config.stages.0.lr=1e-4`,
`--config.checkpoint.extra_steps='(0, 1, 4)'`. A length given there, in any unit, replaces the file's,
and a `data.mixture` its `data.train`.
In the keys below, `N` is an index into a tuple of dicts.

Keys of your own go under `custom`, as in `config.custom.aux_weight = 0.01`. A flag can override those that the file
sets, and takes the type of the file's value. The file's `get_components(config)`, if it has one, sees the result.

The last column says what happens when a run resumes with another value:

| On resume | Meaning |
|---|---|
| free | The run goes on. |
| tokens | The run goes on if the training data gives the same tokens. Otherwise it needs `resume.accept=data`. |
| length | The run gets longer or shorter, and keeps its stored schedule unless `resume.schedule=new`. |
| schedule | It needs `resume.schedule=new` or `resume.schedule=stored`. |
| accept | It alters the training, so `resume.accept` must name the key or its section. |
| moved | It may name the same weights in another place. Any other source is refused. |
| fixed | It is refused: the checkpoint would not fit. |

Some cases depend on other keys. A stage that has not begun is free, and so is `model.max_positions` without a learned
table. `optimizer.momentum` cannot go to or from 0. Under a replayed `data.order` or `train.ramp.double_at`, a new
length must be accepted.
"""
ON_RESUME = {
    "silent": "free",
    "harmless": "free",
    "files": "tokens",
    "length": "length",
    "source": "moved",
    "schedule": "schedule",
    "alters": "accept",
    "model": "fixed",
}


def type_name(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(kind))
    if item := item_type(kind):
        return f"tuple of {'dict' if dataclasses.is_dataclass(item) else item.__name__}"
    return "dict" if kind is Custom else kind.__name__


def meaning(key: str, field: dataclasses.Field[Any]) -> str:
    readers = readers_of(key)
    if readers is None:
        return field.metadata["help"]
    return f"{field.metadata['help']} Only for {either(f'`{name}`' for name in readers)}."


def render() -> str:
    lines = [INTRODUCTION]
    for section, settings in itertools.groupby(walk(), lambda pair: pair[0].partition(".")[0]):
        lines += [f"## {section}", "", "| Key | Type | Default | Meaning | On resume |", "|---|---|---|---|---|"]
        for key, field in settings:
            default = "required" if field.default is REQUIRED else f"`{field.default!r}`"
            cells = [f"`{key}`", type_name(unwrap(field)[0]), default, meaning(key, field), ON_RESUME[resume_kind(key)]]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(), end="")
