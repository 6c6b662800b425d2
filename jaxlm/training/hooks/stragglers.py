"""Names the hosts and devices that hold the others up.

Collectives give every host the same step time. So each measures how long it left its own devices with nothing to do,
and times a matmul on them. They compare those after a save, which has made them wait for one another anyway.
"""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from jaxlm.cluster.device_check import Finding, Host, all_hosts, check_matmuls
from jaxlm.step.state import TrainState
from jaxlm.training.bad_hosts import has_devices_to_check, report_findings
from jaxlm.training.hooks.base import Hook, Metrics

FEWEST_STEPS = 10  # between two comparisons
NOTICEABLE_SHARE = 0.05  # of the time
NOTICEABLE_SECONDS = 1.0


class OwnTime(NamedTuple):
    """A host's seconds since the last comparison."""

    total: float
    idle: float  # its devices had finished a step, and it had not begun the next
    data_wait: float  # the part of that which went on the next batch


def lagging_hosts(hosts: Sequence[Host], times: Sequence[OwnTime]) -> list[Finding]:
    """What all of them lose alike, as on an evaluation, makes none a straggler."""
    usual_idle = statistics.median_low(each.idle for each in times)
    usual_data_wait = statistics.median_low(each.data_wait for each in times)
    findings = []
    for host, own in sorted(zip(hosts, times, strict=True), key=lambda pair: -pair[1].idle):
        lag = own.idle - usual_idle
        if lag > max(NOTICEABLE_SHARE * own.total, NOTICEABLE_SECONDS):
            is_data = own.data_wait - usual_data_wait > lag / 2
            doing = "waiting for its data" if is_data else "in its own work between steps, hooks included"
            share = lag / own.total
            text = f"Host {host} held the others up for {share:.0%} of the time, {doing}."
            findings.append(Finding(host, "data_wait" if is_data else "host_work", text, {"share": share}))
    return findings


class Stragglers(Hook):
    """Whether it compares depends only on what the processes have agreed on, so all make the same calls."""

    def before_loop(self, step: int, state: TrainState) -> None:
        self.begin(step)

    def begin(self, step: int) -> None:
        self.first_step = step + 1
        self.began = time.monotonic()
        self.idle = 0.0
        self.data_wait_before = self.clock.seconds["data_wait"]

    def before_step(self, step: int, state: TrainState) -> None:
        if step == self.first_step:  # its wait is that of starting the data's threads
            self.begin(step - 1)
        elif step - 1 != self.control.saved_step:  # process 0 has more to do in a save
            self.idle += self.clock.devices_idle_for()

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        if self.is_time_to_compare(step):
            self.wait_for_metrics()
            with self.recorder.paused(), self.clock.counting("saving"):
                self.compare(step)
            self.begin(step)

    def is_time_to_compare(self, step: int) -> bool:
        stop = self.control.stop
        if stop and stop.kind in ("interrupted", "failed"):  # a scheduler's grace time is for the save
            return False
        is_pause = step in (self.control.saved_step, self.plan.last_step)
        return is_pause and has_devices_to_check(self.plan) and step - self.first_step + 1 >= FEWEST_STEPS

    def compare(self, step: int) -> None:
        peers = self.plan.peers
        data_wait = self.clock.seconds["data_wait"] - self.data_wait_before
        own = OwnTime(time.monotonic() - self.began, self.idle, data_wait)
        hosts = all_hosts(peers)
        times = [OwnTime(*each) for each in peers.all_gather(own)]
        findings = [*lagging_hosts(hosts, times), *check_matmuls(self.plan.devices, hosts, peers)]
        report_findings(self.plan, step, self.recorder, findings)
