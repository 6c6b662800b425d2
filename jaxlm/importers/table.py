"""The rows of an importer's table: what one key of another framework means here."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from jaxlm.base.account import Status

if TYPE_CHECKING:
    from jaxlm.importers.recipe import Recipe

# Reasons that many keys share.
SPEED = "It chooses how the same result is computed, which XLA decides here."
LAUNCH = "It belongs to launching the job."
PRECISE = "jaxlm keeps more precision here, whatever it says."
LOGS = "It changes only what is reported. metrics.jsonl and the trackers have their own metrics."
SAVING = "It chooses how checkpoints are stored or read. jaxlm has its own format, and resumes whole."
LOADING = "It chooses how the same data is loaded."
INFERENCE = "It belongs to inference, and not to training."
ABSENT = "jaxlm does not have it."
# Forks add keys of their own. These names are comments, or about reports, checkpoints and evaluation.
HARMLESS = (
    r"(?i)(^|[._])(wandb|tensorboard|mlflow|comet|neptune|s3|logging|logger|profil(e|er|ing)|slurm)([._]|$)"
    r"|(^|\.)(log|save|eval)_\w+$|(log|output|cache|save)_dir$|(^|[._])(comment|remark|note|description)s?\d*_*$"
)
# Whatever else such a name holds, it may set the mathematics, or the weights to start from.
TRAINS = (
    r"(drop(out)?|_lr|decay|coeff?|clip)$|^(clamp|freeze|quantize|teacher|from)_"
    r"|^(init|initial|finetune|start|base)_(from_)?(checkpoint|ckpt)"
)


@dataclass(frozen=True)
class Row:
    status: Status
    text: str  # our keys, or the reason
    default: Any = None  # the framework's
    convert: Callable[[Any], Any] | Mapping[Any, Any] | None = None
    kind: type | None = None  # set where the importer's own code reads it
    allowed: tuple[Any, ...] = ()
    blocks: bool = True
    under: str = ""
    remark: str = ""


def to(ours: str, default: Any = None, convert: Any = None, remark: str = "") -> Row:
    """The value becomes that key's. A mapping lists all the values that we have."""
    return Row("mapped", ours, default, convert, remark=remark)


def into(ours: str, kind: type, default: Any = None, remark: str = "") -> Row:
    """The importer's code works those keys out from it, and from others."""
    return Row("mapped", ours, default, kind=kind, remark=remark)


def switch(ours: str, value: Any = True) -> Row:
    """If it is on, those keys get the value. If it is off, it says nothing."""
    return Row("mapped", ours, convert={True: value}, kind=bool)


def idle(reason: str) -> Row:
    return Row("no_effect", reason)


def only(*allowed: Any, reason: str = ABSENT, under: str = "", blocks: bool = True, default: Any = None) -> Row:
    """Any other value is unsupported. With `under`, that matters only if the feature of that key of ours is on."""
    return Row("unsupported", reason, default, allowed=allowed, blocks=blocks, under=under)


@dataclass(frozen=True, eq=False)
class Framework:
    title: str
    table: Mapping[str, Row]  # by names with spaces between them. In a name, * is any text and N is an index.
    derive: Callable[["Recipe"], None]
    rename: Callable[[str], str] = str
    states_model: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)  # over the table's
    harmless: str = ""  # a regular expression for more such names

    @functools.cached_property
    def rows(self) -> dict[str, Row]:
        return {name: row for names, row in self.table.items() for name in names.split()}

    def row(self, name: str) -> Row | None:
        """An exact name wins over a pattern, and an earlier pattern over a later one."""
        name = re.sub(r"\.\d+\.", ".N.", name)
        patterns = (each for each in self.rows if "*" in each and fnmatchcase(name, each))
        found = name if name in self.rows else next(patterns, "")
        if found.startswith("*") and self.rows[found].status == "no_effect" and re.search(TRAINS, name):
            return None
        return self.rows.get(found)


def positive(value: Any) -> Any:
    """Frameworks switch things off with 0, -1 or empty text."""
    return value if value and not (isinstance(value, int | float) and value < 0) else None


def text(value: Any) -> str | None:
    return None if value == "" else str(value)
