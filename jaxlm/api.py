"""The public functions. Each takes a config as `load_config` or `default_config` returns it."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from ml_collections import ConfigDict

from jaxlm.base.errors import ConfigError, Interrupted
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.process import all_devices
from jaxlm.config.components import Components
from jaxlm.config.load import parse_config
from jaxlm.config.moe import for_any_compile
from jaxlm.config.schema import Config
from jaxlm.data.sampling.batches import HostBatch, TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.monitor.signals import stop_requests
from jaxlm.monitor.streams import lossy_console
from jaxlm.ops.grouped.check import check_grouped_matmul
from jaxlm.optim.schedule import Schedule, rate_schedule
from jaxlm.step import steps
from jaxlm.step.component_checks import check_components
from jaxlm.step.state import StepPlan, TrainState

if TYPE_CHECKING:
    from jaxlm.training.branch_start import BranchStart

Devices = Sequence[jax.Device] | None


def _branch(config: Config) -> "BranchStart | None":
    if not config.train.branch_from:
        return None
    from jaxlm.training.branch_start import BranchStart  # Orbax takes seconds to import

    return BranchStart(config)


def _complete(config: ConfigDict, components: Components | None) -> Config:
    parsed = parse_config(config, components)
    branch = _branch(parsed)
    if branch:
        return branch.config
    if parsed.train.init_from:
        from jaxlm.pretrained.source_settings import with_source

        parsed = with_source(parsed)
    if parsed.distill.teacher:
        from jaxlm.pretrained.teacher import with_teacher

        parsed = with_teacher(parsed)
    return complete_config(parsed)


def _plan(config: Config, devices: Devices) -> StepPlan:
    plan = StepPlan(for_any_compile(config), all_devices() if devices is None else devices)
    check_components(plan)
    return plan


def _checked_plan(config: ConfigDict, devices: Devices, components: Components | None) -> StepPlan:
    plan = _plan(_complete(config, components), devices)
    check_grouped_matmul(plan.config, plan.mesh)
    return plan


def init_state(config: ConfigDict, devices: Devices = None, components: Components | None = None) -> TrainState:
    """The state before the first step, sharded by `config.mesh`. `state.params` is a dict of fp32 arrays."""
    branch = _branch(parse_config(config, components))
    if branch:
        return branch.state(_plan(branch.config, devices))
    plan = _plan(_complete(config, components), devices)
    if not (plan.config.train.init_from or plan.config.teacher):
        return plan.init_state()
    from jaxlm.training.saved_models import state_from_names

    return state_from_names(plan)


def make_train_step(
    config: ConfigDict, devices: Devices = None, components: Components | None = None
) -> steps.TrainStep:
    """A pure `step(state, batch) -> (state, metrics)`, ready for `jax.jit`."""
    return steps.make_train_step(_checked_plan(config, devices, components))


def make_eval_step(config: ConfigDict, devices: Devices = None, components: Components | None = None) -> steps.EvalStep:
    """A pure `step(state, batch) -> metrics`: the mean `loss`, the `weight` that it is over, and any other means."""
    return steps.make_eval_step(_checked_plan(config, devices, components))


def get_batch(config: ConfigDict, step: int, components: Components | None = None) -> HostBatch:
    """The whole batch that training uses after `step` steps, as NumPy arrays."""
    if operator.index(step) < 0:
        raise ConfigError(f"get_batch takes the number of steps already taken, from 0 up, not {step}.")
    branch = _branch(parse_config(config, components))
    if branch:
        return branch.batch(operator.index(step))
    return TrainingBatches(open_sources(_complete(config, components))).batch(operator.index(step))


def make_schedule(config: ConfigDict) -> Schedule:
    """The learning rate as a function of the steps already taken."""
    resolved = parse_config(config)
    is_complete = resolved.train.steps is not None and not resolved.train.branch_from
    return rate_schedule(resolved if is_complete else _complete(config, None))


def train(config: ConfigDict, workdir: str | os.PathLike[str], components: Components | None = None) -> dict[str, Any]:
    """Runs or resumes the whole loop, and returns the latest metrics."""
    from jaxlm.training import loop  # Orbax takes seconds to import

    with lossy_console(), stop_requests() as requests:
        outcome = loop.train(parse_config(config, components), Path(workdir).expanduser(), Peers(), requests)
    if outcome.is_interrupted:
        raise Interrupted
    return outcome.metrics
