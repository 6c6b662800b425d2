"""Records a window of steps for XProf."""

import logging
from pathlib import Path
from typing import Any

import jax

from jaxlm.config.schema import TraceConfig

log = logging.getLogger("jaxlm")


class TraceWindow:
    def __init__(self, config: TraceConfig, workdir: Path) -> None:
        self.steps = (
            range(config.start, config.start + config.steps) if config.start and not jax.process_index() else range(0)
        )
        self.folder, self.recording = workdir / "trace", False

    def before(self, step: int, state: Any) -> None:
        """Starts or ends the recording. Either waits for the steps so far, so that the trace holds whole steps."""
        if (step in self.steps) == self.recording:
            return
        jax.block_until_ready(state)
        if self.recording:
            return self.close()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # every Python call would swamp the devices' events
        jax.profiler.start_trace(self.folder, profiler_options=options)
        self.recording = True

    def close(self) -> None:
        if self.recording:
            self.recording = False
            jax.profiler.stop_trace()
            log.info(f"The trace is written. To see it: xprof --logdir {self.folder}")
