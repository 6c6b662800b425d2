"""Every setting, with its type, its default, a line of help, and what it implies (see `keys.py`).

A field whose default is None while its type is not optional is derived: `resolve` fills it in before the rest of
the package sees it.
"""

from jaxlm.config.schema.adaptation import DistillConfig, DpoConfig, LoraConfig
from jaxlm.config.schema.custom import Custom
from jaxlm.config.schema.data import Cloze, DataConfig, EvalSet, Images, Masking, Questions, Source
from jaxlm.config.schema.devices import ClusterConfig, CompilerConfig, MeshConfig
from jaxlm.config.schema.keys import REQUIRED, keys_of, setting
from jaxlm.config.schema.mla import Mla
from jaxlm.config.schema.model import ImageInput, Init, ModelConfig, Mtp, Mup, Positions, Retriever
from jaxlm.config.schema.moe import MoeConfig
from jaxlm.config.schema.monitoring import EvalConfig, Prometheus, StatsConfig, TraceConfig, TrackerConfig, Wandb
from jaxlm.config.schema.optimizer import Group, OptimizerConfig, ScheduleConfig, ScheduleKind
from jaxlm.config.schema.precision import Fp8Scaling, LossScale, PrecisionConfig
from jaxlm.config.schema.root import Config, as_dict
from jaxlm.config.schema.rotation import RopeScaling
from jaxlm.config.schema.safeguards import CheckpointConfig, GuardConfig, ResumeConfig, StopConfig
from jaxlm.config.schema.stated import Stated
from jaxlm.config.schema.train import Ramp, Stage, StageData, StageSchedule, TrainConfig

__all__ = [
    "REQUIRED",
    "CheckpointConfig",
    "Cloze",
    "ClusterConfig",
    "CompilerConfig",
    "Config",
    "Custom",
    "DataConfig",
    "DistillConfig",
    "DpoConfig",
    "EvalConfig",
    "EvalSet",
    "Fp8Scaling",
    "Group",
    "GuardConfig",
    "ImageInput",
    "Images",
    "Init",
    "LoraConfig",
    "LossScale",
    "Masking",
    "MeshConfig",
    "Mla",
    "ModelConfig",
    "MoeConfig",
    "Mtp",
    "Mup",
    "OptimizerConfig",
    "Positions",
    "PrecisionConfig",
    "Prometheus",
    "Questions",
    "Ramp",
    "ResumeConfig",
    "Retriever",
    "RopeScaling",
    "ScheduleConfig",
    "ScheduleKind",
    "Source",
    "Stage",
    "StageData",
    "StageSchedule",
    "Stated",
    "StatsConfig",
    "StopConfig",
    "TraceConfig",
    "TrackerConfig",
    "TrainConfig",
    "Wandb",
    "as_dict",
    "keys_of",
    "setting",
]
