"""The loss on held-out data."""

import math
from collections.abc import Mapping

from jaxlm.data.held_out import HeldOutBatches
from jaxlm.step.state import TrainState
from jaxlm.step.steps import EvalStep


def totals(eval_step: EvalStep, state: TrainState, batches: HeldOutBatches) -> tuple[float, float, int]:
    """Nats, tokens and bytes."""
    results, text_bytes = [], 0
    for batch in batches:
        results.append(eval_step(state, batch))
        text_bytes += batches.count_bytes(batch)
    nats = sum(float(result["loss"]) * float(result["weight"]) for result in results)
    return nats, sum(float(result["weight"]) for result in results), text_bytes


def held_out_loss(
    eval_step: EvalStep, state: TrainState, sets: Mapping[str, HeldOutBatches], by_name: bool
) -> dict[str, float]:
    """Over all the sets' tokens together; with `by_name` for each set too, as `eval_loss/NAME`."""
    each = {f"/{name}": totals(eval_step, state, batches) for name, batches in sets.items()}
    nats, tokens, sizes = zip(*each.values(), strict=True)
    together = {"": (sum(nats), sum(tokens), sum(sizes) if all(sizes) else 0)}
    metrics = {}
    for suffix, (loss, count, text_bytes) in (together | each if by_name else together).items():
        metrics[f"eval_loss{suffix}"] = loss / count if count else math.nan
        if text_bytes:
            metrics[f"eval_bits_per_byte{suffix}"] = loss / math.log(2) / text_bytes
    return metrics
