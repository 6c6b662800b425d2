"""The `optimizer` and `schedule` sections."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.keys import REQUIRED, Need, only_with, section, setting

ScheduleKind = Literal["cosine", "linear", "constant", "wsd", "inverse_sqrt", "linear_floored"]

WITH_ADAM = ("adamw", "adam", "lamb", "adamh", "muon")

DECAYS = Need(lambda config: config.stages or config.schedule.kind != "constant", import_note="The rate is constant.")
DECAYS_TO_FLOOR = Need(
    lambda config: config.stages or config.schedule.kind not in ("constant", "inverse_sqrt"),
    import_note="The rate has no decay to a floor.",
)
WSD = Need(lambda config: config.schedule.kind == "wsd", import_note="It belongs to the WSD schedule.")


@dataclass(frozen=True)
class Group:
    name: str = setting(REQUIRED, "A name for messages.")
    pattern: str = setting(REQUIRED, "A regular expression, searched for in names like `layers.0.mlp.up.weight`.")
    lr_multiplier: float = setting(1.0, "Multiplies the rate; 0 freezes the group.", low=0)
    decay_multiplier: float = setting(1.0, "Multiplies the weight decay.", low=0)
    min_lr: float | None = setting(None, "Its own floor. None: the schedule's, multiplied like the rate.", low=0)


@dataclass(frozen=True)
class Muon:
    scale: Literal["spectral", "shape_scaling", "unit_rms_norm"] = setting(
        "spectral", "An update is multiplied by the root of: the larger side; max(1, out / in); out / in."
    )
    factor: float = setting(0.2, "And by this. With `spectral`, 0.2 gives the size of an Adam update.", above=0)
    nesterov: bool = setting(True, "Use Nesterov's momentum.")
    steps: int = setting(5, "Newton-Schulz steps.", low=1, below=100)
    coefficients: Literal["simple", "quintic"] = setting(
        "simple", "Of those steps: one polynomial for all, or Megatron's five in turn."
    )
    matrices: Literal["blocks", "with_routers", "megatron"] = setting(
        "blocks",
        "What Muon updates. `megatron`: also routers and position tables, and gate and up as one matrix.",
        resume="model",
    )


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd", "lamb", "adamh", "muon"] = setting(
        "adamw", "The update rule.", resume="model"
    )
    lr: float = setting(3e-4, "The peak learning rate.", low=0, resume="schedule")
    adam_lr: float | None = setting(
        None,
        "That of what `adamh` and `muon` leave to plain Adam. None: `lr`.",
        low=0,
        resume="schedule",
        optimizers=("adamh", "muon"),
    )
    momentum: float = setting(
        None, "Of `sgd` and `muon`. None: 0 and 0.95.", low=0, below=1, optimizers=("sgd", "muon")
    )
    beta1: float = setting(0.9, "Decay of Adam's first moment.", low=0, below=1)
    beta2: float = setting(0.95, "Decay of Adam's second moment.", low=0, below=1)
    eps: float = setting(1e-8, "Added to the root of Adam's second moment.", above=0)
    amsgrad: bool = setting(False, "Divide by the largest second moment so far.", resume="model", optimizers=WITH_ADAM)
    bias_correction: bool = setting(True, "Correct Adam's moments for their start at 0.", optimizers=WITH_ADAM)
    first_moment: Literal["float32", "bfloat16"] = setting(
        "float32", "The type in which the first moment is kept.", resume="model", optimizers=WITH_ADAM
    )
    weight_decay: float = setting(0.1, "Multiplied by the rate. `adam` and `sgd` add it to the gradient.", low=0)
    decay_vectors: bool = setting(False, "Decay gains and biases too.")
    clip_norm: float | None = setting(1.0, "Gradient clipping: the largest global norm. None or 0: no clipping.", low=0)
    layer_lr_decay: float = setting(
        1.0, "The head has the full rate; each block below it, then the embedding, has this much of the last.", above=0
    )
    ema_decay: float | None = setting(
        None,
        "Keep a moving average of the weights, which each update multiplies by this. `RUN/ema` names it. None: off.",
        above=0,
        below=1,
        resume="harmless",
    )
    groups: tuple[Group, ...] = setting((), "Parameter groups. The first that matches a parameter wins.")
    muon: Muon = section(Muon, optimizers=("muon",))


@dataclass(frozen=True)
class ScheduleConfig:
    kind: Literal[ScheduleKind, "cooldown"] = setting(
        "cosine",
        "After the warm-up. `wsd` holds the peak, then falls linearly. `linear_floored` aims at 0. A branch's "
        "`cooldown` falls linearly from its parent's rate.",
    )
    warmup_steps: int = setting(0, "Steps of warm-up. May exceed the run.", low=0)
    warmup_share: float | None = setting(
        None, "In place of that: a share of the steps up to `decay_until`, rounded down.", low=0, below=1
    )
    warmup_shape: Literal["linear", "log"] = setting("linear", "`log` is DeepSpeed's: log(step + 1) / log(steps).")
    warmup_from: float = setting(0.0, "The rate of the first step.", low=0)
    hold_share: float = setting(
        0.0, "The decay begins no sooner than after this share of the run.", low=0, below=1, needs=(DECAYS_TO_FLOOR,)
    )
    decay_until: int | None = setting(
        None, "The step at which the rate reaches `min_lr`. None: the last.", low=1, needs=(DECAYS,)
    )
    decay_steps: int | None = setting(
        None, "Length of the fall under `wsd`. None: a fifth of `decay_until`.", low=1, needs=(WSD,)
    )
    min_lr: float = setting(0.0, "The floor of the decay.", low=0)
    exponent: float = setting(
        1.0, "The decay's factor, which falls from 1 to 0, is raised to this power.", above=0, needs=(DECAYS_TO_FLOOR,)
    )
    min_weight_decay: float | None = setting(
        None, "The weight decay follows that factor down to this. None: it is constant.", low=0
    )
    weight_decay_exponent: float = setting(
        1.0, "The factor's power for the weight decay.", above=0, needs=only_with("schedule.min_weight_decay")
    )
    unit: Literal["steps", "samples"] = setting(
        "steps", "What the schedule counts, and so the unit of `warmup_steps`, `decay_until` and `decay_steps`."
    )
