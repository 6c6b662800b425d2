"""Compiles the steps as the loop runs them: from shapes alone, with donated state and the compiler's options."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.parallel.compiler import compiler_options
from jaxlm.parallel.mesh import batch_sharding
from jaxlm.step.state import Setup
from jaxlm.step.steps import EvalStep, make_eval_step, make_train_step


def abstract_batch(setup: Setup) -> dict[str, jax.ShapeDtypeStruct]:
    config = setup.config
    types = {"inputs": jnp.int32, "targets": jnp.int32, "weights": jnp.float32}
    types |= {"segment_ids": jnp.int32} if config.data.isolate_documents else {}
    shape, sharding = (config.train.global_batch, config.data.seq_len), batch_sharding(setup.mesh)
    return {name: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for name, dtype in types.items()}


def compile_train_step(setup: Setup, platform: str | None = None, **more_options: Any) -> jax.stages.Compiled:
    options = compiler_options(setup.config.compiler, setup.platform) | more_options
    traced = jax.jit(make_train_step(setup), donate_argnums=0).trace(setup.abstract_state(), abstract_batch(setup))
    return traced.lower(lowering_platforms=(platform,) if platform else None).compile(options)


def jit_eval_step(setup: Setup) -> EvalStep:
    return jax.jit(make_eval_step(setup), compiler_options=compiler_options(setup.config.compiler, setup.platform))


def compiled_memory(compiled: jax.stages.Compiled) -> dict[str, int]:
    """The compiler's peak for one device, in its two parts."""
    analysis: Any = compiled.memory_analysis()
    state = analysis.argument_size_in_bytes
    return {"state_and_batch": state, "working_memory": analysis.peak_memory_in_bytes - state}
