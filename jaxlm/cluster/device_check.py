"""Names the device or the host that is slow, or gives other bits.

Every process makes the same calls, and gets the same findings.
"""

import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jaxlm.cluster.all_reduce_probe import AllReduce, rounds_of_pairs, time_all_reduce
from jaxlm.cluster.matmul_probe import devices_to_time, problem_and_checksum, time_matmul
from jaxlm.cluster.peers import Peers

# How many times the usual time counts as slow. A CPU's times vary with whatever else the host does.
SLOW_MATMUL = {"gpu": 1.25, "cpu": 3.0}
SLOW_ALL_REDUCE = {"gpu": 1.5, "cpu": 3.0}


class Host(NamedTuple):
    process: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} (process {self.process})"


class Finding(NamedTuple):
    host: Host
    cause: Literal["matmul", "all_reduce", "data_wait", "host_work"]
    text: str
    details: Mapping[str, Any]
    gives_other_bits: bool = False


class DeviceResult(NamedTuple):
    host: Host
    device: int  # its number among those that its process can see
    kind: str
    seconds: float
    checksums: list[int]


def all_hosts(peers: Peers) -> list[Host]:
    return [Host(*each) for each in enumerate(peers.all_gather(os.uname().nodename))]


def check_matmuls(devices: Sequence[jax.Device], hosts: Sequence[Host], peers: Peers) -> list[Finding]:
    """A device counts as slow only if it is so in a second round too."""
    first = compare_matmuls(devices, hosts, peers)
    if not first or any(finding.gives_other_bits for finding in first):
        return first
    suspects = {(finding.host, finding.details["device"]) for finding in first}
    second = compare_matmuls(devices, hosts, peers)
    return [each for each in second if each.gives_other_bits or (each.host, each.details["device"]) in suspects]


def compare_matmuls(devices: Sequence[jax.Device], hosts: Sequence[Host], peers: Peers) -> list[Finding]:
    own = []
    for device in devices_to_time(devices):
        try:
            timing = time_matmul(device)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # a run may leave no room for it
                raise
        else:
            own.append([device.local_hardware_id or 0, device.device_kind, *timing])
    gathered = zip(hosts, peers.all_gather(own), strict=True)
    results = [DeviceResult(host, *each) for host, theirs in gathered for each in theirs]
    platform = devices[0].platform
    findings = []
    for kind in dict.fromkeys(result.kind for result in results):
        alike = [result for result in results if result.kind == kind]
        findings += wrong_matmuls(alike, problem_and_checksum(platform)[1])
        findings += slow_matmuls(alike, platform)
    return findings


def wrong_matmuls(alike: Sequence[DeviceResult], right: int) -> list[Finding]:
    """If all give one and the same other answer, that is how this kind of device computes, and none is broken."""
    findings = []
    is_unanimous = len(alike) > 1 and len({checksum for result in alike for checksum in result.checksums}) == 1
    for result in alike:
        if result.checksums != [right] and not is_unanimous:
            how = "other bits when it is repeated" if len(result.checksums) > 1 else "a wrong result"
            text = f"On device {result.device} of {result.host}, a matmul gives {how}."
            findings.append(Finding(result.host, "matmul", text, {"device": result.device}, gives_other_bits=True))
    return findings


def slow_matmuls(alike: Sequence[DeviceResult], platform: str) -> list[Finding]:
    usual = statistics.median_low(result.seconds for result in alike)
    findings = []
    for result in sorted(alike, key=lambda result: -result.seconds):
        slowdown = result.seconds / usual
        if slowdown > SLOW_MATMUL[platform]:
            text = f"On device {result.device} of {result.host}, a matmul takes {slowdown:.2f} times the usual time."
            findings.append(Finding(result.host, "matmul", text, {"device": result.device, "slowdown": slowdown}))
    return findings


def gather_all_reduce(devices: Sequence[jax.Device], groups: Sequence[Sequence[int]], peers: Peers) -> list[AllReduce]:
    """For each process, the worst that any member of its group saw."""
    seen = [AllReduce(*each) for each in peers.all_gather(time_all_reduce(devices, groups))]
    worst = {}
    for group in groups:
        result = AllReduce(min(seen[i].gb_per_second for i in group), all(seen[i].is_right for i in group))
        worst.update(dict.fromkeys(group, result))
    return [worst[index] for index in range(peers.count)]


def locate_all_reduce_fault(devices: Sequence[jax.Device], hosts: Sequence[Host], peers: Peers) -> list[Finding]:
    """Tries each host alone, and then with each of two others: a bad host fails with both, and a good one does not.

    It is only for a run whose all-reduce has shown a fault, since NCCL keeps memory for each new group.
    """
    platform = devices[0].platform
    findings = []
    if len(devices) > len(hosts):
        alone = gather_all_reduce(devices, [[host.process] for host in hosts], peers)
        findings += bad_all_reduces({host: [alone[host.process]] for host in hosts}, "within", platform)
    if len(hosts) > 2:  # of two, either could be at fault
        paired: dict[Host, list[AllReduce]] = {host: [] for host in hosts}
        for groups in rounds_of_pairs(len(hosts)):
            results = gather_all_reduce(devices, groups, peers)
            for index in (index for group in groups if len(group) == 2 for index in group):
                paired[hosts[index]].append(results[index])
        findings += bad_all_reduces(paired, "between any other host and", platform)
    return findings


def bad_all_reduces(tries: Mapping[Host, Sequence[AllReduce]], where: str, platform: str) -> list[Finding]:
    best = {host: max(each.gb_per_second for each in results) for host, results in tries.items()}
    usual = statistics.median_high(best.values())
    findings = []
    for host, results in tries.items():
        if not any(each.is_right for each in results):
            text = f"An all-reduce {where} {host} gives wrong sums."
            findings.append(Finding(host, "all_reduce", text, {}, gives_other_bits=True))
        elif usual > SLOW_ALL_REDUCE[platform] * best[host]:
            text = f"An all-reduce {where} {host} moves {best[host]:.3g} GB/s, where {usual:.3g} is usual."
            findings.append(Finding(host, "all_reduce", text, {"slowdown": usual / best[host]}))
    return findings
