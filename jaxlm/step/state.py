"""The training state, and the fixed parts that every step is made from."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxlm.config.devices import on_devices
from jaxlm.config.origins import TEACHER
from jaxlm.config.schema import Config
from jaxlm.forward.build import first_values
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.model.params import Params
from jaxlm.optim.guards import Guard, init_guard
from jaxlm.optim.loss_scale import Scaler, init_scaler
from jaxlm.optim.optimizer import Optimizer
from jaxlm.optim.state import OptimizerState, is_offloadable, mirrored_weight
from jaxlm.parallel.mesh import compute_capability, make_mesh, on_host, replicated, target_platform
from jaxlm.step.fp8_scales import Scaling, init_scaling
from jaxlm.step.frozen import frozen_arrays
from jaxlm.step.layout import Layout
from jaxlm.step.sharing import shared


class TrainState(struct.PyTreeNode):
    step: Array  # steps taken
    params: Params
    opt_state: OptimizerState
    scaler: Scaler
    guard: Guard
    fp8: Scaling | None = None
    frozen: Params = struct.field(default_factory=dict)  # in the compute type. See step/frozen.py.


def guard_counts(state: TrainState) -> dict[str, int]:
    """As the step's metrics name them."""
    counts = dict(
        overflow_count=state.scaler.overflows, spike_count=state.guard.spikes, plateau_count=state.guard.plateaus
    )
    return {name: int(count) for name, count in counts.items()}


class StepPlan:
    """A config on some devices. It holds no arrays, so it also serves devices that are only described."""

    def __init__(self, config: Config, devices: Sequence[jax.Device]) -> None:
        self.config = config = on_devices(config, len(devices))
        self.mesh = make_mesh(config.mesh, devices)
        self.platform = target_platform(self.mesh)
        self.model = ModelWithLoss(config, self.platform, compute_capability(self.mesh))
        self.layout = Layout(self.model.specs, config.mesh, config.precision, self.mesh)
        self.specs = {name: self.model.specs[name] for name in self.layout.shapes}  # without FP8's scales
        self.frozen = frozen_arrays(config, self.specs)
        self.stored = {name: x for name, x in self.layout.stored.items() if name not in self.frozen}  # of `params`
        self.optimizer = Optimizer(config, {name: x for name, x in self.specs.items() if x.origin != TEACHER})
        self.trainable = self.optimizer.trainable
        self.differentiated = self.trainable.union(self.layout.fp8_scales)

    def inputs_of(self, state: TrainState) -> Params:
        """What the model reads: the parameters, frozen or not, and FP8's scales."""
        frozen = {name: x for name, x in state.frozen.items() if name in self.specs}
        scales = dict(zip(self.layout.fp8_scales, state.fp8.scales, strict=True)) if state.fp8 else {}
        return state.params | frozen | scales

    def state_around(self, params: Params) -> TrainState:
        scaler = init_scaler(self.config.precision)
        guard = init_guard(self.config.guards)
        return TrainState(
            jnp.int32(0),
            params,
            self.optimizer.init(params),
            scaler,
            guard,
            init_scaling(self.config, self.layout.fp8_scales),
        )

    def abstract_state(self) -> TrainState:
        """Shapes and shardings."""
        return self.abstract_checkpoint().replace(frozen=self.abstract_frozen())

    def abstract_frozen(self) -> dict[str, Any]:
        layout = self.layout
        return {
            name: jax.ShapeDtypeStruct(layout.shapes[like], layout.compute_dtype(like), sharding=layout.stored[like])
            for name, (_, like) in self.frozen.items()
        }

    def abstract_checkpoint(self) -> TrainState:
        """All but the frozen arrays. One with a parameter's name and shape is sharded like it, any other replicated."""

        def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            name = mirrored_weight(path, leaf, self.layout.shapes)
            sharding = replicated(self.mesh) if name is None else self.layout.stored[name]
            if self.config.train.offload_optimizer and path[0].name == "opt_state" and is_offloadable(leaf):
                sharding = on_host(sharding)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        params = {name: jax.ShapeDtypeStruct(self.layout.shapes[name], jnp.float32) for name in self.stored}
        return jax.tree.map_with_path(placed, jax.eval_shape(self.state_around, params))

    def state_shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state())

    @shared
    def jit_state_around(self) -> Callable[..., TrainState]:
        return jax.jit(self.state_around, out_shardings=self.state_shardings().replace(frozen={}), donate_argnums=0)

    def init_state(self, params: Params | None = None, frozen: Params | None = None) -> TrainState:
        """Around the arrays given. The rest are drawn."""
        given = params or {}
        fresh = {name: self.specs[name] for name in self.stored if name not in given}
        params = given | first_values(self.config, fresh, self.layout.stored)
        return self.jit_state_around()(params).replace(frozen=self.all_frozen(frozen or {}))

    def all_frozen(self, given: Params) -> Params:
        """One that is not given has its parameter's first value."""
        drawn = Params()
        for name, (_, like) in self.frozen.items():
            if name not in given:
                first = first_values(self.config, {like: self.specs[like]}, self.layout.stored)[like]
                drawn[name] = first.astype(self.layout.compute_dtype(like))
        return given | drawn
