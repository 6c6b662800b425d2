"""Asks for a stop when the config or a signal calls for one."""

import time
from collections.abc import Mapping
from typing import Any

from jaxlm.base.condition import parse_condition
from jaxlm.config.safeguards import watched_evaluation_metrics, watched_metrics
from jaxlm.step.state import TrainState
from jaxlm.training.hooks.base import Hook, LoopContext, Metrics
from jaxlm.training.hooks.control import Stop

TIMINGS = ("step_time", "samples_per_second", "tokens_per_second", "mfu")  # each host measures its own


class Stopping(Hook):
    def __init__(self, context: LoopContext) -> None:
        super().__init__(context)
        self.condition = parse_condition(self.config.stop.when) if self.config.stop.when else None
        self.watches_training = watched_metrics(self.config) != watched_evaluation_metrics(self.config)

    def before_loop(self, step: int, state: TrainState) -> None:
        stop = self.find_stop(step, {**self.recorder.latest, "step": step})
        is_passed = stop and stop.kind == "paused" and step != self.plan.last_step  # a resume goes on from those
        if stop and not is_passed and self.run_state.unevaluated == step:  # it has just been evaluated
            self.control.request_stop(stop)

    def before_step(self, step: int, state: TrainState) -> None:
        self.control.signals.can_wait = True  # there will be a step to save

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        if self.watches_training:  # whose metrics are otherwise read a step late
            self.wait_for_metrics()
        latest = {**self.recorder.latest, "step": step}
        stop = self.find_stop(step, latest)
        if stop:
            self.control.request_stop(stop)
        shared = {name: value for name, value in latest.items() if name not in TIMINGS}
        if (
            self.has_ended(step, shared)
            or self.is_due(step, self.config.stop.every or 0)
            or step == self.plan.last_step
        ):
            self.control.meet_at_this_step()  # the other causes depend on a host's own clock or signals

    def has_ended(self, step: int, metrics: Mapping[str, Any]) -> Stop | None:
        stop = self.config.stop
        if self.condition and self.condition.holds(metrics):
            return Stop(f"stop.when ({stop.when}) holds", "ended")
        since = self.run_state.history.improved_step
        was_evaluated = self.recorder.evaluated_step == step
        if stop.patience and was_evaluated and since is not None and step - since >= stop.patience:
            return Stop(f"{stop.metric} has not improved since step {since:,} (stop.patience)", "ended")
        return None

    def find_stop(self, step: int, metrics: Mapping[str, Any]) -> Stop | None:
        stop = self.config.stop
        signals = self.control.signals
        if ended := self.has_ended(step, metrics):
            return ended
        if step == self.config.train.stop_at:
            return Stop("that is train.stop_at", "paused")
        if signals.received:
            return self.control.stop_for_signal()
        if stop.minutes and time.monotonic() - signals.began > 60 * stop.minutes:
            return Stop(f"stop.minutes ({stop.minutes:g}) have passed", "interrupted")
        if stop.every and step % stop.every == 0:
            return Stop("that is a multiple of stop.every", "paused")
        return None
