"""Statistics on demand. The step makes those of the gradients, under a condition; the rest come from the state."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.base.errors import ConfigError
from jaxlm.config.resolve import stats_every
from jaxlm.config.schema import Config
from jaxlm.model.params import Params
from jaxlm.ops.routing import Routing
from jaxlm.optim.state import moments
from jaxlm.parallel.mesh import replicated
from jaxlm.step.state import StepPlan, TrainState

Stats = dict[str, Any]  # each kind of statistic, by the names of the parameters


def squares(arrays: Params) -> Params:
    return {name: jnp.sum(jnp.square(x.astype(jnp.float32))) for name, x in arrays.items()}


def count_zeros(arrays: Params) -> Params:
    return {name: jnp.sum(x == 0, dtype=jnp.float32) for name, x in arrays.items()}


def to_dump(config: Config, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if config.stats.dump and re.search(config.stats.dump, name)}


def check_dump(plan: StepPlan) -> None:
    pattern = plan.config.stats.dump
    if pattern and not to_dump(plan.config, plan.stored):
        raise ConfigError(
            f"stats.dump ({pattern!r}) matches no parameter. Their names are like layers.0.mlp.up.weight."
        )


def step_stats(config: Config, step: Array, grads: Params, routing: Routing | None) -> Stats:
    """They are zeros unless the step is one that logs them. `step` counts those taken before it."""

    def measure() -> Stats:
        return {
            "gradients": squares(grads) if config.stats.gradients else {},
            "zeros": count_zeros(grads) if config.stats.zeros else {},
            "dump": to_dump(config, grads),
        }

    def nothing() -> Stats:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(measure))

    wanted = config.stats.gradients or config.stats.zeros or config.stats.dump
    stats = lax.cond((step + 1) % stats_every(config) == 0, measure, nothing) if wanted else {}
    return stats | ({"routing": routing.shares} if routing and config.stats.routing else {})


class StateStats:
    """Call `before` ahead of a step that logs, and `after` behind it."""

    def __init__(self, plan: StepPlan) -> None:
        self.plan = plan
        self.old: Params = {}
        self.measured = jax.jit(self.measure, out_shardings=replicated(plan.mesh))

    def before(self, state: TrainState) -> None:
        """The step overwrites the weights, so their change needs a copy."""
        self.old = jax.tree.map(jnp.copy, state.params) if self.plan.config.stats.updates else {}

    def measure(self, state: TrainState, old: Params, of_step: Stats) -> Stats:
        config = self.plan.config
        stats = of_step | {
            "updates": squares({name: state.params[name] - x for name, x in old.items()}),
            "weights": squares(state.params) if config.stats.weights else {},
            "dumped": to_dump(config, state.params),
        }
        if config.stats.optimizer:
            by_kind = moments(state.opt_state, self.plan.trainable)
            if config.train.offload_optimizer:
                by_kind = jax.device_put(by_kind, jax.memory.Space.Device)
            stats |= {f"optimizer_{kind}": squares(arrays) for kind, arrays in by_kind.items()}
        if state.fp8 and config.stats.fp8:
            stats["fp8"] = dict(zip(self.plan.layout.fp8_scales, state.fp8.scales, strict=True))
        return stats

    def after(self, state: TrainState, of_step: Stats) -> Stats:
        stats = self.measured(state, self.old, of_step)
        self.old = {}
        return jax.device_get(stats)
