"""What a run measures: the `eval`, `trace`, `trackers` and `stats` sections."""

from dataclasses import dataclass

from jaxlm.config.schema.keys import Need, only_with, section, setting
from jaxlm.config.schema.model import EXPERTS, is_model_known
from jaxlm.config.schema.objectives import DECODERS, RETRIEVAL
from jaxlm.config.schema.precision import FP8

EVALUATES = Need(lambda config: config.eval.every, import_note="The run does not evaluate.")
WANDB = Need(
    lambda config: config.trackers.wandb.project,
    refusal="needs trackers.wandb.project",
    import_note="Weights & Biases is off.",
)
PROMETHEUS = Need(lambda config: config.trackers.prometheus.port, refusal="needs trackers.prometheus.port")
ANY_STATISTIC = Need(
    lambda config: has_stats(config.stats),
    refusal="needs a statistic, such as stats.gradients",
    import_note="No statistics are asked for.",
)
ANY_NORM = Need(lambda config: has_norms(config.stats), refusal="needs a norm, such as stats.gradients")
EXPERTS_ONCE_KNOWN = Need(
    lambda config: config.model.moe.experts or not is_model_known(config),
    refusal="needs model.moe.experts",
)


@dataclass(frozen=True)
class EvalConfig:
    every: int = setting(1000, "Steps between evaluations; the last step of each stage has one too. 0: never.", low=0)
    batches: int | None = setting(10, "Global batches, spread evenly over the held-out data. None: all of it.", low=1)
    tokens: int | None = setting(
        None,
        "In place of `batches`: tokens of each held-out set, rounded up to whole sequences, whatever the batch size.",
        low=1,
    )
    tasks: tuple[str, ...] = setting(
        (),
        "lm-eval tasks to score at each evaluation. They need the `eval` extra.",
        objectives=DECODERS,
        needs=(EVALUATES,),
    )
    include_path: str | None = setting(
        None, "A folder of your own lm-eval tasks.", tag="path", needs=only_with("eval.tasks")
    )
    limit: int | None = setting(
        None, "Score only this many examples of each task. None: all.", low=1, needs=only_with("eval.tasks")
    )
    fewshot: int | None = setting(
        None, "Solved examples before each question. None: the task's own number.", low=0, needs=only_with("eval.tasks")
    )
    top_k: tuple[int, ...] = setting(
        (1, 5, 20), "`retrieval` reports its accuracy within each of these ranks.", low=1, objectives=(RETRIEVAL,)
    )


@dataclass(frozen=True)
class TraceConfig:
    start: int | None = setting(None, "The first step to record for XProf, in the run's `trace/`. None: none.", low=1)
    steps: int = setting(3, "How many steps to record.", low=1)


@dataclass(frozen=True)
class Wandb:
    project: str | None = setting(
        None, "Log to this Weights & Biases project. It needs the `wandb` extra.", is_switch=True
    )
    entity: str | None = setting(None, "The team. None: your default.")
    name: str | None = setting(None, "The run's name there. None: the folder's.")
    group: str | None = setting(None, "Its group there.")


@dataclass(frozen=True)
class Prometheus:
    port: int | None = setting(None, "Serve the latest metrics on this port. None: do not.", low=1, below=2**16)
    host: str = setting(
        "127.0.0.1", "The address to listen on. `0.0.0.0` lets other machines read.", needs=(PROMETHEUS,)
    )


@dataclass(frozen=True)
class TrackerConfig:
    tensorboard: bool = setting(True, "Write events in the run's `tensorboard/`.")
    wandb: Wandb = section(Wandb, needs=(WANDB,))
    prometheus: Prometheus = Prometheus()


@dataclass(frozen=True)
class StatsConfig:
    every: int | None = setting(
        None, "Steps between statistics. None: `train.log_every`.", low=1, needs=(ANY_STATISTIC,)
    )
    weights: bool = setting(False, "The norms of the weights.")
    gradients: bool = setting(False, "The norms of the gradients, before clipping.")
    updates: bool = setting(False, "The norms of what the step changed.")
    optimizer: bool = setting(False, "The norms of the optimizer's moments.")
    zeros: bool = setting(False, "The number of gradients that are exactly 0.")
    by_tensor: bool = setting(False, "Give those for each tensor, and not for each group.", needs=(ANY_NORM,))
    routing: bool = setting(False, "Each expert's load, in each sparse layer.", needs=(EXPERTS, EXPERTS_ONCE_KNOWN))
    fp8: bool = setting(False, "Each matmul's FP8 scales.", needs=(FP8,))
    memory: bool = setting(False, "The device's memory: in use, and its peak.")
    dump: str | None = setting(None, "Save the weights and gradients whose names match this in the run's `tensors/`.")


def has_stats(stats: StatsConfig) -> bool:
    return any(value for key, value in vars(stats).items() if key not in ("every", "by_tensor"))


def has_norms(stats: StatsConfig) -> bool:
    return stats.weights or stats.gradients or stats.updates or stats.optimizer or stats.zeros
