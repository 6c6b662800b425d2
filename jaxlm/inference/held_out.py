"""The loss on held-out data."""

import math

from jaxlm.data.batches import HeldOutBatches
from jaxlm.step.state import TrainState
from jaxlm.step.steps import EvalStep


def held_out_loss(eval_step: EvalStep, state: TrainState, batches: HeldOutBatches) -> dict[str, float]:
    results, text_bytes = [], 0
    for batch in batches:
        results.append(eval_step(state, batch))
        text_bytes += batches.count_bytes(batch)
    nats = sum(float(result["loss"]) * float(result["weight"]) for result in results)
    metrics = {"eval_loss": nats / sum(float(result["weight"]) for result in results)}
    return {**metrics, "eval_bits_per_byte": nats / math.log(2) / text_bytes} if text_bytes else metrics
