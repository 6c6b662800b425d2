"""The training loop, and the life of a run around it. All that happens between two steps is in `hooks/`."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxlm.base.errors import ConfigError, DataError, RunError, is_transient
from jaxlm.checkpoint.run_folder import lock_run_folder
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.watchdog import Watchdog
from jaxlm.config.schema import Config
from jaxlm.data.remote.retries import waiting_unless
from jaxlm.monitor.clock import Clock
from jaxlm.monitor.console import show_messages
from jaxlm.monitor.metrics_file import latest_metrics
from jaxlm.monitor.signals import StopRequests
from jaxlm.ops.grouped.check import check_grouped_matmul
from jaxlm.step.state import TrainState
from jaxlm.step.steps import TrainStep
from jaxlm.training.announce import introduce, make_recorder, report_start, say_nothing_to_do, sum_up
from jaxlm.training.first_state import first_state
from jaxlm.training.hooks.base import Hook, LoopContext, RollbackNeeded
from jaxlm.training.hooks.control import Control
from jaxlm.training.hooks.order import make_hooks
from jaxlm.training.hooks.users import UserHooks
from jaxlm.training.memory_advice import memory_advice
from jaxlm.training.prepare import compile_step, prepare_run
from jaxlm.training.records import begin_branch, open_run_folder
from jaxlm.training.rollback import roll_back
from jaxlm.training.run import RunPlan, RunState
from jaxlm.training.workdir import check_workdir

log = logging.getLogger("jaxlm")


class Outcome(NamedTuple):
    metrics: dict[str, Any]
    is_interrupted: bool = False
    hook_failure: str | None = None
    is_paused: bool = False  # by train.stop_at or stop.every


def take_steps(context: LoopContext, train_step: TrainStep, hooks: Sequence[Hook]) -> tuple[int, TrainState]:
    """Trains from the run's checkpoint to its last step or a stop, and returns that step and its state."""
    plan = context.plan
    run_state = context.run_state
    step = run_state.start
    context.clock.back_to(step)
    with memory_advice(plan, "restoring the state" if run_state.checkpoint else "initialising the state"):
        # Without the wait, a failed allocation would show only in the first step.
        state = jax.block_until_ready(first_state(plan, run_state.checkpoint))
    batches = run_state.batches.prefetched(step, plan.last_step, plan.host_rows.place, plan.host_rows.rows)

    with contextlib.ExitStack() as closing:
        for hook in hooks:
            hook.before_loop(step, state)
            closing.callback(hook.after_loop)
        if context.control.stop:
            return step, state
        try:
            for step, batch in enumerate(context.clock.waiting_for(batches), run_state.start + 1):
                for hook in hooks:
                    hook.before_step(step, state)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, metrics = train_step(state, batch)
                for hook in hooks:
                    hook.after_step(step, state, metrics)
                if context.control.stop:
                    break
        except (ConfigError, DataError, OSError) as error:
            if isinstance(error, DataError) or is_transient(error):
                for hook in hooks:
                    hook.on_bad_data(step, state)
            raise
    return step, state


def take_steps_with_rollbacks(
    context: LoopContext, train_step: TrainStep, hooks: Sequence[Hook]
) -> tuple[int, TrainState]:
    while True:
        try:
            return take_steps(context, train_step, hooks)
        except RollbackNeeded as needed:
            fault = needed.fault
        context.clock.switch("lost")
        context.control.reset()
        roll_back(context.plan, context.run_state, fault, context.recorder)


def train_to_the_end(context: LoopContext, train_step: TrainStep, watchdog: Watchdog) -> Outcome:
    plan = context.plan
    with watchdog.strict():
        report_start(plan, context.run_state.start, context.recorder)
    if plan.mirror:
        plan.mirror.start()
    user_hooks = UserHooks(context)
    with watchdog.strict():
        user_hooks.on_start()
    try:
        with watchdog.strict(), waiting_unless(lambda: bool(context.control.signals.received)):
            step, state = take_steps_with_rollbacks(context, train_step, make_hooks(context, user_hooks))
    except Exception:
        if plan.peers.count == 1:  # with more, the others may never do their part of the save
            with contextlib.suppress(RunError):
                plan.store.wait()
        raise
    context.clock.switch("saving")
    plan.store.wait()
    user_hooks.on_end(step, state)
    return report_end(context, step)


