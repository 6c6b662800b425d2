"""Everything before the first step: the checks, the choice of micro-batch, the run folder and the compile."""

import dataclasses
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
from jaxlm.config.schema import Config
from jaxlm.data.batches import TrainingBatches, held_out_batches
from jaxlm.data.builtin import copy_builtin
from jaxlm.data.sources import completed, source_names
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
        stored = None if self.saved is None else self.store.note(self.saved)

        config = completed(on_devices(config, len(self.devices)), workdir)
        config = with_micro_batch(
            as_before(config, stored["config"], self.hardware) if stored else config, self.hardware
        )
        self.setup = Setup(config, self.devices)
        require_fit(config, self.hardware)
        self.batches, self.held_out = TrainingBatches(config, workdir), held_out_batches(config, workdir)
        if stored:
            check_resumable(workdir, stored, self.note())
        self.start = self.saved or 0
        self.stop = min(config.train.steps, config.train.stop_at or config.train.steps)

    @property
    def config(self) -> Config:
        return self.setup.config

    def note(self) -> dict[str, Any]:
        return run_note(self.config, self.batches.identities())

    def begin(self) -> jax.stages.Compiled:
        """Opens the run folder, says what is to come, and returns the train step."""
        try:
            self.workdir.mkdir(parents=True, exist_ok=True)
            self.write_config()
            if "builtin" in (*source_names(self.config), self.config.data.eval):
                copy_builtin(self.workdir)
            self.store.discard_partial()
        except OSError as error:
            raise DataError(f"Cannot write in {self.workdir}: {error.strerror}. Give another --workdir.") from None
        self.introduce()
        self.setup, step = compile_to_fit(self.config, self.devices, self.hardware, self.chooses_micro_batch)
        self.write_config()  # the compiler may have asked for a smaller micro-batch
        chosen = ", chosen to fit" if self.chooses_micro_batch else ""
        log.info(f"Micro-batch {self.config.train.micro_batch}{chosen}; passes in a step: {passes(self.config)}.")
        return step

    def write_config(self) -> None:
        write_whole(self.workdir / "config.json", json.dumps(config_json(self.config), indent=1) + "\n")

    def introduce(self) -> None:
        config, mesh = self.config, self.config.mesh
        log.info(
            f"Training {count_parameters(config.model):,} parameters for {config.train.steps:,} steps of "
            f"{config.train.global_batch} x {config.data.seq_len:,} tokens, in {self.workdir}."
        )
        if "builtin" in source_names(config):
            log.info("Data: builtin, the source of Python's standard library. For your own, set data.train.")
        if config.eval.every and not self.held_out:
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
        if self.saved is None:
            return self.setup.init_state()
        return self.store.restore(self.saved, self.setup.abstract_state())

    def peak_tokens_per_second(self) -> float | None:
        peak = self.hardware.peak_flops
        return peak and peak * len(self.devices) / flops_per_token(self.config.model, self.config.data.seq_len)
