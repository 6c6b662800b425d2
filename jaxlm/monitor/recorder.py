"""Reads each step's metrics one step late, so that the devices never wait for the host, and passes them on."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxlm.config.batch_sizes import batch_sizes, is_ramped
from jaxlm.config.schema import Config
from jaxlm.monitor.console import RunConsole
from jaxlm.monitor.metrics_file import MetricsFile
from jaxlm.monitor.trackers import Trackers

log = logging.getLogger("jaxlm")


class Fault(NamedTuple):
    """What calls for a rollback."""

    step: int
    good_until: int  # the last step that showed nothing wrong
    reason: str
    blames_data: bool = True


class Recorder:
    """Only the first process has a `file` and trackers."""

    def __init__(
        self,
        config: Config,
        file: MetricsFile | None,
        peak_tokens_per_second: float | None,
        trackers: Trackers | None = None,
    ) -> None:
        self.config, self.file, self.peak = config, file, peak_tokens_per_second
        self.sizes, self.stop = batch_sizes(config.train), config.train.steps
        self.console = RunConsole(config.train.steps)
        self.latest: dict[str, Any] = {}
        self.trackers = trackers or Trackers({})

    def begin(self, step: int, stop: int, counts: Mapping[str, int], extra_tokens: int = 0) -> None:
        """At the start and after a rollback. `counts` are the guards' so far."""
        self.stop, self.counts, self.extra_tokens = stop, dict(counts), extra_tokens
        self.unread: tuple[int, Mapping[str, jax.Array]] | None = None
        self.timed_from = step, time.perf_counter()
        self.fault: Fault | None = None
        self.latest, self.console.stop = {}, stop

    def write(self, row: Mapping[str, Any]) -> None:
        if self.file:
            self.file.write(row)
        self.trackers.log(row)

    def dispatched(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        """Takes the metrics of a step that may still be running, and reads those of the step before."""
        self.catch_up()
        self.unread = step, metrics

    def catch_up(self) -> None:
        if self.unread is None or self.fault:
            return
        (step, metrics), self.unread = self.unread, None
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        now, (first, began) = time.perf_counter(), self.timed_from
        samples, length = self.sizes.samples_before(step), self.config.data.seq_len
        speed = (samples - self.sizes.samples_before(first)) / (now - began)
        row = {"step": step, **values, "tokens": samples * length + self.extra_tokens}
        row["step_time"] = (now - began) / (step - first)
        row.update(samples_per_second=speed, tokens_per_second=speed * length)
        if is_ramped(self.config.train):
            row["batch_size"] = self.sizes.size(step - 1)
        if self.peak:
            row["mfu"] = row["tokens_per_second"] / self.peak
        logged = step % self.config.train.log_every == 0 or step in (1, self.stop)
        if logged:
            self.write(row)
            self.timed_from = step, now
        self.note_guards(row)
        self.latest.update(row)
        self.console.training(row, logged)

    def note_guards(self, row: Mapping[str, Any]) -> None:
        step, guards, in_a_row = row["step"], self.config.guards, row["overflows_in_a_row"]
        risen = {name for name, count in self.counts.items() if row[name] > count}
        self.counts = {name: row[name] for name in self.counts}
        if "overflow_count" in risen:
            message = f"Step {step:,} changed no weights: its loss or gradient was not finite."
            self.event(step, "skip", message, logging.WARNING, reason="not_finite")
        if "spike_count" in risen:
            message = f"Step {step:,} changed no weights: its loss, {row['loss']:.4f}, is a spike."
            self.event(step, "skip", message, logging.WARNING, reason="spike", spike=row["loss"])
        if "plateau_count" in risen:
            lowered = f" The rate is multiplied by {guards.plateau_factor}." if guards.plateau_factor else ""
            message = f"At step {step:,} the loss has not fallen for {guards.plateau_patience:,} steps.{lowered}"
            self.event(step, "plateau", message, logging.WARNING, factor=guards.plateau_factor)
        if (before := self.latest.get("loss_scale", row["loss_scale"])) != row["loss_scale"]:
            message = f"The loss scale is {row['loss_scale']:g} from step {step:,}."
            self.event(step, "loss_scale", message, old=before, new=row["loss_scale"])
        if not math.isfinite(row["param_norm"]):
            self.fault = Fault(step, step - 1, "the weights are not finite")
        elif 0 < guards.rollback_after <= in_a_row:
            self.fault = Fault(step, step - in_a_row, f"{in_a_row} updates in a row were not finite")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Brings the log up to date, and keeps what is done inside out of the step time."""
        self.catch_up()
        began = time.perf_counter()
        yield
        self.timed_from = self.timed_from[0], self.timed_from[1] + time.perf_counter() - began

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.latest.update(metrics)
        self.write({"step": step, **metrics})
        self.console.evaluation({"step": step, **metrics})

    def event(self, step: int, event: str, message: str, level: int = logging.INFO, **details: Any) -> None:
        self.write({"step": step, "event": event, **details})
        log.log(level, message)

    def close(self) -> None:
        self.console.close()
        self.trackers.close()
