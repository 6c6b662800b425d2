"""Settings of the whole process, made before JAX first touches a device."""

import ctypes
import logging
import os
import platform

import jax
import psutil
from jax._src import xla_bridge  # every public way to ask whether the backend has started would start it

from jaxlm.base.errors import ConfigError
from jaxlm.base.paths import cache_folder
from jaxlm.cluster.cuda import cuda_plugins, has_gpu, require_working_gpus

# JAX's default is 0.75. A tenth of an 80 GB card is left for NCCL's buffers and the CUDA context.
MEMORY_SHARE = 0.9
MEMORY_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

# From malloc.h
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
LARGEST_KEPT = 2**31 - 1

log = logging.getLogger("jaxlm")


def memory_share() -> float:
    """The share of a GPU's memory that a run gets."""
    for name in MEMORY_SHARE_VARIABLES:
        if value := os.environ.get(name):
            try:
                return float(value)
            except ValueError:
                raise ConfigError(f"{name} must be a number such as 0.9, not {value!r}.") from None
    return MEMORY_SHARE


def has_cuda_plugin() -> bool:
    return bool(cuda_plugins())


def all_devices() -> list[jax.Device]:
    """Of every host."""
    if not jax.config.values["jax_platforms"] and not has_gpu() and has_cuda_plugin():
        jax.config.update("jax_platforms", "cpu")  # as with the plan extra, whose plugin would print a traceback
    return jax.devices()


def has_backend_started() -> bool:
    return xla_bridge.backends_are_initialized()


def has_default_gpu_pool() -> bool:
    """Whether JAX has started on a GPU with its own share of the memory, which is less than a run is planned for."""
    return jax.default_backend() == "gpu" and not any(os.environ.get(name) for name in MEMORY_SHARE_VARIABLES)


def own_process() -> None:
    """For the commands and `train`, which have the process to themselves. No other library call may do this."""
    if not any(os.environ.get(name) for name in MEMORY_SHARE_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(MEMORY_SHARE)
    if jax.config.values["jax_platforms"] == "cpu" or not has_gpu():
        keep_freed_memory()
    # A save pins a copy of the state, beside any that is offloaded. XLA's limit is 64 GB, however much the host has.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(psutil.virtual_memory().total // 2**30, 64)))
    require_working_gpus()


def keep_freed_memory() -> None:
    """XLA's CPU runtime allocates its scratch afresh in each step, and glibc would map and fault it in each time.

    Only the main arena can keep large blocks, so this works best before JAX starts its threads. The user's own malloc
    settings come first.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith(("MALLOC_", "GLIBC_TUN")) for name in os.environ):
        for option, value in {M_ARENA_MAX: 1, M_MMAP_THRESHOLD: LARGEST_KEPT, M_TRIM_THRESHOLD: 2**31 - 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def use_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the user has arranged that already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def turn_off_compile_cache() -> None:
    """Hosts hang if some load a program while others compile it, since they share out the autotuning."""
    if jax.config.values["jax_compilation_cache_dir"] and jax.config.values["jax_enable_compilation_cache"]:
        log.info("JAX's compile cache is off: it is not safe with several processes.")
    jax.config.update("jax_enable_compilation_cache", False)
