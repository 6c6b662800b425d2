"""Everything before the first step: the checks, the choice of micro-batch, the run folder and the compile."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax

from jaxlm.checkpoint.init_from import load_params, with_own_checkpoint, with_source
from jaxlm.checkpoint.resume import check_resumable, run_note
from jaxlm.checkpoint.run_folder import unwritable, write_record, write_tokenizer
from jaxlm.checkpoint.saved import open_model
from jaxlm.checkpoint.store import CheckpointStore, read_note
from jaxlm.config.devices import on_devices, passes
from jaxlm.config.errors import DataError
from jaxlm.config.schema import Config
from jaxlm.config.sources import uses_builtin
from jaxlm.data.batches import TrainingBatches
from jaxlm.data.builtin import copy_builtin
from jaxlm.data.sources import Sources, completed
from jaxlm.data.usage import describe
from jaxlm.inference.in_run import Evaluation
from jaxlm.parallel.process import all_devices, use_compile_cache
from jaxlm.plan.fit import compile_to_fit, fits, micro_batches, require_fit, with_micro_batch
from jaxlm.plan.hardware import Hardware, hardware_of
from jaxlm.plan.size import count_parameters, flops_per_token
from jaxlm.plan.speed import speed_warnings
from jaxlm.step.state import Setup, TrainState

log = logging.getLogger("jaxlm")


def as_before(config: Config, stored: dict[str, Any], hardware: Hardware) -> Config:
    """On the same mesh an unset micro-batch stays what it was, since another would round differently."""
    if config.train.micro_batch or stored["mesh"] != dataclasses.asdict(config.mesh):
        return config
    same = (option for option in micro_batches(config) if option.train.micro_batch == stored["train"]["micro_batch"])
    return next((option for option in same if fits(option, hardware)), config)


class Run:
    """A run that is ready to begin. Making one checks the input, and compiles and writes nothing."""

    def __init__(self, config: Config, workdir: Path) -> None:
        use_compile_cache()
        self.workdir, self.devices = workdir, all_devices()
        self.hardware, self.chooses_micro_batch = hardware_of(self.devices), config.train.micro_batch is None
        self.store = CheckpointStore(workdir, config.checkpoint)
        self.saved = max(self.store.steps(), default=None)
        stored = None if self.saved is None else read_note(self.store.folder / str(self.saved))

        config = (
            with_own_checkpoint(config, self.store.folder / str(self.saved), stored["config"])
            if stored
            else with_source(config)
        )
        config = completed(on_devices(config, len(self.devices)), workdir)
        config = with_micro_batch(
            as_before(config, stored["config"], self.hardware) if stored else config, self.hardware
        )
        self.setup = Setup(config, self.devices)
        require_fit(config, self.hardware)
        sources = Sources(config, workdir)
        self.batches, self.evaluation = TrainingBatches(sources), Evaluation(sources)
        self.first_weights = (
            open_model(config.train.init_from).weights() if config.train.init_from and not stored else None
        )
        self.start = self.saved or 0
        self.first_batch = self.batches.batch(self.start)
        if stored:
            check_resumable(workdir, stored, self.note(self.start))
        self.stop = min(config.train.steps, config.train.stop_at or config.train.steps)

    @property
    def config(self) -> Config:
        return self.setup.config

    def note(self, step: int) -> dict[str, Any]:
        return run_note(self.config, self.batches.history(step))

    def begin(self) -> jax.stages.Compiled:
        """Opens the run folder, says what is to come, and returns the train step."""
        if max(self.store.steps(), default=None) != self.saved:
            raise DataError(
                f"Another run has just saved in {self.workdir}. Run the same command again to resume from that."
            )
        try:
            write_record(self.workdir, self.config, self.batches.identities)
            write_tokenizer(self.workdir, self.evaluation.tokenizer, self.config.data.chat_template)
            if uses_builtin(self.config):
                copy_builtin(self.workdir)
            self.store.discard_partial()
        except OSError as error:
            raise unwritable(self.workdir, error) from None
        self.introduce()
        self.setup, step = compile_to_fit(
            self.config, self.devices, self.hardware, self.chooses_micro_batch, self.first_batch.keys()
        )
        write_record(
            self.workdir, self.config, self.batches.identities
        )  # the compiler may have asked for a smaller micro-batch
        self.evaluation.start(self.setup)
        chosen = ", chosen to fit" if self.chooses_micro_batch else ""
        log.info(f"Micro-batch {self.config.train.micro_batch}{chosen}; passes in a step: {passes(self.config)}.")
        return step

    def introduce(self) -> None:
        config, mesh = self.config, self.config.mesh
        log.info(
            f"Training {count_parameters(config.model):,} parameters for {config.train.steps:,} steps of "
            f"{config.train.global_batch} x {config.data.seq_len:,} tokens, in {self.workdir}."
        )
        for usage in self.batches.usage():
            log.info(f"Data: {describe(usage)}.")
            if usage["path"] == "builtin":
                log.info("builtin is the source of Python's standard library. For your own data, set data.train.")
        documents = self.first_batch["segment_ids"].max() + 1 if "segment_ids" in self.first_batch else 1
        if self.hardware.platform == "gpu" and documents > config.model.documents_per_row:
            log.warning(
                f"A sequence holds {documents} documents, more than model.documents_per_row "
                f"({config.model.documents_per_row}), so attention takes its slower path. Raise that key."
            )
        if config.eval.every and not self.evaluation:
            log.info("There is no held-out data, so no evaluation. For one, set data.eval or data.split.")
        if not config.checkpoint.every:
            log.info("checkpoint.every is 0, so the run's end is not saved.")
        for warning in speed_warnings(config, self.hardware):
            log.warning(warning)
        log.info(
            f"Compiling for {len(self.devices)} {self.hardware.name}: "
            f"data {mesh.data} x tensor {mesh.tensor}, ZeRO-{mesh.zero}."
        )

    def first_state(self) -> TrainState:
        if self.first_weights:
            log.info(f"Starting from the weights of {self.config.train.init_from}, with a fresh optimizer.")
            return self.setup.init_state(load_params(self.first_weights, self.setup.layout.stored, self.config))
        if self.saved is None:
            return self.setup.init_state()
        return self.store.restore(self.saved, self.setup.abstract_state())

    def peak_tokens_per_second(self) -> float | None:
        peak = self.hardware.peak_flops
        return peak and peak * len(self.devices) / flops_per_token(self.config.model, self.config.data.seq_len)
