"""The train step and the evaluation step. Both are pure, and neither waits for the host."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxlm.objectives.causal_lm import Batch
from jaxlm.optim.guards import for_step, judge
from jaxlm.optim.loss_scale import can_back_off, current_scale, update_scaler
from jaxlm.optim.schedule import rate_schedule
from jaxlm.step.passes import batch_gradients, batch_loss, normalised
from jaxlm.step.state import Setup, TrainState

Metrics = dict[str, Array]
TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]
EvalStep = Callable[[TrainState, Batch], Metrics]


def make_train_step(setup: Setup) -> TrainStep:
    config, shardings = setup.config, setup.state_shardings()
    rate = rate_schedule(config)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        scale = current_scale(config.precision, state.scaler)
        batch, weight = normalised(setup, batch, scale, state.step)
        losses, grads = jax.tree.map(lambda x: x / scale, batch_gradients(setup, state.params, batch))
        grad_norm = optax.tree.norm(grads)

        guard = for_step(config, state.guard, state.step)
        with jax.named_scope("optimizer"):
            where = dict(step=state.step, rate_factor=guard.rate_factor)
            updates, opt_state = setup.optimizer.update(grads, state.opt_state, state.params, **where)
            updated = optax.apply_updates(state.params, updates), opt_state
        # A skipped update leaves weights and moments as they were; the step, the data and the schedule move on.
        finite = jnp.isfinite(grad_norm) & jnp.isfinite(losses.total)
        excused = can_back_off(config.precision, state.scaler) & jnp.isfinite(losses.total)
        accepted, judged = judge(config.guards, guard, losses.cross_entropy, finite, excused, has_targets=weight != 0)
        params, opt_state = optax.tree.where(accepted, updated, (state.params, state.opt_state))
        scaler = update_scaler(config.precision, state.scaler, finite)

        metrics = {
            "loss": losses.cross_entropy,
            "lr": rate(state.step) * guard.rate_factor,
            "grad_norm": grad_norm,
            "param_norm": optax.tree.norm(params),
            "loss_scale": scale,
            "overflow_count": scaler.overflows,
            "overflows_in_a_row": judged.overflows_in_a_row,
            "spike_count": judged.spikes,
            "plateau_count": judged.plateaus,
        }
        if config.model.z_loss:
            metrics["z_loss"] = losses.total - losses.cross_entropy
        state = TrainState(step=state.step + 1, params=params, opt_state=opt_state, scaler=scaler, guard=judged)
        return lax.with_sharding_constraint(state, shardings), metrics

    return train_step


def make_eval_step(setup: Setup) -> EvalStep:
    def eval_step(state: TrainState, batch: Batch) -> Metrics:
        batch, weight = normalised(setup, batch, 1.0)
        return {"loss": batch_loss(setup, state.params, batch).cross_entropy, "weight": weight}

    return eval_step
