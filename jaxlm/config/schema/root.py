"""The whole config: its sections, in the order of the reference page."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from jaxlm.config.components import Components
from jaxlm.config.schema.adaptation import DistillConfig, DpoConfig, LoraConfig
from jaxlm.config.schema.custom import Custom
from jaxlm.config.schema.data import DataConfig
from jaxlm.config.schema.devices import ClusterConfig, CompilerConfig, MeshConfig
from jaxlm.config.schema.keys import NO_KEY, section, setting
from jaxlm.config.schema.model import ModelConfig
from jaxlm.config.schema.monitoring import EvalConfig, StatsConfig, TraceConfig, TrackerConfig
from jaxlm.config.schema.objectives import CAUSAL, DPO
from jaxlm.config.schema.optimizer import OptimizerConfig, ScheduleConfig
from jaxlm.config.schema.precision import PrecisionConfig
from jaxlm.config.schema.safeguards import CheckpointConfig, GuardConfig, ResumeConfig, StopConfig
from jaxlm.config.schema.stated import Stated
from jaxlm.config.schema.train import Stage, TrainConfig


@dataclass(frozen=True)
class Config:
    objective: Literal["causal_lm", "masked_lm", "span_qa", "retrieval", "image_classification", "dpo"] = setting(
        "causal_lm", "The task.", resume="model"
    )
    model: ModelConfig = section(ModelConfig, resume="model")
    data: DataConfig = section(DataConfig, reorders=True)
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = section(ScheduleConfig, resume="schedule")
    stages: tuple[Stage, ...] = setting((), "Parts of the run, one after another. Adam's moments carry over.")
    train: TrainConfig = section(TrainConfig, reorders=True)
    lora: LoraConfig = section(LoraConfig, resume="model")
    dpo: DpoConfig = section(DpoConfig, objectives=(DPO,))
    distill: DistillConfig = section(DistillConfig, objectives=(CAUSAL,))
    precision: PrecisionConfig = PrecisionConfig()
    mesh: MeshConfig = section(MeshConfig, resume="harmless")
    checkpoint: CheckpointConfig = section(CheckpointConfig, resume="harmless")
    resume: ResumeConfig = section(ResumeConfig, resume="silent")
    stop: StopConfig = section(StopConfig, resume="harmless")
    guards: GuardConfig = GuardConfig()
    cluster: ClusterConfig = section(ClusterConfig, resume="harmless")
    eval: EvalConfig = section(EvalConfig, resume="harmless")
    compiler: CompilerConfig = section(CompilerConfig, resume="harmless")
    trace: TraceConfig = section(TraceConfig, resume="harmless")
    trackers: TrackerConfig = section(TrackerConfig, resume="harmless")
    stats: StatsConfig = section(StatsConfig, resume="harmless")
    custom: Custom = setting(Custom(), "Your own keys, for your components: JSON values, and dicts of them.")
    # No key, and never stored: it is code. It travels with the config, so that whatever takes one can build the model.
    components: Components = dataclasses.field(default=Components(), metadata=NO_KEY)
    # No key either. `train.init_from` gives only what the user has left open.
    stated: Stated = dataclasses.field(default=Stated(), compare=False, repr=False, metadata=NO_KEY)
    # Nor this: the model of `distill.teacher`, once that has been opened.
    teacher: ModelConfig | None = dataclasses.field(default=None, metadata=NO_KEY)


def as_dict(config: Config) -> dict[str, Any]:
    """Its keys, nested."""
    values = dataclasses.asdict(dataclasses.replace(config, components=Components()))
    del values["components"], values["stated"], values["teacher"]
    values["custom"] = config.custom.to_dict()
    return values
