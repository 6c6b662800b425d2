"""Traces a user's model and loss from shapes alone, so that a fault in them shows before any long work."""

import functools
from dataclasses import replace

import jax

from jaxlm.base.errors import ConfigError
from jaxlm.config.components import MODEL_COMPONENTS, component_errors
from jaxlm.config.objectives import objective_spec
from jaxlm.config.safeguards import OTHER_FIELDS, TRAINING_METRICS, optional_metrics
from jaxlm.config.schema import Config, MeshConfig
from jaxlm.forward.losses import Batch, Means
from jaxlm.model.params import Params
from jaxlm.step.accumulation import batch_gradients
from jaxlm.step.batch import prepare_batch
from jaxlm.step.compile import abstract_batch
from jaxlm.step.reference import with_reference
from jaxlm.step.state import StepPlan, TrainState

RESERVED = {*TRAINING_METRICS, *OTHER_FIELDS, "weight", "seconds", "bits_per_byte", "perplexity"} - {"z_loss"}


def gradients(plan: StepPlan, state: TrainState, batch: Batch) -> tuple[Means, Params]:
    batch, _ = prepare_batch(plan, batch, 1.0, state.step)
    return batch_gradients(plan, plan.inputs_of(state), with_reference(plan, state, batch))


def check_components(plan: StepPlan) -> list[str]:
    """Returns the names of what the objective reports beside its loss."""
    config = plan.config
    spec = objective_spec(config)
    if not config.components.change_the_model:
        return spec.metrics(config)
    objective = plan.model.objective
    if objective.examples is None and objective.fields() != spec.fields(config):
        raise ConfigError("components.objective has fields() of its own, so it needs examples(path, encode) too.")
    batch = abstract_batch(plan, objective.fields())
    given = [key for key in MODEL_COMPONENTS if getattr(config.components, key)]
    with component_errors(" or ".join(given)):  # a fault in the backward pass does not tell whose it is
        means, _ = jax.eval_shape(functools.partial(gradients, plan), plan.abstract_state(), batch)
    names = [name for name in means.by_name if name != "loss"]
    for name in names:
        if name in RESERVED or name in optional_metrics(config) or name.startswith("eval_") or not name.isidentifier():
            raise ConfigError(
                f"components.objective reports {name!r}, which is taken or is no Python name. Call it something else."
            )
    if config.model.z_loss and "z_loss" not in names:
        raise ConfigError("model.z_loss is set, and components.objective leaves that term out. Set it to 0.")
    return names


def check_components_on_one_device(config: Config) -> None:
    """For a plan, which has none of the run's devices."""
    if config.components.change_the_model:
        model = replace(config.model, attention="auto", moe=replace(config.model.moe, kernel="auto"))
        train = replace(config.train, micro_batch=None, offload_activations=False, offload_optimizer=False)
        check_components(StepPlan(replace(config, model=model, train=train, mesh=MeshConfig()), jax.devices()[:1]))
