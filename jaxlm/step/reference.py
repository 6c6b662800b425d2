"""Runs a batch through the model as it was before the first step, for an objective that compares the two."""

import copy
from typing import Any

import jax.numpy as jnp

from jaxlm.config.objectives import objective_spec
from jaxlm.forward.losses import DROPOUT_SEED, REFERENCE_SCORES, Batch, Mean, Means
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.model.layers import HiddenStates
from jaxlm.model.params import Params
from jaxlm.parallel.collectives import all_gather, shard_count
from jaxlm.step.accumulation import batch_loss
from jaxlm.step.frozen import REFERENCE
from jaxlm.step.state import StepPlan, TrainState

ROW_NUMBER = "row_number"


class Scorer:
    """A model whose one metric is a table of the batch's scores. Each micro-batch fills its rows, and the sum has all.

    So the pass is an evaluation like any other, on every layout.
    """

    def __init__(self, model: ModelWithLoss, rows: int) -> None:
        self.inner = model
        self.rows = rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def head_loss(self, params: Params, x: HiddenStates, batch: Batch) -> Means:
        model = self.inner.bind(params)
        scores = self.inner.objective.scores(model, all_gather(model.finish(x), "sequence"), batch)
        table = jnp.zeros((self.rows, *scores.shape[1:])).at[batch[ROW_NUMBER]].set(scores / shard_count("sequence"))
        return Means(Mean(jnp.float32(0)), {}, {REFERENCE_SCORES: Mean(table)}, model.no_routing())

    def loss(self, params: Params, batch: Batch) -> Means:
        return self.head_loss(params, self.inner.run_blocks(params, batch)[0], batch)


def reference_params(plan: StepPlan, state: TrainState) -> Params:
    current = plan.inputs_of(state)
    without_adapters = {name: jnp.zeros_like(current[name]) for name, spec in plan.specs.items() if spec.adapts}
    copies = {name: state.frozen[REFERENCE + name] for name in current if REFERENCE + name in state.frozen}
    return current | without_adapters | copies


def with_reference(plan: StepPlan, state: TrainState, batch: Batch) -> Batch:
    if not objective_spec(plan.config).has_reference:
        return batch
    rows = len(batch["weights"])
    scoring: Any = copy.copy(plan)
    scoring.model = Scorer(plan.model, rows)
    plain = {name: x for name, x in batch.items() if name != DROPOUT_SEED} | {ROW_NUMBER: jnp.arange(rows)}
    means = batch_loss(scoring, reference_params(plan, state), plain)
    return {**batch, REFERENCE_SCORES: means.metrics[REFERENCE_SCORES].value}
