"""What a hook is, and what all of them share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxlm.monitor.clock import Clock
from jaxlm.monitor.recorder import Fault, Recorder
from jaxlm.step.state import TrainState
from jaxlm.training.hooks.control import Control
from jaxlm.training.run import RunPlan, RunState

Metrics = Mapping[str, Any]


class RollbackNeeded(Exception):
    """A hook raises it to leave the loop. Every process must, at the same step."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


@dataclasses.dataclass(frozen=True)
class LoopContext:
    plan: RunPlan
    run_state: RunState
    recorder: Recorder
    clock: Clock
    control: Control


class Hook:
    """One of the loop's own hooks. It runs on every process.

    Unlike a user's, it is called at every step, while the devices may still be working on that step. Its `metrics` are
    arrays, and to read one makes the host wait.
    """

    def __init__(self, context: LoopContext) -> None:
        self.context = context
        self.plan = context.plan
        self.config = context.plan.config
        self.run_state = context.run_state
        self.recorder = context.recorder
        self.clock = context.clock
        self.control = context.control

    def before_loop(self, step: int, state: TrainState) -> None:
        """At the start, and again after each rollback. `step` steps have been taken."""

    def before_step(self, step: int, state: TrainState) -> None:
        """The step takes over the memory of `state`, so keep no part of it."""

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        """The step has been dispatched."""

    def on_bad_data(self, step: int, state: TrainState) -> None:
        """Bad data or a failed read is about to end the run, perhaps in this process alone. `step` was taken."""

    def after_loop(self) -> None:
        """However the loop ends."""

    def wait_for_metrics(self) -> None:
        """Brings the log up to the latest step, and leaves the loop if that step went wrong."""
        self.recorder.catch_up()
        if self.recorder.fault:
            raise RollbackNeeded(self.recorder.fault)

    def is_due(self, step: int, every: int) -> bool:
        """At each multiple of `every`, and at the end of the run. Never if it is 0."""
        return every > 0 and (step % every == 0 or step == self.config.train.steps)
