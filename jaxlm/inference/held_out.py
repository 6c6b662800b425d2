"""The loss on held-out data, and the objective's other metrics."""

import collections
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlm.base.heartbeat import heartbeat
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.config.sources import key_of, training_sources
from jaxlm.data.sampling.held_out import HeldOutBatches
from jaxlm.step.state import TrainState


@dataclass
class Totals:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)  # weight, rows, bytes, tokens
    sums: dict[tuple[str, str], float] = field(default_factory=dict)  # by the metric, and the count that it is over

    def add(self, name: str, count: str, amount: float) -> None:
        self.sums[name, count] = self.sums.get((name, count), 0.0) + amount

    def means(self) -> dict[str, float]:
        means = collections.defaultdict[str, float](float)
        for (name, count), total in self.sums.items():
            means[name] += total / (self.counts[count] or math.nan)
        if self.counts["bytes"] and ("loss", "weight") in self.sums:
            means["bits_per_byte"] = self.sums["loss", "weight"] / math.log(2) / self.counts["bytes"]
        return dict(means)


def totals(eval_step: Callable[..., Any], state: TrainState, batches: HeldOutBatches) -> Totals:
    results: list[Any] = []
    found = Totals()
    for batch in batches:  # all are dispatched before any is read
        found.counts["tokens"] += int((batch["weights"] != 0).sum())
        rows = int(batch["weights"].reshape(len(batch["weights"]), -1).any(axis=1).sum())
        results.append((*eval_step(state, batch), rows, batches.count_bytes(batch)))
        heartbeat()
    for means, weight, rows, size in results:
        found.counts.update(weight=float(weight), rows=rows, bytes=size)  # type: ignore[call-overload]
        heartbeat()
        for name, mean in means.items():
            if mean.over_weights is not None:
                found.add(name, "weight", float(mean.over_weights) * float(weight))
            if mean.over_rows is not None:
                found.add(name, "rows", float(mean.over_rows) * rows)
    return found


def held_out_loss(
    eval_step: Callable[..., Any], state: TrainState, sets: Mapping[str, HeldOutBatches], by_name: bool
) -> dict[str, float]:
    """Over all the sets' tokens together; with `by_name` for each set too, as `eval_loss/NAME`."""
    each = {f"/{name}": totals(eval_step, state, batches) for name, batches in sets.items()}
    together = Totals()
    for found in each.values():
        together.counts.update(found.counts)
        for (name, count), total in found.sums.items():
            together.add(name, count, total)
    if not all(found.counts["bytes"] for found in each.values()):
        together.counts["bytes"] = 0
    shown = {"": together} | (each if by_name else {})
    means = {f"eval_{name}{suffix}": x for suffix, found in shown.items() for name, x in found.means().items()}
    return means | {f"eval_tokens{suffix}": found.counts["tokens"] for suffix, found in shown.items()}


def mixture_shares(config: Config, held_out: Collection[str]) -> dict[int, dict[str, float]]:
    """For each stage, by the steps before it: its sources' shares, by the names of their held-out sets.

    It is empty for a run that mixes nothing, or that trains on a source with no held-out set of that name.
    """
    names = {key_of(source): source.name for source in training_sources(config)}
    shares = {}
    for phase in phases(config):
        total = sum(source.weight for source in phase.sources)
        shares[phase.start] = {names[key_of(x)]: x.weight / total for x in phase.sources if x.weight}
    is_mixed = any(len(phase.sources) > 1 for phase in phases(config))
    return shares if is_mixed and all(name in held_out for each in shares.values() for name in each) else {}


def mixture_loss(shares: Mapping[int, Mapping[str, float]], step: int, metrics: Mapping[str, float]) -> float:
    """The sources' losses, weighted as in the stage that took that step."""
    start = max((start for start in shares if start < step), default=0)
    return sum(share * metrics[f"eval_loss/{name}"] for name, share in shares[start].items())
