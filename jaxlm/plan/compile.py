"""Compiles the real train step for GPUs on a machine that has none."""

from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxlm.base.errors import ConfigError
from jaxlm.cluster.cuda import require_one_plugin
from jaxlm.cluster.process import has_cuda_plugin
from jaxlm.config.layouts import device_count
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.ops.attention.cudnn_internals import replacing
from jaxlm.plan.hardware import H100, MIB, Hardware
from jaxlm.plan.memory import workspace_bytes
from jaxlm.step.compile import compile_train_step, compiled_memory
from jaxlm.step.component_checks import check_components
from jaxlm.step.state import StepPlan


class Chip(NamedTuple):
    name: str
    cores: int
    fpus_per_core: int
    threads_per_core: int
    clock_ghz: float
    l2_cache_mib: float
    shared_memory_kib: int  # of a core
    nvlinks: int


class CompiledStep(NamedTuple):
    hlo: str
    allocated: int  # bytes on one device
    workspace: int  # cuDNN's, which this compile leaves at zero

    @property
    def peak(self) -> int:
        return self.allocated + self.workspace


CHIPS = {  # by compute capability
    8.0: Chip("NVIDIA A100", 108, 64, 2048, 1.41, 40, 164, 12),
    8.9: Chip("NVIDIA L40S", 142, 128, 1536, 2.52, 96, 100, 0),
    9.0: Chip("NVIDIA H100 80GB HBM3", 132, 128, 2048, 1.98, 50, 228, 18),
    10.0: Chip("NVIDIA B200", 148, 128, 2048, 1.965, 126.5, 228, 18),
}
DRIVER_BYTES = 500 * MIB  # about what nvidia-smi counts and CUDA does not
# Keeps the calls to cuDNN without consulting it, so they get no workspace.
WITHOUT_LIBRARIES = {"xla_gpu_experimental_disable_binary_libraries": True}


def architecture(hardware: Hardware) -> str:
    return f"sm_{round(10 * hardware.capability)}"


def target_config(hardware: Hardware) -> str:
    """XLA's description of the card. Its schedule depends on the memory, and its kernels on the versions."""
    chip = CHIPS[hardware.capability]
    major, minor = divmod(round(10 * hardware.capability), 10)
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
platform_name: "CUDA"
device_description_str: "{chip.name}"
dnn_version_info {{ major: 9 minor: 26 }}
gpu_device_info {{
  name: "{chip.name}"
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  driver_version: "12.9.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0" dnn_version: "9.26.0"
  core_count: {chip.cores} fpus_per_core: {chip.fpus_per_core} clock_rate_ghz: {chip.clock_ghz}
  device_memory_size: {hardware.total_bytes - DRIVER_BYTES} memory_bandwidth: {round(hardware.bandwidth or 0)}
  l2_cache_size: {round(chip.l2_cache_mib * MIB)}
  device_interconnect_info {{ active_links: {chip.nvlinks} }}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {chip.threads_per_core}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {1024 * (chip.shared_memory_kib - 1)}
  shared_memory_per_core: {1024 * chip.shared_memory_kib}
}}
"""


def described_devices(count: int, hardware: Hardware = H100) -> list[Any]:
    if not has_cuda_plugin():
        raise ConfigError('Compiling for a GPU needs the plan extra. In a checkout, run: pip install ".[plan]"')
    require_one_plugin()
    per_host = min(count, hardware.gpus_per_host)
    topology = f"{-(-count // per_host)}x1x{per_host}"  # NVLink domains, hosts in each, GPUs in each
    described = topologies.get_topology_desc(platform="cuda", target_config=target_config(hardware), topology=topology)
    return described.devices[:count]


def compile_for(config: Config, devices: int, hardware: Hardware) -> jax.stages.Compiled:
    described = described_devices(devices, hardware)
    # While tracing, JAX asks the local GPU whether it can take packed rows. Answer for the card.
    with replacing("check_compute_capability", lambda wanted: float(wanted) <= hardware.capability):
        step_plan = StepPlan(config, described)
        check_components(step_plan)
        objective = step_plan.model.objective
        fields = objective.fields() if objective.examples else objective_spec(config).planned_fields(config)
        return compile_train_step(step_plan, fields, "cuda", **WITHOUT_LIBRARIES)


def compile_step(config: Config, hardware: Hardware) -> CompiledStep:
    compiled = compile_for(config, device_count(config.mesh), hardware)
    workspace = workspace_bytes(config, "gpu", hardware.capability)
    return CompiledStep(compiled.as_text() or "", sum(compiled_memory(compiled).values()), workspace)


def compile_for_h100(config: Config, devices: int) -> jax.stages.Compiled:
    return compile_for(config, devices, H100)
