"""The training loop: the only code that holds state from one step to the next."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

import jax

from jaxlm.checkpoint.resume import check_resumable, config_json, run_note
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.devices import on_devices, passes
from jaxlm.config.errors import DataError
from jaxlm.config.paths import write_whole
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.data.batches import TrainingBatches, held_out_batches
from jaxlm.data.builtin import copy_builtin
from jaxlm.data.sources import completed, source_names
from jaxlm.inference.held_out import held_out_loss
from jaxlm.monitor.console import show_messages
from jaxlm.monitor.recorder import Recorder
from jaxlm.monitor.signals import Interrupted, stop_requests
from jaxlm.parallel.mesh import batch_sharding
from jaxlm.parallel.process import all_devices, use_compile_cache
from jaxlm.plan.fit import require_fit, with_micro_batch
from jaxlm.plan.hardware import hardware_of
from jaxlm.plan.size import count_parameters, flops_per_token
from jaxlm.step.state import Setup, TrainState
from jaxlm.step.steps import make_eval_step, make_train_step

log = logging.getLogger("jaxlm")


class Run:
    """A run that is ready to start. Every check is made here, before anything is compiled or written."""

    def __init__(self, config: Config, workdir: Path) -> None:
        devices = all_devices()
        self.workdir, self.hardware = workdir, hardware_of(devices)
        self.config = config = with_micro_batch(completed(on_devices(config, len(devices)), workdir), self.hardware)
        require_fit(config, self.hardware)
        self.setup = Setup(config, devices)
        self.batches = TrainingBatches(config, workdir)
        self.held_out = held_out_batches(config, workdir)
        self.store = CheckpointStore(workdir, config.checkpoint)
        self.note = run_note(config, self.batches.identities())
        self.saved = max(self.store.steps(), default=None)
        if self.saved is not None:
            check_resumable(workdir, self.store.note(self.saved), self.note)
        self.start = self.saved or 0
        self.stop = min(config.train.steps, config.train.stop_at or config.train.steps)

    def open_folder(self) -> None:
        try:
            self.workdir.mkdir(parents=True, exist_ok=True)
            write_whole(self.workdir / "config.json", json.dumps(config_json(self.config), indent=1) + "\n")
            if "builtin" in (*source_names(self.config), self.config.data.eval):
                copy_builtin(self.workdir)
            self.store.discard_partial()
        except OSError as error:
            raise DataError(f"Cannot write in {self.workdir}: {error.strerror}. Give another --workdir.") from None

    def introduce(self) -> None:
        config, mesh = self.config, self.config.mesh
        log.info(
            f"Training {count_parameters(config.model):,} parameters for {config.train.steps:,} steps of "
            f"{config.train.global_batch} x {config.data.seq_len:,} tokens, in {self.workdir}.\n"
            f"Devices: {self.setup.mesh.size} {self.hardware.name} (data {mesh.data} x tensor {mesh.tensor}, "
            f"ZeRO-{mesh.zero}); micro-batch {config.train.micro_batch}, passes per step {passes(config)}."
        )
        if "builtin" in source_names(config):
            log.info("Data: builtin, the source of Python's standard library. For your own, set data.train.")
        if config.eval.every and not self.held_out:
            log.info("There is no held-out data, so no evaluation. For one, set data.eval or data.split.")
        if not config.checkpoint.every:
            log.info("checkpoint.every is 0, so the run's end is not saved.")

    def first_state(self) -> TrainState:
        if self.saved is None:
            return self.setup.init_state()
        return self.store.restore(self.saved, self.setup.abstract_state())

    def peak_tokens_per_second(self) -> float | None:
        peak = self.hardware.peak_flops
        return peak and peak * self.setup.mesh.size / flops_per_token(self.config.model, self.config.data.seq_len)

    def is_due(self, step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.config.train.steps)


def train(config: Config, workdir: Path) -> dict[str, Any]:
    show_messages()
    run = Run(config, workdir)
    if run.start >= run.stop:
        ended = "train.steps" if run.stop == run.config.train.steps else "train.stop_at"
        log.info(f"Nothing to do: {workdir} is at step {run.start:,}, and {ended} is {run.stop:,}.")
        return {"step": run.start}
    run.open_folder()
    run.introduce()
    use_compile_cache()
    with stop_requests() as signals:
        metrics = take_steps(run, signals)
    if metrics["step"] < run.config.train.steps:
        log.info(f"Saved and stopped at step {metrics['step']:,}.")
    else:
        log.info(f"Finished {metrics['step']:,} steps. The run is in {workdir}.")
    if metrics["step"] < run.stop:
        raise Interrupted
    return metrics


def take_steps(run: Run, signals: list[str]) -> dict[str, Any]:
    config, store, sharding = run.config, run.store, batch_sharding(run.setup.mesh)
    stages = {phase.start: phase.name for phase in phases(config)} if config.stages else {}
    state = run.first_state()
    jitted = jax.jit(make_train_step(run.setup), donate_argnums=0)
    train_step = jitted.lower(state, jax.device_put(run.batches.batch(run.start), sharding)).compile()
    eval_step = jax.jit(make_eval_step(run.setup))
    batches = run.batches.prefetched(run.start, run.stop, lambda batch: jax.device_put(batch, sharding))
    recorder = Recorder(config, run.workdir, run.start, run.stop, run.peak_tokens_per_second())

    with contextlib.closing(recorder), contextlib.closing(store):
        if run.saved is not None:
            recorder.event(run.start, "resume", f"Resuming from the checkpoint of step {run.start:,}.")
        elif 0 in config.checkpoint.extra_steps:
            store.save(0, state, run.note)
        for step, batch in enumerate(batches, run.start + 1):
            state, metrics = train_step(state, batch)
            recorder.dispatched(step, metrics)
            if name := stages.get(step - 1):
                recorder.event(step, "stage", f"Stage {name} begins at step {step:,}.", name=name)
            if run.held_out and run.is_due(step, config.eval.every):
                with recorder.paused():
                    recorder.evaluation(step, held_out_loss(eval_step, state, run.held_out))
            stopping = bool(signals) or step == config.train.stop_at
            if stopping or step in config.checkpoint.extra_steps or run.is_due(step, config.checkpoint.every):
                with recorder.paused():
                    store.save(step, state, run.note)
            store.check()
            if stopping:
                break
        recorder.catch_up()
    return recorder.latest
