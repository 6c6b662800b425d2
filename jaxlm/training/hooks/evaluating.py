"""Evaluates when that is due, and keeps track of the best results."""

import logging
import math
from collections.abc import Mapping

from jaxlm.config.safeguards import watched_evaluation_metrics
from jaxlm.step.state import TrainState
from jaxlm.training.hooks.base import Hook, LoopContext, Metrics
from jaxlm.training.hooks.recording import stage_starts
from jaxlm.training.hooks.saving import Saving
from jaxlm.training.memory_advice import memory_advice

log = logging.getLogger("jaxlm")


class Evaluating(Hook):
    def __init__(self, context: LoopContext, saving: Saving) -> None:
        super().__init__(context)
        self.saving = saving
        self.stage_edges = set(stage_starts(self.config))

    def before_loop(self, step: int, state: TrainState) -> None:
        is_first_start = not self.run_state.checkpoint and not self.run_state.history.rollbacks
        if self.plan.evaluation and self.config.train.init_from and is_first_start:
            self.evaluate(0, state)  # what the run has to improve on
            self.recorder.latest.clear()  # and no reason to stop
        elif self.run_state.unevaluated == step:
            self.evaluate(step, state)

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        if self.plan.evaluation and (self.is_due(step, self.config.eval.every) or step in self.stage_edges):
            self.wait_for_metrics()
            if self.config.eval.tasks and not self.saving.before_tasks(step, state):
                return
            self.evaluate(step, state)
            self.control.meet_at_this_step()  # a signal may have waited long already

    def evaluate(self, step: int, state: TrainState) -> None:
        assert self.plan.evaluation
        with self.recorder.paused(), self.clock.counting("evaluation"), memory_advice(self.plan, "evaluating"):
            results = self.plan.evaluation(state)
            self.recorder.evaluation(step, results)
        missing = [name for name in watched_evaluation_metrics(self.config) if name not in results]
        if missing:
            log.warning(f"The run cannot stop on {missing[0]}: its evaluation gives only {', '.join(results)}.")
        self.note_best_loss(step, results)
        self.note_improvement(step, results)

    def note_best_loss(self, step: int, results: Mapping[str, float]) -> None:
        """For `checkpoint.keep_best`."""
        history = self.run_state.history
        best = math.inf if history.best_loss is None else history.best_loss
        if results.get("eval_loss", math.nan) < best:
            history.best_step = step
            history.best_loss = results["eval_loss"]

    def note_improvement(self, step: int, results: Mapping[str, float]) -> None:
        """For `stop.patience`."""
        history = self.run_state.history
        stop = self.config.stop
        value = results.get(stop.metric, math.nan)
        if not (stop.patience and math.isfinite(value)):
            return
        before = history.improved_value
        if before is None or (value - before if stop.higher_is_better else before - value) > stop.min_delta:
            history.improved_step = step
            history.improved_value = value
