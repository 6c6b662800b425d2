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
    peak_flops: float | None = None
    bandwidth: float | None = None
    has_fp8: bool = False


# From the maker's data sheets: dense bf16 FLOP/s and memory bytes/s, by part of a device's name, the more particular
# names first. The plain names are the SXM boards.
PEAKS = {
    "H100 PCIe": (756e12, 2.0e12),
    "H100 NVL": (835e12, 3.9e12),
    "H200 NVL": (835e12, 4.8e12),
    "H100": (989.4e12, 3.35e12),
    "H200": (989.4e12, 4.8e12),
    "A100": (312e12, 2.0e12),
}
MEBIBYTES = {"h100": 81_559, "h200": 143_771, "a100": 81_920}


def named_hardware(name: str) -> Hardware:
    if name.lower() not in MEBIBYTES:
        raise ConfigError(f"--hardware must be {either(MEBIBYTES)}, not {name!r}.")
    total = MEBIBYTES[name.lower()] * 2**20
    return Hardware(
        name.upper(),
        "gpu",
        int(min(total * memory_share(), total - NCCL_ROOM)),
        *PEAKS[name.upper()],
        name.lower() != "a100",
    )


def host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


def hardware_of(devices: Sequence[jax.Device]) -> Hardware:
    device = next(each for each in devices if each.process_index == jax.process_index())
    if device.platform == "cpu":
        return Hardware("CPU", "cpu", host_memory() // len(devices))
    peaks = next((peaks for part, peaks in PEAKS.items() if part in device.device_kind), (None, None))
    limit = (device.memory_stats() or {}).get("bytes_limit") or 2**62  # some allocators state no limit
    return Hardware(
        device.device_kind,
        device.platform,
        limit,
        peaks[0],
        peaks[1],
        float(getattr(device, "compute_capability", 0)) >= 8.9,
    )
