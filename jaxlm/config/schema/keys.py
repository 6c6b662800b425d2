"""How a key is declared: its default, its help, its bounds, and what it implies."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

REQUIRED = dataclasses.MISSING
NO_KEY = {"is_key": False}  # the metadata of a field that travels with a config, and that no user sets by name

ResumeKind = Literal[
    "silent",  # it says how to resume or when to stop, so a change is no news
    "harmless",  # the training stays the same
    "files",  # judged by the tokens that the files give
    "length",  # the run gets longer or shorter, on its stored schedule
    "schedule",  # the user must choose between the stored rates and the new ones
    "alters",  # the user must accept it
    "source",  # it may only name the same weights in another place
    "model",  # the checkpoint would not fit
]
Tag = Literal[
    "rotary",  # a fine-tuning run may replace its source's value, for a longer context
    "dropout",
    "init",  # chooses the distribution of fresh weights
    "path",  # it may name a file or a folder, relative to where the run is started
    "sample_form",  # a saved model is evaluated on samples that are formed in the same way
]


class Need(NamedTuple):
    """What the rest of a config must be like for a key to matter, and what happens to the key where it is not."""

    is_met: Callable[[Any], object]  # of the whole config
    refusal: str | None = None  # follows the key's name. None: it is ignored, or another check has better advice
    import_note: str | None = None  # why `jaxlm import` drops the key. None: it is kept


class Implications(TypedDict, total=False):
    """Those of a section hold for each key in it. A key's own value takes the section's place, and needs add up."""

    resume: ResumeKind  # what a change on a resume is. Default: `alters`
    reorders: bool  # such a change, if it alters the training, gives the later steps other samples
    objectives: tuple[str, ...]  # only these read it
    optimizers: tuple[str, ...]  # likewise
    needs: tuple[Need, ...]
    is_switch: bool  # it turns its own section on, so the section's needs do not bind it
    tag: Tag


def setting(
    default: Any,
    text: str,
    *,
    low: float | None = None,
    above: float | None = None,
    below: float | None = None,
    **implications: Unpack[Implications],
) -> Any:
    """A key with its help, and its bounds: at least `low`, more than `above`, less than `below`."""
    bounds = {"low": low, "above": above, "below": below}
    return dataclasses.field(default=default, metadata={"help": text, **bounds, **implications})


def section(kind: type, **implications: Unpack[Implications]) -> Any:
    return dataclasses.field(default=kind(), metadata=implications)


def only_with(key: str) -> tuple[Need, ...]:
    """The `needs` of a key that is refused while `key` is unset."""
    value_of = operator.attrgetter(key)
    return (Need(lambda config: value_of(config) not in (None, ()), refusal=f"does nothing without {key}"),)


def keys_of(section: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(section) if field.metadata.get("is_key", True)]


def names_where(section: Any, **implications: Unpack[Implications]) -> tuple[str, ...]:
    """The section's keys that declare these implications themselves."""
    return tuple(field.name for field in keys_of(section) if implications.items() <= field.metadata.items())
