"""Shares GPUs out among the processes that see the same ones."""

import ctypes
import os
import uuid
from collections.abc import Sequence

import jax
import numpy as np

from jaxlm.cluster.cuda import has_gpu
from jaxlm.cluster.peers import Peers


def visible_gpus() -> list[str]:
    """Their UUIDs, in CUDA's order. Numbers will not do: under `--gpus-per-task=4` each task's own are 0 to 3."""
    if not has_gpu() or jax.config.values["jax_platforms"] == "cpu":
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []  # `require_working_gpus` tells of it
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        device = ctypes.c_int()
        identity = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(identity, device):
            return []
        found.append(str(uuid.UUID(bytes=identity.raw)))
    return found


def share_of(views: Sequence[list[str]], index: int) -> list[int] | None:
    """Given the GPUs that each process sees, the ordinals for that one. None is all that it sees."""
    own = views[index]
    sharing = [other for other, view in enumerate(views) if view == own]
    if len(sharing) == 1 or len(own) < len(sharing):
        return None
    return np.array_split(range(len(own)), len(sharing))[sharing.index(index)].tolist()


def take_own_gpus(peers: Peers) -> None:
    """Before JAX starts a backend. The user's JAX_LOCAL_DEVICE_IDS comes first."""
    share = share_of(peers.all_gather(visible_gpus()), peers.index)
    if share and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, share)))
