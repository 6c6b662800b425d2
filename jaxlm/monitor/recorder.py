"""Reads each step's metrics one step late, so that the devices never wait for the host, and passes them on."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxlm.config.batch_sizes import batch_sizes, is_ramped
from jaxlm.config.schema import Config
from jaxlm.monitor.console import RunConsole
from jaxlm.monitor.metrics_file import MetricsFile

log = logging.getLogger("jaxlm")


class Recorder:
    def __init__(
        self, config: Config, workdir: Path, start: int, stop: int, peak_tokens_per_second: float | None
    ) -> None:
        self.config, self.stop, self.peak = config, stop, peak_tokens_per_second
        self.sizes = batch_sizes(config.train)
        self.file = MetricsFile(workdir, start)
        self.console = RunConsole(start, stop, config.train.steps)
        self.unread: tuple[int, Mapping[str, jax.Array]] | None = None
        self.timed_from = start, time.perf_counter()
        self.latest: dict[str, Any] = {}

    def dispatched(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        """Takes the metrics of a step that may still be running, and reads those of the step before."""
        self.catch_up()
        self.unread = step, metrics

    def catch_up(self) -> None:
        if self.unread is None:
            return
        (step, metrics), self.unread = self.unread, None
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        now, (first, began) = time.perf_counter(), self.timed_from
        samples, length = self.sizes.samples_before(step), self.config.data.seq_len
        speed = (samples - self.sizes.samples_before(first)) / (now - began)
        row = {"step": step, **values, "tokens": samples * length, "step_time": (now - began) / (step - first)}
        row.update(samples_per_second=speed, tokens_per_second=speed * length)
        if is_ramped(self.config.train):
            row["batch_size"] = self.sizes.size(step - 1)
        if self.peak:
            row["mfu"] = row["tokens_per_second"] / self.peak
        logged = step % self.config.train.log_every == 0 or step in (1, self.stop)
        if logged:
            self.file.write(row)
            self.timed_from = step, now
        if row["overflow_count"] > self.latest.get("overflow_count", row["overflow_count"] if first else 0):
            log.warning(f"Step {step:,} changed no weights: its loss or gradient was not finite.")
        self.latest.update(row)
        self.console.training(row, logged)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Brings the log up to date, and keeps what is done inside out of the step time."""
        self.catch_up()
        began = time.perf_counter()
        yield
        self.timed_from = self.timed_from[0], self.timed_from[1] + time.perf_counter() - began

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.latest.update(metrics)
        self.file.write({"step": step, **metrics})
        self.console.evaluation({"step": step, **metrics})

    def event(self, step: int, event: str, message: str, **details: Any) -> None:
        self.file.write({"step": step, "event": event, **details})
        log.info(message)

    def close(self) -> None:
        self.console.close()
