"""BERT's pre-training examples as its own scripts write them: paired and masked already."""

import bisect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.config.schema import Config
from jaxlm.data.formats.tfrecord import RecordIndex
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.sampling.examples import Examples, part_of
from jaxlm.data.sampling.samples import Sample
from jaxlm.data.store.integrity import digest
from jaxlm.objectives.bert.spec import most_masks

SEQUENCES = {"input_ids": "inputs", "input_mask": "lengths", "segment_ids": "token_types"}
MASKS = {"masked_lm_positions": "masked_positions", "masked_lm_ids": "targets", "masked_lm_weights": "weights"}
FEATURES = SEQUENCES | MASKS | {"next_sentence_labels": "is_random"}


class BertRecords(Examples):
    def __init__(self, config: Config, files: Sequence[Path], split: str | None, held_out: bool) -> None:
        super().__init__(config)
        self.is_remote = isinstance(files[0], RemotePath)
        self.index = RecordIndex(files)
        self.numbers = part_of(range(self.index.firsts[-1]), split, held_out)
        for first in self.index.firsts[:-1]:
            self.read(first)

    def __len__(self) -> int:
        return len(self.numbers)

    def identity(self) -> str:
        return digest([str(self.numbers), *self.index.checksums])

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        return self.read(self.numbers[index])

    def read(self, entry: int) -> Sample:
        """`entry` counts the records of all the files."""
        place = bisect.bisect_right(self.index.firsts, entry) - 1
        file = self.index.files[place]
        number = entry - self.index.firsts[place]
        record = file.record(number, self.index.offsets.item(entry))
        length = self.config.data.seq_len
        most = most_masks(self.config.data)
        missing = [name for name in FEATURES if not len(record.get(name, ()))]
        if missing:
            raise file.fault(number, f"lacks the feature {missing[0]}. BERT's files have {', '.join(FEATURES)}.")
        other = next((len(record[name]) for name in SEQUENCES if len(record[name]) != length), None)
        if other:
            raise file.fault(number, f"has {other} tokens, and data.seq_len is {length}. Set that to {other}.")
        if len(sizes := {len(record[name]) for name in MASKS}) > 1:
            raise file.fault(number, f"has unequal numbers of {', '.join(MASKS)}. Write the file again.")
        if record["masked_lm_weights"][most:].any():
            raise file.fault(number, f"has more than {most} masks. Set data.masking.most to {sizes.pop()}.")
        values: dict[str, Any] = {
            ours: record[name][: most if name in MASKS else None] for name, ours in FEATURES.items()
        }
        values |= {"lengths": np.count_nonzero(record["input_mask"]), "is_random": values["is_random"][0]}
        if not record["input_mask"][: values["lengths"]].all():
            raise file.fault(number, "has padding before a token. Write the file again, with the padding last.")
        for name, ours in FEATURES.items():
            limit = self.fields[ours].limit
            if limit and not 0 <= np.min(values[ours]) <= np.max(values[ours]) < limit:
                way_out = (
                    "Set model.vocab_size to the tokenizer's" if ours in ("inputs", "targets") else "Write it again"
                )
                raise file.fault(number, f"has {name} outside 0 to {limit - 1}. {way_out}.")
        return self.padded(values)