def report_end(context: LoopContext, step: int) -> Outcome:
    stop = context.control.stop
    recorder = context.recorder
    is_finished = step == context.plan.config.train.steps and context.run_state.unevaluated is None
    if stop is None or (is_finished and not stop.failure):
        log.info(f"Finished {step:,} steps. The run is in {context.plan.workdir}.")
        return Outcome(recorder.latest)
    recorder.event(step, "stop", f"Saved and stopped at step {step:,}: {stop.reason}.", reason=stop.reason)
    return Outcome(recorder.latest, stop.kind == "interrupted", stop.failure, is_paused=stop.kind == "paused")


def compile_and_train(
    plan: RunPlan, run_state: RunState, requests: StopRequests, clock: Clock, watchdog: Watchdog
) -> Outcome:
    plan.peers.first(lambda: open_run_folder(plan, run_state))
    introduce(plan, run_state)
    begin_branch(plan, run_state)
    with clock.counting("compile"), memory_advice(plan, "compiling"):
        check_grouped_matmul(plan.config, plan.step_plan.mesh, plan.peers)
        plan, train_step = compile_step(plan, run_state)
    with contextlib.closing(make_recorder(plan, run_state, clock)) as recorder, memory_advice(plan, "training"):
        control = Control(plan.peers, requests)
        outcome = train_to_the_end(LoopContext(plan, run_state, recorder, clock, control), train_step, watchdog)
        control.meetings.close()
        return outcome


def finish_uploads(plan: RunPlan, outcome: Outcome, requests: StopRequests) -> Outcome:
    """Waits for the mirror, unless the run must go. One that leaves before its last upload counts as interrupted."""
    if not plan.mirror:
        return outcome
    is_cut_short = bool(outcome.is_interrupted or outcome.hook_failure)
    minutes = plan.config.stop.minutes
    time_limit = requests.began + 60 * minutes if minutes else math.inf
    requests.can_wait = True
    upload = plan.mirror.finish(lambda: is_cut_short or bool(requests.received) or time.monotonic() > time_limit)
    whole = f"The checkpoints in {plan.workdir} are whole."
    if upload.failure:
        message = f"{upload.failure} {whole} Mend that, and the same command uploads them."
        if not (is_cut_short or upload.is_cut_short):
            raise RunError(message)
        log.warning(message)
    elif upload.is_cut_short:
        log.warning(f"The mirror {plan.mirror.url} is not up to date. {whole} The same command uploads the rest.")
    return outcome._replace(is_interrupted=outcome.is_interrupted or upload.is_cut_short)


def train(config: Config, workdir: Path, peers: Peers, requests: StopRequests, is_in_sweep: bool = False) -> Outcome:
    """Runs or resumes the run in `workdir`. A sweep's member writes no report, and its time counts from now."""
    show_messages(peers.is_first)
    check_workdir(config, workdir)
    writes_report = peers.is_first and not is_in_sweep
    watchdog = Watchdog(peers, config.cluster.stall_timeout)
    with (
        watchdog.running(),
        lock_run_folder(workdir, peers),
        contextlib.closing(Clock(time.monotonic() if is_in_sweep else requests.began)) as clock,
        contextlib.ExitStack() as closing,
    ):
        plan, run_state = prepare_run(config, workdir, peers)
        if plan.mirror:
            closing.callback(plan.mirror.close)
        is_done = run_state.start >= plan.last_step and run_state.unevaluated != plan.last_step
        if is_done or run_state.history.ended:
            say_nothing_to_do(plan, run_state)
            is_paused = not run_state.history.ended and run_state.start < plan.config.train.steps
            outcome = Outcome(latest_metrics(workdir, run_state.start), is_paused=is_paused)
            if plan.mirror and run_state.start == max(plan.store.steps()):
                plan.mirror.start()
        else:
            try:
                outcome = compile_and_train(plan, run_state, requests, clock, watchdog)
            except RunError:
                sum_up(workdir, clock, with_report=writes_report)
                raise
            sum_up(workdir, clock, with_report=writes_report and not outcome.is_interrupted)
        outcome = finish_uploads(plan, outcome, requests)
    if outcome.hook_failure:
        peers.barrier()  # an error in one process ends all at once, and process 0 is the last to finish a save
        raise RunError(outcome.hook_failure)
    return outcome
