"""Where a run is computed: the `mesh`, `cluster` and `compiler` sections."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.keys import Need, setting
from jaxlm.config.schema.model import EXPERTS

PIPELINE = Need(
    lambda config: config.mesh.pipeline > 1,
    refusal="needs a mesh.pipeline above 1",
    import_note="There is no pipeline.",
)
ZERO = Need(lambda config: config.mesh.zero, refusal="needs a mesh.zero above 0")


@dataclass(frozen=True)
class MeshConfig:
    data: int = setting(-1, "Data-parallel replicas. -1: all the devices left.", low=-1)
    tensor: int = setting(1, "Tensor parallelism: devices that share each layer's heads, MLP and vocabulary.", low=1)
    sequence_parallel: bool = setting(False, "Those devices also share out the tokens between the matmuls.")
    context: int = setting(1, "Context parallelism: devices that share each sequence.", low=1)
    pipeline: int = setting(1, "Pipeline parallelism (1F1B): devices that share out the layers.", low=1)
    virtual_stages: int = setting(
        1, "Stages on each of those, interleaved. More make the bubble smaller.", low=1, needs=(PIPELINE,)
    )
    stage_layers: tuple[int, ...] = setting(
        (), "The layers of each stage, such as (3, 7, 7, 7). Empty: even.", low=1, needs=(PIPELINE,)
    )
    expert: int = setting(
        1,
        "Expert parallelism: devices that share out the experts. They are data-parallel replicas too.",
        low=1,
        needs=(EXPERTS,),
    )
    zero: Literal[0, 1, 2, 3] = setting(
        1,
        "The ZeRO stage. 0: replicas hold everything (DDP). 1: they split fp32 weights and moments. "
        "2: the summed gradients too. 3 (FSDP): they gather each layer only while it is used.",
    )
    zero_group: int | None = setting(
        None,
        "ZeRO shards within groups of this many along `data`, such as a host's (HSDP). None: over all.",
        low=1,
        needs=(ZERO,),
    )


@dataclass(frozen=True)
class ClusterConfig:
    start_timeout: float = setting(300.0, "Seconds within which all the processes must have joined.", above=0)
    peer_timeout: float = setting(120.0, "A process that is silent for this many seconds ends the run.", above=0)
    stall_timeout: float = setting(
        1800.0, "So does a run that makes no progress for this many seconds, even on one process.", above=0
    )
    min_bandwidth: float | None = setting(
        None, "Warn if an all-reduce moves fewer GB/s than this. None: 40 on GPUs, and 0.1 on CPUs.", low=0
    )


@dataclass(frozen=True)
class CompilerConfig:
    options: str | None = setting(None, "XLA's options, over our defaults: `name=value name=value`.")
    deterministic: bool = setting(False, "On a GPU, use only kernels that give the same bits in every run.")
