"""The second half of the train step: from gradients to the next state, with the guards around the optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxlm.model.params import Params
from jaxlm.optim.guards import for_step, judge
from jaxlm.optim.hyperparameters import Hyperparameters
from jaxlm.optim.loss_scale import can_back_off, current_scale, update_scaler
from jaxlm.optim.schedule import rate_schedule
from jaxlm.step.balance import rebalanced
from jaxlm.step.fp8_scales import update_scaling
from jaxlm.step.state import StepPlan, TrainState


def apply_gradients(
    plan: StepPlan,
    state: TrainState,
    grads: Params,
    hyperparameters: Hyperparameters,
    *,
    loss: Array,
    total_loss: Array,
    has_targets: Array,
    fp8_maxima: Array,
    expert_loads: Array | None = None,
) -> tuple[TrainState, dict[str, Any]]:
    """The next state, and the metrics of the update.

    `grads` are those of `total_loss`, without the loss scale, for the weights that train. The guards look for spikes
    in `loss`, which has no auxiliary terms.
    """
    config = plan.config
    grad_norm = optax.tree.norm(grads)
    opt_state = state.opt_state
    if config.train.offload_optimizer:
        # The barrier keeps the state on the host for as long as the backward pass needs the room.
        opt_state, grad_norm = lax.optimization_barrier((opt_state, grad_norm))
        opt_state = jax.device_put(opt_state, jax.memory.Space.Device)

    guard = for_step(config, state.guard, state.step)
    rate_factor = guard.rate_factor
    weights = {name: state.params[name] for name in plan.optimizer.specs}
    with jax.named_scope("optimizer"):
        updates, new_opt_state = plan.optimizer.update(
            grads,
            opt_state,
            weights,
            step=state.step,
            rate_factor=rate_factor,
            loss=total_loss,
            hyperparameters=hyperparameters,
        )
        new_weights = optax.apply_updates(weights, updates)
    if expert_loads is not None:
        new_weights |= rebalanced(plan, state.params, expert_loads)
        weights = {name: state.params[name] for name in new_weights}

    finite = jnp.isfinite(grad_norm) & jnp.isfinite(total_loss) & jnp.isfinite(fp8_maxima).all()
    excused = can_back_off(config.precision, state.scaler) & jnp.isfinite(total_loss)
    accepted, guard = judge(config.guards, guard, loss, finite, excused, has_targets)
    new_fp8 = state.fp8 and update_scaling(config.precision.fp8_scaling, state.fp8, fp8_maxima, state.step)

    # A skipped update leaves weights and moments as they were; the step, the data and the schedule move on.
    new_state = TrainState(
        step=state.step + 1,
        params=state.params | optax.tree.where(accepted, new_weights, weights),
        opt_state=optax.tree.where(accepted, new_opt_state, opt_state),
        scaler=update_scaler(config.precision, state.scaler, finite),
        guard=guard,
        fp8=optax.tree.where(accepted, new_fp8, state.fp8),
    )
    metrics = {
        "lr": rate_schedule(config, hyperparameters.rates)(state.step) * rate_factor,
        "grad_norm": grad_norm,
        "param_norm": optax.tree.norm(new_state.params),
        "loss_scale": current_scale(config.precision, state.scaler),
        "overflow_count": new_state.scaler.overflows,
        "overflows_in_a_row": guard.overflows_in_a_row,
        "spike_count": guard.spikes,
        "plateau_count": guard.plateaus,
    }
    place = jax.device_put if config.train.offload_optimizer else lax.with_sharding_constraint
    return place(new_state, plan.state_shardings().replace(frozen={})).replace(frozen=state.frozen), metrics
