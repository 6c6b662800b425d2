"""One step's batch as text, with the source and the loss mask of each row."""

import itertools
from typing import Any

import numpy as np

from jaxlm.base.errors import printable
from jaxlm.config.objectives import objective_spec
from jaxlm.data.sampling.batches import HostBatch, TrainingBatches
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.tokenize.tokenizer import Tokenizer


def spans(batch: HostBatch, row: int, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """Runs of tokens that are learnt or not, in order. A token is learnt if predicting it counts in the loss."""
    inputs, targets, weights = (batch[name][row].tolist() for name in ("inputs", "targets", "weights"))
    length = (
        max(np.flatnonzero(batch["inputs"][row] | batch["targets"][row] | (batch["weights"][row] != 0)), default=-1) + 1
    )
    tokens = []
    for i in range(length):
        if i == 0 or inputs[i] != targets[i - 1]:  # the first token of a row or of a conversation is no target
            tokens.append((inputs[i], False))
        tokens.append((targets[i], weights[i] > 0))
    result = []
    for learnt, run in itertools.groupby(tokens, key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        text = tokenizer.decode(np.array(ids), special=True) if tokenizer else "".join(f"{i} " for i in ids)
        result.append({"text": text, "learnt": learnt})
    return result


def example_spans(
    batches: TrainingBatches, batch: HostBatch, row: int, place: tuple[str, int], tokenizer: Tokenizer | None
) -> list[dict[str, Any]]:
    """The input, and then what is to be learnt of it."""

    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids, special=True) if tokenizer else " ".join(map(str, ids))

    name, number = place
    examples: Any = batches.samples[name]
    values = {field: x[row] for field, x in batch.items()}
    seen, learnt = objective_spec(batches.config).describe_row(batches.config, values, text)
    seen = examples.origin(batches.streams[name][number]) or seen
    return [{"text": seen, "learnt": False}, {"text": f" {learnt}", "learnt": True}]


def inspect_step(batches: TrainingBatches, step: int, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """`step` is as in `metrics.jsonl`, where the first is 1."""
    batch = batches.batch(step - 1)
    paths = {usage["name"]: usage["path"] for usage in batches.usage()}
    return [
        {
            "row": row,
            "source": name,
            "path": paths[name],
            "sample": number,
            "epoch": batches.epoch(name, number),
            "spans": example_spans(batches, batch, row, (name, number), tokenizer)
            if isinstance(batches.samples[name], Examples)
            else spans(batch, row, tokenizer),
            **{field: values[row].tolist() for field, values in batch.items() if values.ndim <= 2},
        }
        for row, (name, number) in enumerate(batches.schedule.rows(step - 1))
    ]


def as_text(row: dict[str, Any]) -> str:
    learnt = np.count_nonzero(row["weights"])
    title = (
        f"--- row {row['row']}: {row['source']} ({row['path']}), sample {row['sample']:,}, epoch {row['epoch']}; "
        f"{learnt:,} of {np.size(row['weights']):,} targets count"
    )
    body = "".join(span["text"] if span["learnt"] else f"⟦{span['text']}⟧" for span in row["spans"])
    return printable(f"{title}\n{body}")
