"""Compiles the steps as the loop runs them: from shapes alone, with donated state and the compiler's options."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxlm.ops.attention.deterministic import marked_deterministic
from jaxlm.optim.hyperparameters import Hyperparameters
from jaxlm.parallel.axes import CONTEXT, DATA, EXPERT
from jaxlm.parallel.compiler import asks_for_determinism, compiler_options
from jaxlm.parallel.mesh import batch_sharding, replicated
from jaxlm.step.sharing import shared
from jaxlm.step.state import StepPlan
from jaxlm.step.steps import TrainStep, evaluate_batch, make_shared_train_step

_analyses = weakref.WeakKeyDictionary[jax.stages.Compiled, Any]()  # each takes a while, and a sweep asks again


def abstract_batch(plan: StepPlan, fields: Collection[str]) -> dict[str, jax.ShapeDtypeStruct]:
    rows = plan.config.train.global_batch
    sharding = batch_sharding(plan.mesh)
    forms = {name: plan.model.objective.fields()[name] for name in fields}
    return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding) for name, x in forms.items()}


def host_hyperparameters(plan: StepPlan) -> Hyperparameters:
    """In the types that the step takes."""
    return jax.tree.map(lambda x: np.asarray(x, getattr(x, "dtype", np.float32)), plan.optimizer.hyperparameters)


def abstract_hyperparameters(plan: StepPlan) -> Hyperparameters:
    sharding = replicated(plan.mesh)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype, sharding=sharding), host_hyperparameters(plan))


def with_hyperparameters(plan: StepPlan, compiled: jax.stages.Compiled) -> TrainStep:
    """`step(state, batch)`, from the result of `compile_train_step`. The plan's numbers go to the devices once."""

    def place(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback((), replicated(plan.mesh), lambda _: x)

    hyperparameters = jax.tree.map(place, host_hyperparameters(plan))
    return lambda state, batch: compiled(state, batch, hyperparameters)


def options_of(plan: StepPlan) -> dict[str, Any]:
    zero_shards = math.prod(plan.mesh.shape[axis] for axis in (DATA, EXPERT, CONTEXT))
    return compiler_options(plan.config.compiler, plan.platform, zero_shards)


@shared
def compile_train_step(
    plan: StepPlan, fields: Collection[str], platform: str | None = None, **more_options: Any
) -> jax.stages.Compiled:
    """For batches that hold these fields. It takes the hyperparameters as a third argument."""
    options = options_of(plan) | more_options
    step = jax.jit(make_shared_train_step(plan), donate_argnums=0)
    traced = step.trace(plan.abstract_state(), abstract_batch(plan, fields), abstract_hyperparameters(plan))
    with marked_deterministic() if asks_for_determinism(options) else contextlib.nullcontext():
        return traced.lower(lowering_platforms=(platform,) if platform else None).compile(options)


@shared
def jit_eval_step(plan: StepPlan) -> Callable[..., Any]:
    return jax.jit(functools.partial(evaluate_batch, plan), compiler_options=options_of(plan))


def compiled_memory(compiled: jax.stages.Compiled) -> dict[str, int]:
    """What the compiler allocates on one device. Its own `peak` would count the host's buffers, and no gaps."""
    if compiled not in _analyses:
        _analyses[compiled] = compiled.memory_analysis()
    analysis = _analyses[compiled]
    new_outputs = max(analysis.output_size_in_bytes - analysis.alias_size_in_bytes, 0)
    working = analysis.temp_size_in_bytes + new_outputs
    return {"state_and_batch": analysis.argument_size_in_bytes, "working_memory": working}
