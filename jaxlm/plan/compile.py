"""Compiles the real train step for H100s on a machine that has none."""

from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from jaxlm.config.errors import ConfigError
from jaxlm.config.objectives import CAUSAL
from jaxlm.config.schema import Config
from jaxlm.objectives.causal_lm import REQUIRED_FIELDS
from jaxlm.ops.packed_attention import cudnn
from jaxlm.parallel.process import has_cuda_plugin
from jaxlm.plan.hardware import HOST_DEVICES
from jaxlm.step.compile import compile_train_step
from jaxlm.step.state import Setup

# XLA's description of an H100 SXM. Without the version fields it would quietly use older kernels.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 26 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "12.9.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0" dnn_version: "9.26.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  device_interconnect_info { active_links: 18 }
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
}
"""
# Keeps the calls to cuDNN without consulting it, so its workspace is not counted.
WITHOUT_LIBRARIES = {"xla_gpu_experimental_disable_binary_libraries": True}


def described_devices(count: int) -> list[Any]:
    if not has_cuda_plugin():
        raise ConfigError('Compiling for H100 needs the plan extra. In a checkout, run: pip install ".[plan]"')
    per_host = min(count, HOST_DEVICES)
    topology = f"1x{-(-count // per_host)}x{per_host}"
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology=topology).devices[:count]


def compile_for_h100(config: Config, devices: int) -> jax.stages.Compiled:
    setup = Setup(config, described_devices(devices))
    fields = (
        [
            *REQUIRED_FIELDS,
            *["segment_ids"] * config.data.isolate_documents,
            *["positions"] * config.data.reset_positions,
        ]
        if config.objective == CAUSAL
        else list(setup.objective.fields)
    )
    # While tracing, JAX asks the local GPU whether it can take packed rows. Answer for the H100.
    with mock.patch.object(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 9):
        return compile_train_step(setup, fields, "cuda", **WITHOUT_LIBRARIES)
