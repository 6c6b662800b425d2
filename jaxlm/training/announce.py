"""What a run sets up for those who watch it, and what it tells them at the start and the end."""

import logging
from pathlib import Path

from jaxlm.checkpoint.retention import saves_regularly
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.layouts import describe_mesh
from jaxlm.config.moe import is_dropless
from jaxlm.data.sampling.usage import describe
from jaxlm.monitor.clock import Clock
from jaxlm.monitor.metrics_file import MetricsFile
from jaxlm.monitor.recorder import Recorder
from jaxlm.monitor.services import tracker_makers
from jaxlm.monitor.trackers import Trackers
from jaxlm.ops.grouped.kernels import describe_grouped_matmul
from jaxlm.optim.rates import schedule_warnings
from jaxlm.parallel.compiler import is_deterministic
from jaxlm.plan.size import count_frozen, count_parameters, flops_per_token
from jaxlm.plan.speed import speed_warnings
from jaxlm.training.bad_hosts import check_devices
from jaxlm.training.run import RunPlan, RunState

log = logging.getLogger("jaxlm")


def introduce(plan: RunPlan, run_state: RunState) -> None:
    """Says what is to come, before the compile."""
    config = plan.config
    if plan.changes:
        plan.changes.announce(config)
    for text in plan.component_changes:
        log.warning(f"Since the checkpoint, {text}.")
    count, frozen = count_parameters(config), count_frozen(config)
    log.info(
        f"Training {f'{count - frozen:,} of ' * bool(frozen)}{count:,} parameters for {config.train.steps:,} steps of "
        f"{config.train.global_batch} x {config.data.seq_len:,} tokens, in {plan.workdir}."
    )
    for usage in run_state.batches.usage():
        log.info(f"Data: {describe(usage)}.")
        if usage["path"] == "builtin":
            log.info("builtin is the source of Python's standard library. For your own data, set data.train.")
    documents = plan.first_batch["segment_ids"].max() + 1 if "segment_ids" in plan.first_batch else 1
    is_packed = plan.hardware.platform == "gpu" and not is_deterministic(config.compiler)
    if is_packed and documents > config.model.documents_per_row:
        log.warning(
            f"A sequence holds {documents} documents, more than model.documents_per_row "
            f"({config.model.documents_per_row}), so attention takes its slower path. Raise that key."
        )
    if config.eval.every and not plan.evaluation:
        log.info("There is no held-out data, so no evaluation. For one, set data.eval or data.split.")
    if not saves_regularly(config.checkpoint):
        log.info("checkpoint.every is 0, so the run's end is not saved.")
    if is_dropless(config.model):
        log.info(describe_grouped_matmul(config, plan.hardware.platform, plan.hardware.capability))
    for warning in [*schedule_warnings(config, run_state.start), *speed_warnings(config, plan.hardware)]:
        log.warning(warning)
    log.info(f"Compiling for {len(plan.devices)} {plan.hardware.name}: {describe_mesh(config.mesh)}.")


def say_nothing_to_do(plan: RunPlan, run_state: RunState) -> None:
    key = "train.steps" if plan.last_step == plan.config.train.steps else "train.stop_at"
    why = run_state.history.ended or f"{key} is {plan.last_step:,}"
    if run_state.history.ended and "ended_by_hooks" in (run_state.checkpoint or {}):
        why = f"a hook ended it: {why}. To go on, change or remove that hook, or add --config.resume.accept=components"
    log.info(f"Nothing to do: {plan.workdir} is at step {run_state.start:,}, and {why}.")


def peak_tokens_per_second(plan: RunPlan) -> float | None:
    if not plan.hardware.peak_flops:
        return None
    return plan.hardware.peak_flops * len(plan.devices) / flops_per_token(plan.config)


def make_recorder(plan: RunPlan, run_state: RunState, clock: Clock) -> Recorder:
    if not plan.peers.is_first:
        return Recorder(plan.config, None, peak_tokens_per_second(plan))
    clock.open(plan.workdir)
    file = MetricsFile(plan.workdir, run_state.start if run_state.checkpoint else None)
    trackers = Trackers(tracker_makers(plan.config, plan.workdir, run_state.history.run, config_json(plan.config)))
    trackers.go_back(run_state.start)
    return Recorder(plan.config, file, peak_tokens_per_second(plan), trackers)


def report_start(plan: RunPlan, start: int, recorder: Recorder) -> None:
    for step, fault in plan.recovery.damaged.items():
        message = f"The checkpoint of step {step:,} is damaged: {fault}."
        recorder.event(start, "damaged_checkpoint", message, logging.WARNING, checkpoint=step, fault=fault)
    if plan.changes and not plan.branch:
        message = f"Resuming from the checkpoint of step {start:,}."
        changes = [*plan.changes.texts.values(), *plan.changes.added, *plan.component_changes]
        recorder.event(start, "resume", message, changes=changes)
    check_devices(plan, start, recorder)


def sum_up(workdir: Path, clock: Clock, with_report: bool) -> None:
    clock.write()
    clock.log_summary()
    if with_report:
        report_on(workdir)


def report_on(workdir: Path) -> None:
    try:
        from jaxlm.monitor.report.page import write_report  # Bokeh takes a second

        write_report([workdir], workdir / "report.html", remember=True)
    except Exception as error:  # it must not change how the run ends
        log.warning(f"The report was not written: {error}")
