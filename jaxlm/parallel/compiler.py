"""Options for XLA. They go with each compile, where a bad one is an exception; in XLA_FLAGS it kills the process."""

import functools
import os
from typing import Any

import jax

from jaxlm.base.errors import ConfigError
from jaxlm.config.resolve import compiler_overrides
from jaxlm.config.schema import CompilerConfig

# Collectives are merged up to this size: about one layer of a 2B model in bf16. Larger ones use the links better,
# and leave less computation to hide behind.
COMBINED_BYTES = 2**27

GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": COMBINED_BYTES,
    "xla_gpu_all_reduce_combine_threshold_bytes": COMBINED_BYTES,
    # Our matmuls are large already. Merging query and key only adds copies to take them apart again.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # As in the fastest run measured. Triton would also take FP8's matmuls before they are recognised as cuBLAS's.
    "xla_gpu_enable_triton_gemm": False,
}
# For the experts' ragged all-to-all, each where XLA knows it. docs/layouts.md has the background.
RAGGED_OPTIONS: dict[str, Any] = {
    # Its buffers stay in JAX's pool, and out of NCCL's symmetric memory.
    "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,
    # Nothing is scheduled beside it: others have seen wrong gradients with the latency-hiding scheduler.
    "xla_gpu_disable_async_collectives": "RAGGEDALLTOALL",
    # Between hosts XLA would otherwise gather every row, in buffers that grow with the number of hosts.
    "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
    # With the options above, an exchange between processes has no other way, and would fail when it first runs.
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
}
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # the default is 256 bits, even where the processor has AVX-512
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or the optimizer's moments are copied before each update
}
# No atomic sums, and no choice of kernels by timing.
DETERMINISTIC_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


def environment_flags() -> dict[str, str]:
    parts = (flag.lstrip("-").partition("=") for flag in os.environ.get("XLA_FLAGS", "").split())
    return {name: value or "true" for name, _, value in parts}


def asks_for_determinism(options: dict[str, Any]) -> bool:
    """By either of XLA's two switches, among these options or in XLA_FLAGS."""
    given = environment_flags() | options
    switches = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return any(str(given.get(name)).lower() in ("true", "1") for name in switches)


def is_deterministic(config: CompilerConfig) -> bool:
    return asks_for_determinism(
        (DETERMINISTIC_OPTIONS if config.deterministic else {}) | compiler_overrides(config.options)
    )


@functools.lru_cache(typed=True)
def rejection(name: str, value: Any) -> str | None:
    """Why XLA does not take the option, if it does not."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except (RuntimeError, TypeError) as error:
        return str(error).removeprefix("INVALID_ARGUMENT: ").splitlines()[0].rstrip(".")
    return None


def gpu_options(zero_shards: int) -> dict[str, Any]:
    # XLA measures a collective by its output, and a reduce-scatter's is only one shard of what it sums.
    buckets = {"xla_gpu_reduce_scatter_combine_threshold_bytes": COMBINED_BYTES // zero_shards}
    return GPU_OPTIONS | buckets | {name: value for name, value in RAGGED_OPTIONS.items() if not rejection(name, value)}


def compiler_options(config: CompilerConfig, platform: str, zero_shards: int = 1) -> dict[str, Any]:
    """Our defaults, less any that the user has in XLA_FLAGS, then `compiler.options`."""
    flags = environment_flags()
    ours = gpu_options(zero_shards) if platform == "gpu" else CPU_OPTIONS if platform == "cpu" else {}
    defaults = {name: value for name, value in ours.items() if name not in flags}
    own = compiler_overrides(config.options)
    for name, value in own.items():
        if reason := rejection(name, value):
            raise ConfigError(f"compiler.options has {name}={value}, which XLA rejects: {reason}.")
    return defaults | (DETERMINISTIC_OPTIONS if config.deterministic else {}) | own
