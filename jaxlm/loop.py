"""The training loop: the only code that holds state from one step to the next."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import jax

from jaxlm.checkpoint.run_folder import held
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.launch import Run
from jaxlm.monitor.console import show_messages
from jaxlm.monitor.recorder import Recorder
from jaxlm.monitor.signals import Interrupted, stop_requests
from jaxlm.monitor.trace import TraceWindow
from jaxlm.parallel.mesh import batch_sharding
from jaxlm.plan.fit import advice_if_out_of_memory

log = logging.getLogger("jaxlm")


def train(config: Config, workdir: Path) -> dict[str, Any]:
    show_messages()
    run = Run(config, workdir)
    if run.start >= run.stop:
        ended = "train.steps" if run.stop == run.config.train.steps else "train.stop_at"
        log.info(f"Nothing to do: {workdir} is at step {run.start:,}, and {ended} is {run.stop:,}.")
        return {"step": run.start}
    with held(workdir), advice_if_out_of_memory(run.config, run.hardware):
        train_step = run.begin()
        with stop_requests() as signals:
            metrics = take_steps(run, train_step, signals)
    if metrics["step"] < run.config.train.steps:
        log.info(f"Saved and stopped at step {metrics['step']:,}.")
    else:
        log.info(f"Finished {metrics['step']:,} steps. The run is in {workdir}.")
    if metrics["step"] < run.stop:
        raise Interrupted
    return metrics


def take_steps(run: Run, train_step: jax.stages.Compiled, signals: list[str]) -> dict[str, Any]:
    config, store, sharding = run.config, run.store, batch_sharding(run.setup.mesh)
    stages = {phase.start: phase.name for phase in phases(config)} if config.stages else {}
    state = run.first_state()
    batches = run.batches.prefetched(run.start, run.stop, lambda batch: jax.device_put(batch, sharding))
    trace = TraceWindow(config.trace, run.workdir)
    recorder = Recorder(config, run.workdir, run.start, run.stop, run.peak_tokens_per_second())

    def is_due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == config.train.steps)

    with contextlib.closing(recorder), contextlib.closing(store), contextlib.closing(trace):
        if run.saved is not None:
            recorder.event(run.start, "resume", f"Resuming from the checkpoint of step {run.start:,}.")
        elif 0 in config.checkpoint.extra_steps:
            store.save(0, state, run.note(0))
        if run.first_weights and run.evaluation:  # what the run has to improve on
            with recorder.paused():
                recorder.evaluation(0, run.evaluation(state))
        for step, batch in enumerate(batches, run.start + 1):
            trace.before(step, state)
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                state, metrics = train_step(state, batch)
            recorder.dispatched(step, metrics)
            if name := stages.get(step - 1):
                recorder.event(step, "stage", f"Stage {name} begins at step {step:,}.", name=name)
            if run.evaluation and (is_due(step, config.eval.every) or step in stages):
                with recorder.paused():
                    recorder.evaluation(step, run.evaluation(state))
            stopping = bool(signals) or step == config.train.stop_at
            if stopping or step in config.checkpoint.extra_steps or is_due(step, config.checkpoint.every):
                with recorder.paused():
                    store.save(step, state, run.note(step))
            store.check()
            if stopping:
                break
        recorder.catch_up()
    return recorder.latest
