"""Balances the experts with no loss: after each update, a bias favours those that had less than their share."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxlm.model.params import Params
from jaxlm.step.state import StepPlan


def rebalanced(plan: StepPlan, params: Params, loads: Float[Array, "blocks experts"]) -> Params:
    """The balance biases after a batch with these loads. That of a frozen router is frozen with it."""
    rate = plan.config.model.moe.balance_rate
    learning = {spec.layer for spec in plan.optimizer.specs.values() if spec.role == "router"}
    directions = towards_mean(loads)
    return {
        name: params[name] + rate * directions[spec.layer]
        for name, spec in plan.specs.items()
        if spec.role == "balance_bias" and spec.layer in learning
    }


def towards_mean(loads: Float[Array, "blocks experts"]) -> Float[Array, "blocks experts"]:
    """sign(mean - load), exactly. The total of a large batch's loads is more than fp32, or even int32, can count."""
    experts = loads.shape[-1]
    quotients, remainders = jnp.divmod(loads.astype(jnp.int32), experts)
    return jnp.sign((quotients.sum(-1, keepdims=True) - loads) * experts + remainders.sum(-1, keepdims=True))
