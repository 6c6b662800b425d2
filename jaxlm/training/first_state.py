"""The arrays that the steps start from: a checkpoint's, another model's weights, or fresh ones."""

import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp

from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.load import parse_config
from jaxlm.config.origins import BASE
from jaxlm.model.params import Params
from jaxlm.parallel.mesh import replicated
from jaxlm.step.fp8_scales import init_scaling
from jaxlm.step.state import StepPlan, TrainState
from jaxlm.training.run import RunPlan

log = logging.getLogger("jaxlm")


def first_state(plan: RunPlan, checkpoint: Manifest | None) -> TrainState:
    frozen = frozen_arrays(plan)
    if checkpoint:
        return restored_state(plan.step_plan, plan.store, checkpoint).replace(frozen=frozen)
    name = plan.config.train.init_from
    if not name:
        return plan.step_plan.init_state(frozen=frozen)
    from jaxlm.pretrained.init_from import load_params
    from jaxlm.pretrained.open import open_model

    log.info(f"Starting from the weights of {name}, with a fresh optimizer.")
    source = plan.origins[BASE].saved if BASE in plan.origins else plan.init_from
    source = source or open_model(name, peers=plan.peers)  # a run that resumed has not opened it
    return plan.step_plan.init_state(load_params(source, plan.step_plan.stored, plan.config), frozen)


def frozen_arrays(plan: RunPlan) -> Params:
    if not plan.origins:
        return {}
    from jaxlm.training.saved_models import load_frozen

    return load_frozen(plan.step_plan, {key: origin.checked(plan.peers) for key, origin in plan.origins.items()})


def step_plan_as_saved(step_plan: StepPlan, checkpoint: Manifest) -> StepPlan:
    """The plan whose state the checkpoint should hold: this one, with the guards and the FP8 that it was saved with."""
    # A rollback brings `config` up to date, and keeps the first one as `saved_with`. Neither holds the components.
    saved = parse_config(checkpoint.get("saved_with", checkpoint["config"]))
    config = step_plan.config
    precision = dataclasses.replace(config.precision, fp8=saved.precision.fp8, fp8_scaling=saved.precision.fp8_scaling)
    as_saved = dataclasses.replace(config, precision=precision, guards=saved.guards)
    return step_plan if as_saved == config else StepPlan(as_saved, list(step_plan.mesh.devices.flat))


def restored_state(step_plan: StepPlan, store: CheckpointStore, checkpoint: Manifest) -> TrainState:
    """Reads the checkpoint. The guards' window and FP8's scales start afresh if their shapes have changed."""
    config = step_plan.config
    as_saved = step_plan_as_saved(step_plan, checkpoint)
    state = store.restore(checkpoint["step"], as_saved.abstract_checkpoint(), as_saved.state_around)
    on_every_device = functools.partial(jax.jit, out_shardings=replicated(step_plan.mesh))
    if as_saved.config.guards.window != config.guards.window:
        empty = on_every_device(lambda: dict(losses=jnp.zeros(config.guards.window), accepted=jnp.int32(0)))()
        state = state.replace(guard=state.guard._replace(**empty))
    if as_saved.config.precision != config.precision:
        scaling = on_every_device(lambda: init_scaling(config, step_plan.layout.fp8_scales))()
        state = state.replace(fp8=scaling)
    return state
