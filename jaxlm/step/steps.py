"""The train step and the evaluation step. Both are pure, and neither waits for the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.config.moe import sparse_blocks
from jaxlm.config.schema import ModelConfig
from jaxlm.forward.losses import Batch, Mean
from jaxlm.ops.routing import Routing
from jaxlm.optim.hyperparameters import Hyperparameters
from jaxlm.optim.loss_scale import current_scale
from jaxlm.step.accumulation import batch_gradients, batch_loss
from jaxlm.step.batch import prepare_batch
from jaxlm.step.reference import with_reference
from jaxlm.step.state import StepPlan, TrainState
from jaxlm.step.stats import step_stats
from jaxlm.step.update import apply_gradients

Metrics = dict[str, Any]
TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]
SharedTrainStep = Callable[[TrainState, Batch, Hyperparameters], tuple[TrainState, Metrics]]
EvalStep = Callable[[TrainState, Batch], Metrics]


def make_train_step(plan: StepPlan) -> TrainStep:
    """With the config's own hyperparameters."""
    step = make_shared_train_step(plan)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return step(state, batch, plan.optimizer.hyperparameters)

    return train_step


def make_shared_train_step(plan: StepPlan) -> SharedTrainStep:
    """It serves any config that differs from the plan's only in its hyperparameters."""
    config = plan.config

    def train_step(state: TrainState, batch: Batch, hyperparameters: Hyperparameters) -> tuple[TrainState, Metrics]:
        scale = current_scale(config.precision, state.scaler)
        batch, weight = prepare_batch(plan, batch, scale, state.step, hyperparameters.seed)
        means, grads = batch_gradients(plan, plan.inputs_of(state), with_reference(plan, state, batch))
        fp8_maxima = jnp.array([grads.pop(name) for name in plan.layout.fp8_scales])
        expert_loads = means.routing.loads if means.routing else None  # counts, which have no loss scale in them
        means, grads = jax.tree.map(lambda x: x / scale, (means, grads))
        new_state, metrics = apply_gradients(
            plan,
            state,
            grads,
            hyperparameters,
            loss=means.loss.value,
            total_loss=means.minimised,
            has_targets=weight != 0,
            fp8_maxima=fp8_maxima,
            expert_loads=expert_loads,
        )
        metrics |= {name: mean.value for name, mean in means.by_name.items()}
        if means.routing:
            metrics |= routing_metrics(config.model, means.routing)
        stats = step_stats(config, state.step, grads, means.routing)
        if stats:
            metrics["stats"] = stats
        return new_state, metrics

    return train_step


def routing_metrics(model: ModelConfig, routing: Routing) -> Metrics:
    shares = routing.shares[jnp.array(sparse_blocks(model))]
    metrics = {
        "moe_balance_loss": routing.balance_loss,
        "moe_max_load": shares[:, :-1].max() * model.moe.experts,
        "moe_min_load": shares[:, :-1].min() * model.moe.experts,
        "moe_dropped": shares[:, -1].mean(),
    }
    return metrics | ({"moe_z_loss": routing.z_loss} if model.moe.z_loss else {})


def evaluate_batch(plan: StepPlan, state: TrainState, batch: Batch) -> tuple[dict[str, Mean], Array]:
    """The means, and the weight that they are over."""
    batch, weight = prepare_batch(plan, batch, 1.0)
    return batch_loss(plan, plan.inputs_of(state), with_reference(plan, state, batch)).by_name, weight


def make_eval_step(plan: StepPlan) -> EvalStep:
    def eval_step(state: TrainState, batch: Batch) -> Metrics:
        means, weight = evaluate_batch(plan, state, batch)
        return {name: mean.value for name, mean in means.items()} | {"weight": weight}

    return eval_step
