"""What is known of each kind of device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from jaxlm.config.errors import ConfigError, either
from jaxlm.parallel.process import memory_share

GIB = 2**30
HOST_DEVICES = 8
NCCL_ROOM = 4 * GIB  # NCCL and the CUDA context allocate outside JAX's share


@dataclass(frozen=True)
class Hardware:
    name: str
    platform: str
    usable_bytes: int  # for each device
    peak_flops: float | None  # dense bf16, from the maker's data sheet


# Memory in MiB, as nvidia-smi gives it, and peak FLOP/s. All are the SXM boards.
GPUS = {"h100": (81_559, 989.4e12), "h200": (143_771, 989.4e12), "a100": (81_920, 312e12)}
# From part of a device's name to its peak, the more particular names first.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12} | {k.upper(): v[1] for k, v in GPUS.items()}


def named_hardware(name: str) -> Hardware:
    if name.lower() not in GPUS:
        raise ConfigError(f"--hardware must be {either(GPUS)}, not {name!r}.")
    mebibytes, peak = GPUS[name.lower()]
    total = mebibytes * 2**20
    return Hardware(name.upper(), "gpu", int(min(total * memory_share(), total - NCCL_ROOM)), peak)


def host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


def hardware_of(devices: Sequence[jax.Device]) -> Hardware:
    device = devices[0]
    if device.platform == "cpu":
        return Hardware("CPU", "cpu", host_memory() // len(devices), None)
    peak = next((peak for part, peak in PEAKS.items() if part in device.device_kind), None)
    limit = (device.memory_stats() or {}).get("bytes_limit") or 2**62  # some allocators state no limit
    return Hardware(device.device_kind, device.platform, limit, peak)
