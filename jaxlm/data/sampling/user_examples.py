"""The examples of a user's objective. Splitting, shuffling, mixing and padding them is done here."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.config.components import component_errors
from jaxlm.config.objectives import Field, user_objective
from jaxlm.config.schema import Config, DataConfig, Source
from jaxlm.data.sampling.examples import Examples, part_of
from jaxlm.data.sampling.samples import Sample, spread
from jaxlm.data.sampling.sources import ExampleSources

IN_IDENTITY = 256  # rows, spread over the source, that tell a resume whether it has changed
CHECKED_FIRST = 20_000  # rows of a list. A bad one among the rest ends the run after a save.
TEXT_KEYS = ("text_field", "skip_bad_lines", "order")
PACKING_KEYS = ("isolate_documents", "reset_positions", "mask_eod_loss")


def check_fields(fields: Any, config: Config) -> dict[str, Field]:
    if not isinstance(fields, Mapping) or not all(isinstance(field, Field) for field in fields.values()):
        raise TypeError("fields() must return a dict of jaxlm.Field")
    fields = {name: field._replace(shape=tuple(field.shape)) for name, field in fields.items()}
    tokens = (config.data.seq_len,)
    for name in ("inputs", *fields.keys() & {"segment_ids", "positions"}):
        if name not in fields or (fields[name].shape, fields[name].dtype) != (tokens, "int32"):
            raise TypeError(f"fields() must have {name} as jaxlm.Field((config.data.seq_len,))")
    if "weights" not in fields or fields["weights"].dtype != "float32":
        raise TypeError('fields() must have weights in float32, such as jaxlm.Field((), "float32") for each row')
    ids = ["inputs", "targets"] if fields.get("targets") == Field(tokens) else ["inputs"]
    return fields | dict.fromkeys(ids, Field(tokens, limit=config.model.vocab_size))


class UserExamples(Examples):
    def __init__(
        self, config: Config, fields: Mapping[str, Field], path: str, rows: Sequence[Any], numbers: range
    ) -> None:
        super().__init__(config, fields)
        self.path = path
        self.rows = rows
        self.numbers = numbers
        self.digest = hashlib.sha256(str(numbers).encode())
        for index in spread(len(self), IN_IDENTITY):
            for _, values in sorted(self[index].items()):
                self.digest.update(values.tobytes())
        for index in spread(len(self), CHECKED_FIRST) if isinstance(rows, list | tuple) else ():
            self[index]

    def __len__(self) -> int:
        return len(self.numbers)

    def identity(self) -> str:
        return self.digest.hexdigest()[:32]

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        number = self.numbers[index]
        with component_errors("objective"):
            row = self.rows[number]
        place = f"Example {number:,} that components.objective gives for {self.path}"
        if not isinstance(row, Mapping) or row.keys() != self.fields.keys():
            found = f"has {', '.join(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
            raise DataError(f"{place} {found}. It must be a dict of its fields: {', '.join(self.fields)}.")
        for name, field in self.fields.items():
            check_value(row[name], field, f"{place} has {name}")
        if np.any(np.less(row["weights"], 0)):
            raise DataError(f"{place} has a negative weight. Give a sign, such as an advantage, a field of its own.")
        return self.padded(row)


def check_value(given: Any, field: Field, subject: str) -> None:
    """It may be shorter than its field, and is then padded with zeros."""
    try:
        value = np.asarray(given)
    except ValueError:
        raise DataError(f"{subject} with parts of unequal lengths. Pad them to the shape {field.shape}.") from None
    if value.ndim != len(field.shape) or value.shape[1:] != field.shape[1:] or value.shape > field.shape:
        raise DataError(f"{subject} of the shape {value.shape}, and its field's is {field.shape}. Cut it to that.")
    if value.size and not np.can_cast(value.dtype, field.dtype, "same_kind"):
        raise DataError(f"{subject} of the type {value.dtype}, and its field's is {field.dtype}. Change one.")
    if value.size and field.limit and not 0 <= value.min() <= value.max() < field.limit:
        raise DataError(f"{subject} outside 0 to {field.limit - 1}. Mend the example, or raise that limit.")


class UserSources(ExampleSources):
    def __init__(self, config: Config, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self.objective = user_objective(config)
        self.rows = functools.cache(self.read)
        with component_errors("objective"):
            self.fields = check_fields(self.objective.fields(), config)
        keys = (*TEXT_KEYS, *PACKING_KEYS)
        unread = [f"data.{key}" for key in keys if getattr(config.data, key) != getattr(DataConfig, key)]
        if config.train.loss_average == "sample" and len(self.fields["weights"].shape) != 1:
            unread.append("train.loss_average")
        if unread:
            raise ConfigError(f"components.objective makes its own examples, so nothing reads {unread[0]}. Unset it.")

    def check_name(self, source: Source) -> None:
        """A path means whatever the objective takes it for."""

    def encode(self, text: str) -> list[int]:
        tokenizer = self.config_tokenizer()
        if tokenizer is None:
            raise ConfigError("components.objective encodes text. Set data.tokenizer to bytes, or to a hub name.")
        return tokenizer.encode([text])[0].tolist()

    def read(self, path: str) -> Sequence[Any]:
        if self.max_bytes:
            raise DataError("Only components.objective can count its examples.")
        with component_errors("objective"):
            rows = self.objective.examples(path, self.encode)
            if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
                raise TypeError(f"examples() must return a list, or anything with a length and an index, not {rows!r}")
        return rows

    def examples(self, source: Source, held_out: bool) -> Examples:
        assert self.fields
        rows = self.rows(source.path)
        numbers = part_of(range(len(rows)), self.split_of(source), held_out)
        return UserExamples(self.config, self.fields, source.path, rows, numbers)
