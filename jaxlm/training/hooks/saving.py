"""Saves a checkpoint when one is due, and before every stop."""

import time

from jaxlm.checkpoint.retention import is_save_due, saves_regularly
from jaxlm.step.state import TrainState
from jaxlm.training.hooks.base import Hook, LoopContext, Metrics
from jaxlm.training.hooks.guarding import Guarding
from jaxlm.training.memory_advice import memory_advice
from jaxlm.training.records import make_manifest, record_evaluation

MINUTES_AT_RISK = 5  # of unsaved steps, past which a run saves before its tasks


class Saving(Hook):
    def __init__(self, context: LoopContext, guarding: Guarding) -> None:
        super().__init__(context)
        self.guarding = guarding
        self.saved_at = time.monotonic()

    def before_loop(self, step: int, state: TrainState) -> None:
        if self.run_state.unevaluated == step:
            self.control.agree()
            self.finish_early_save(step)
        elif not self.run_state.checkpoint and (0 in self.config.checkpoint.extra_steps or self.is_best(0)):
            save(self.context, 0, state)

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        if self.run_state.unevaluated == step and self.recorder.evaluated_step != step:
            return  # it is saved, and stops without its tasks
        is_wanted = self.control.settle(wants_save=self.is_older_than(self.config.checkpoint.every_minutes))
        if self.run_state.unevaluated == step:
            self.finish_early_save(step)
        elif is_wanted or self.control.stop or self.is_best(step) or is_save_due(self.config, step):
            self.save_checked(step, state)
        self.plan.store.check()

    def is_older_than(self, minutes: float | None) -> bool:
        return bool(minutes and time.monotonic() - self.saved_at > 60 * minutes)

    def before_tasks(self, step: int, state: TrainState) -> bool:
        """lm-eval's tasks may take an hour, so a save comes first. Returns False if they are left to a resume."""
        saving = self.config.checkpoint
        if signalled := self.control.stop_for_signal():
            self.control.request_stop(signalled)
        is_at_risk = saves_regularly(saving) and self.is_older_than(MINUTES_AT_RISK)
        is_wanted = self.control.agree(wants_save=is_at_risk or self.is_older_than(saving.every_minutes))
        stop = self.control.stop
        if (is_wanted or stop or is_save_due(self.config, step)) and not self.ended():
            self.run_state.unevaluated = step
            self.save_checked(step, state)
        return not (stop and stop.kind == "interrupted")

    def finish_early_save(self, step: int) -> None:
        self.run_state.history.ended = self.ended()
        self.run_state.unevaluated = None
        self.control.saved_step = step
        with self.recorder.paused(), self.clock.counting("saving"):
            self.plan.store.wait()
            self.plan.peers.first(lambda: record_evaluation(self.plan, self.run_state, step))

    def save_checked(self, step: int, state: TrainState) -> None:
        self.saved_at = time.monotonic()
        self.wait_for_metrics()
        self.guarding.check_replicas(step, state)  # a restore would give every replica one's copy
        self.run_state.history.ended = self.ended()
        save(self.context, step, state)

    def ended(self) -> str | None:
        stop = self.control.stop
        return stop.reason if stop and stop.kind in ("ended", "ended_by_hook") else None

    def on_bad_data(self, step: int, state: TrainState) -> None:
        is_unsaved = step > self.run_state.start and step != self.control.saved_step
        if is_unsaved and saves_regularly(self.config.checkpoint) and self.plan.peers.count == 1:
            self.wait_for_metrics()
            save(self.context, step, state)

    def is_best(self, step: int) -> bool:
        return self.config.checkpoint.keep_best and self.run_state.history.best_step == step


def save(context: LoopContext, step: int, state: TrainState) -> None:
    """Starts a save, which goes on in the background if there is room for that."""
    plan = context.plan
    with context.recorder.paused(), context.clock.counting("saving"), memory_advice(plan, "saving"):
        manifest = make_manifest(plan, context.run_state, step)
        is_overflowing = context.recorder.latest.get("overflows_in_a_row", 0) > 0
        manifest["in_doubt"] = bool(plan.config.guards.rollback_after and is_overflowing)
        if context.run_state.unevaluated == step:
            manifest["unevaluated"] = True
        if context.control.stop and context.control.stop.kind == "ended_by_hook":
            manifest["ended_by_hooks"] = plan.hooks  # with others, the run may go on
        plan.store.save(step, state.replace(frozen={}), manifest)
        if plan.waits_for_saves:
            plan.store.wait()
    context.control.saved_step = step
    context.clock.saved(step)
