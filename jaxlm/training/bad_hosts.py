"""Checks the devices before the first step, and tells what that or a later check has found."""

import logging
from collections.abc import Sequence

from jaxlm.base.errors import RunError
from jaxlm.cluster.all_reduce_probe import LOW_BANDWIDTH
from jaxlm.cluster.device_check import Finding, all_hosts, check_matmuls, gather_all_reduce, locate_all_reduce_fault
from jaxlm.monitor.recorder import Recorder
from jaxlm.training.run import RunPlan

NAMED = 8  # findings of one check
WAY_OUT = "Start the run again without that host, as with sbatch --exclude, and have it looked at."


def has_devices_to_check(plan: RunPlan) -> bool:
    """One CPU has nothing to be compared with."""
    return plan.hardware.platform != "cpu" or plan.peers.count > 1


def check_devices(plan: RunPlan, step: int, recorder: Recorder) -> None:
    """Every process calls it. Other bits end the run."""
    peers = plan.peers
    if not has_devices_to_check(plan):
        return
    hosts = all_hosts(peers)
    report_findings(plan, step, recorder, check_matmuls(plan.devices, hosts, peers))
    if len(plan.devices) == 1:
        return
    whole = gather_all_reduce(plan.devices, [range(peers.count)], peers)[0]
    is_slow = peers.count > 1 and report_bandwidth(plan, step, recorder, whole.gb_per_second)
    if is_slow or not whole.is_right:
        report_findings(plan, step, recorder, locate_all_reduce_fault(plan.devices, hosts, peers))
    if not whole.is_right:
        names = ", ".join(map(str, hosts[:NAMED])) + (" and the rest" if len(hosts) > NAMED else "")
        raise RunError(
            f"An all-reduce over {names} gives wrong sums, and no one host could be blamed. Have the network between "
            "them looked at, or start the run again on others."
        )


def report_bandwidth(plan: RunPlan, step: int, recorder: Recorder, speed: float) -> bool:
    """Returns whether it is too low."""
    least = plan.config.cluster.min_bandwidth
    if least is None:
        least = LOW_BANDWIDTH[plan.hardware.platform]
    message = f"An all-reduce over {plan.peers.count} processes moves {speed:.2f} GB/s."
    if speed < least:
        message += (
            " That is below cluster.min_bandwidth, and steps will wait on the network. NCCL_DEBUG=INFO shows whether "
            "NCCL has found the fast one."
        )
    level = logging.WARNING if speed < least else logging.INFO
    recorder.event(step, "bandwidth", message, level, gb_per_second=speed)
    return speed < least


def report_findings(plan: RunPlan, step: int, recorder: Recorder, findings: Sequence[Finding]) -> None:
    """Every process calls it, with the same findings. Other bits end the run."""
    wrong = [finding for finding in findings if finding.gives_other_bits][:NAMED]
    for finding in wrong or findings[:NAMED]:
        details = {"host": finding.host.name, "process": finding.host.process, "cause": finding.cause}
        details.update(finding.details)
        if wrong:
            recorder.write({"step": step, "event": "wrong_bits", **details})
        else:
            recorder.event(step, "straggler", finding.text, logging.WARNING, **details)
    if wrong:
        plan.store.wait()
        plan.peers.barrier()  # an error in one process ends all at once
        doubt = f" It may have harmed the steps up to {step:,}: resume.step goes back to an earlier checkpoint."
        raise RunError(f"{' '.join(finding.text for finding in wrong)} {WAY_OUT}{doubt if step else ''}")
