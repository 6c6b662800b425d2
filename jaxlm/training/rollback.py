"""Takes a run back to a good checkpoint, and leads its data past what it has read since."""

import dataclasses
import logging

from jaxlm.base.errors import RunError
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import Manifest, write_manifest
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.monitor.recorder import Fault, Recorder
from jaxlm.training.records import make_manifest, write_run_record
from jaxlm.training.resume import Changes
from jaxlm.training.resume_components import state_differences
from jaxlm.training.run import RunPlan, RunState


def roll_back(plan: RunPlan, run_state: RunState, fault: Fault, recorder: Recorder) -> None:
    """Points `run_state` at the checkpoint to go on from. Every process calls it."""
    plan.store.wait()
    plan.peers.barrier()
    limit = plan.config.guards.max_rollbacks
    if run_state.history.rollbacks >= limit:
        recorder.event(fault.step, "gave_up", "Giving up.", reason=fault.reason)
        raise RunError(
            f"{fault}, and the run has had its {limit} rollbacks (guards.max_rollbacks). Its checkpoints are whole. "
            "Look at the data with jaxlm inspect, lower the rate, or raise that key."
        )

    recovery = Recovery(plan.store, plan.mirror, is_running=True)
    checkpoint = choose_checkpoint(recovery, run_state.history, fault)
    if checkpoint:
        check_state_fits(plan, checkpoint, fault)
    run_state.checkpoint = checkpoint
    run_state.unevaluated = None
    run_state.history = history_after_rollback(plan, run_state, fault, recovery.steps())
    run_state.batches.follow(run_state.history.detours)
    plan.peers.first(lambda: record_rollback(plan, run_state, recovery, recorder))

    target = run_state.start
    message = f"{fault}. Rolling back to step {target:,}"
    passed_over = 0
    if fault.blames_data:
        message += f", and passing over the data of steps {target + 1:,} to {fault.step:,}"
        passed_over = fault.step - target
    details = dict(from_step=fault.step, reason=fault.reason, passed_over=passed_over)
    recorder.event(target, "rollback", f"{message}.", logging.WARNING, **details)


def choose_checkpoint(recovery: Recovery, history: History, fault: Fault) -> Manifest | None:
    """The newest whole one from before the fault, or else a later one. None if the run must start over."""
    earliest = history.earlier[-1]["until"] if history.earlier else 0  # before that the data had another order
    steps = [step for step in recovery.steps() if step >= earliest]
    good = [step for step in steps if step <= fault.good_until]
    # A checkpoint that has just failed again may hold the fault's seed, so one before it comes first.
    good.sort(key=lambda step: step == history.rolled_back_to)
    doubtful = sorted(step for step in steps if step > fault.good_until)
    checkpoint = recovery.newest_whole([*good, *doubtful])
    if checkpoint is None and (steps or earliest or history.parent):
        raise RunError(f"{fault}, and no checkpoint in {recovery.store.folder} is whole, so the run cannot roll back.")
    return checkpoint


def check_state_fits(plan: RunPlan, checkpoint: Manifest, fault: Fault) -> None:
    """A checkpoint may be from before an edit to the components. The user has accepted that, so only arrays count."""
    arrays = state_differences(plan.store, checkpoint, plan.step_plan)
    if arrays:
        raise RunError(
            f"{fault}, and the checkpoint of step {checkpoint['step']:,} does not fit this run's components: {arrays}. "
            "So the run cannot roll back. Its checkpoints are as they were."
        )


def history_after_rollback(plan: RunPlan, run_state: RunState, fault: Fault, saved: list[int]) -> History:
    """That of the chosen checkpoint, with what the run must not forget of the time since."""
    now = run_state.history
    checkpoint = run_state.checkpoint
    target = run_state.start
    detours = now.detours
    if fault.blames_data:
        detours = [detour for detour in detours if detour[0] < target]
        detours.append([target, run_state.batches.used(fault.step)])
    history = dataclasses.replace(
        History(**checkpoint["history"]) if checkpoint else History(now.run),
        earlier=now.earlier,
        shards=now.shards,
        extra_tokens=now.extra_tokens,
        returns=now.returns,
        pinned=now.pinned,
        detours=detours,
        rollbacks=now.rollbacks + 1,
        rolled_back_to=target,
        ended=None,  # if the run ended there, it has since been told to go on
    )
    if checkpoint:
        Changes(checkpoint, plan.asked, plan.workdir).bring_up_to_date(history)
    history.go_back(target, fault.step, saved)
    return history


def record_rollback(plan: RunPlan, run_state: RunState, recovery: Recovery, recorder: Recorder) -> None:
    """Writes it all down, so that a crash neither leads into the same fault again, nor undoes a change of config."""
    checkpoint = run_state.checkpoint
    target = run_state.start
    if checkpoint:
        manifest = {"saved_with": checkpoint["config"]} | checkpoint | make_manifest(plan, run_state, target)
        manifest.pop("ended_by_hooks", None)
        write_manifest(plan.store.path(target), manifest)
    recovery.clear_after(target)
    write_run_record(plan, run_state)
    plan.store.on_change()
    recorder.rewind(target)
