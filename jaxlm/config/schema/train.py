"""The `train` section, and the stages of a run."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.data import Source
from jaxlm.config.schema.keys import REQUIRED, Need, section, setting
from jaxlm.config.schema.objectives import CAUSAL, DECODERS, MASKED
from jaxlm.config.schema.optimizer import ScheduleKind

REMAT = Need(
    lambda config: config.train.remat != "none", refusal="needs a train.remat", import_note="Nothing is recomputed."
)


@dataclass(frozen=True)
class StageSchedule:
    kind: ScheduleKind | None = setting(None, "None: `schedule.kind`.")
    warmup_steps: int | None = setting(None, "None: `schedule.warmup_steps`.", low=0)
    decay_until: int | None = setting(None, "Counted from the stage's start. None: `schedule.decay_until`.", low=1)
    decay_steps: int | None = setting(None, "None: `schedule.decay_steps`.", low=1)
    min_lr: float | None = setting(None, "None: `schedule.min_lr`.", low=0)


@dataclass(frozen=True)
class StageData:
    train: str | None = setting(
        None, "None: `data.train`. A source used before goes on where it stopped.", tag="path", resume="files"
    )
    mixture: tuple[Source, ...] = setting((), "In place of the stage's `train`.")
    eval: str | None = setting(
        None,
        "Held-out data in place of a split of the stage's `train`, evaluated all through the run.",
        tag="path",
        resume="files",
    )


@dataclass(frozen=True)
class Stage:
    name: str = setting(REQUIRED, "A name for the log.", resume="harmless")
    steps: int = setting(REQUIRED, "The stage's length.", low=1, resume="schedule", reorders=True)
    lr: float = setting(None, "Its peak rate. None: `optimizer.lr`.", low=0, resume="schedule")
    weight_decay: float = setting(None, "None: `optimizer.weight_decay`.", low=0)
    schedule: StageSchedule = section(StageSchedule, resume="schedule")
    data: StageData = section(StageData, reorders=True)


@dataclass(frozen=True)
class Ramp:
    start: int | None = setting(None, "The first batch size of a linear ramp to `train.global_batch`.", low=1)
    increment: int | None = setting(None, "What the size grows by each time.", low=1)
    samples: int | None = setting(None, "The sequences over which it grows.", low=1)
    double_at: tuple[float, ...] = setting(
        (), "In place of those: the shares of the run's sequences at which the batch doubles.", above=0, below=1
    )


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(
        None,
        "The run's length. None: from `tokens`, `samples`, `epochs` or `stages`, or 1,000.",
        low=1,
        resume="length",
    )
    tokens: int | None = setting(None, "The run's length in tokens, rounded up to whole steps.", low=1, resume="length")
    samples: int | None = setting(
        None, "The run's length in sequences, rounded up to whole steps.", low=1, resume="length"
    )
    epochs: float | None = setting(
        None, "The run's length in passes over the data, rounded up likewise.", above=0, below=2**31, resume="length"
    )
    global_batch: int = setting(16, "Sequences in a step.", low=1)
    micro_batch: int | None = setting(
        None,
        "Sequences that a replica takes at once, with gradient accumulation for the rest. None: the most that fit.",
        low=1,
        resume="harmless",
    )
    ramp: Ramp = Ramp()
    loss_average: Literal["token", "sample"] = setting(
        "token", "Whether each token has the same weight in the loss, or each sequence.", objectives=(CAUSAL, MASKED)
    )
    seed: int = setting(0, "Seeds the initialisation, the order of the data and dropout.", low=0, below=2**32)
    init_from: str | None = setting(
        None,
        "A run, checkpoint, Hugging Face folder or hub name: the model, tokenizer and first weights.",
        tag="path",
        resume="source",
    )
    branch_from: str | None = setting(
        None,
        "`RUN` or `RUN/checkpoints/STEP`: a new run goes on from there, with its optimizer and its place in the data.",
        resume="source",
        tag="path",
    )
    remat: Literal["none", "selective", "full"] = setting(
        "none",
        "Activation checkpointing. `selective` recomputes all but matmuls and attention, and `full` each block.",
        resume="harmless",
    )
    remat_method: Literal["uniform", "block"] = setting(
        "uniform",
        "Recompute every `remat_layers` layers as one unit, or only the first `remat_layers` of each stage.",
        resume="harmless",
        needs=(REMAT,),
    )
    remat_layers: int = setting(1, "See `remat_method`.", low=1, resume="harmless", needs=(REMAT,))
    offload_activations: bool = setting(
        False, "Keep checkpointed activations in the host's memory.", resume="harmless", needs=(REMAT,)
    )
    offload_optimizer: bool = setting(False, "Keep the optimizer's state in the host's memory.", resume="harmless")
    loss_chunk: int | None = setting(
        None,
        "Chunked cross-entropy: tokens whose logits exist at once. None: chosen for the device.",
        low=1,
        resume="harmless",
        objectives=DECODERS,
    )
    log_every: int = setting(
        10, "Steps between rows of `metrics.jsonl`. The first and last always get one.", low=1, resume="harmless"
    )
    stop_at: int | None = setting(
        None, "Save and stop after this step. The schedule is unchanged.", low=1, resume="silent"
    )
