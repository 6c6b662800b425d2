"""Fills in derived settings, and checks the settings against one another."""

import dataclasses
import math
import re
from dataclasses import dataclass, replace

from jaxlm.base.errors import ConfigError, either
from jaxlm.config.batch_sizes import batch_sizes, check_ramp
from jaxlm.config.distill import check_distill
from jaxlm.config.layouts import check_layout
from jaxlm.config.lora import check_lora
from jaxlm.config.model import resolve_model
from jaxlm.config.objectives import resolve_objective
from jaxlm.config.optimizer import check_pattern, resolve_optimizer
from jaxlm.config.safeguards import check_safeguards
from jaxlm.config.schema import Config, EvalConfig, ScheduleConfig, Source, Stage, TrainConfig
from jaxlm.config.schema.implications import check_needs
from jaxlm.config.schema.keys import names_where
from jaxlm.config.schema.model import is_model_known
from jaxlm.config.sources import check_sources, mixture_of

LENGTH_KEYS = names_where(TrainConfig, resume="length")
DEFAULT_STEPS = 1000
MAX_STEPS = 2**31 - 1  # the step counter is an int32


@dataclass(frozen=True)
class Phase:
    """A stage with all that it inherits filled in. A run without stages is one phase."""

    name: str
    start: int
    steps: int
    lr: float
    weight_decay: float
    schedule: ScheduleConfig
    sources: tuple[Source, ...]


def phases(config: Config) -> list[Phase]:
    result = []
    start = 0
    for stage in config.stages or (Stage("train", config.train.steps),):
        own = {key: value for key, value in dataclasses.asdict(stage.schedule).items() if value is not None}
        lr = config.optimizer.lr if stage.lr is None else stage.lr
        decay = config.optimizer.weight_decay if stage.weight_decay is None else stage.weight_decay
        if "warmup_steps" in own:
            own["warmup_share"] = None
        schedule = replace(config.schedule, **own)
        sources = mixture_of(config.data, stage)
        result.append(Phase(stage.name, start, stage.steps, lr, decay, schedule, sources))
        start += stage.steps or 0  # a length in epochs is unknown until the data is read
    return result


def resolve(config: Config) -> Config:
    """Everything that follows from the config alone. The vocabulary and a length in epochs wait for the data."""
    check_ramp(config.train)
    check_sources(config)
    config = resolve_objective(config)
    compute = config.precision.compute
    reduce = config.precision.reduce or ("float32" if compute == "float16" else compute)
    config = replace(
        config,
        model=resolve_model(config.model, config.data.seq_len, bool(config.train.init_from), is_model_known(config)),
        train=with_length(config),
        precision=replace(config.precision, reduce=reduce),
    )
    check_needs(config)
    if is_model_known(config):
        check_layout(config)
    check_lora(config)
    check_distill(config)
    check_tasks(config.eval)
    check_safeguards(config)
    if config.stats.dump:
        check_pattern("stats.dump", config.stats.dump)
    if config.schedule.kind == "cooldown":  # the rest waits for the parent's rate
        check_cooldown(config)
    else:
        check_schedule(config)
    config = with_warmup(replace(config, optimizer=resolve_optimizer(config)))
    compiler_overrides(config.compiler.options)
    if config.data.split is not None:
        split_shares(config.data.split)
    if config.mesh.data == 0:
        raise ConfigError("mesh.data cannot be 0. Set it to the number of replicas, or to -1 for all the devices.")
    if reduce == "float16" and compute != "float16":
        raise ConfigError(
            f"precision.reduce (float16) needs a scaled loss, which precision.compute ({compute}) does not have. "
            "Set precision.reduce to bfloat16 or float32."
        )
    return config


def check_tasks(config: EvalConfig) -> None:
    if config.tasks and not config.every:
        raise ConfigError("eval.tasks is set, and eval.every is 0, so they would never run. Set eval.tasks to ().")


def with_length(config: Config) -> TrainConfig:
    train = config.train
    given = [f"train.{name} ({getattr(train, name)})" for name in LENGTH_KEYS if getattr(train, name) is not None]
    steps = train.steps
    samples = -(-train.tokens // config.data.seq_len) if train.tokens else train.samples
    if samples:
        train = replace(train, samples=samples)
        steps = batch_sizes(train).steps_for(samples)
    # A config that has been resolved states its length in several units, which agree.
    if len(given) > 1 and (
        train.epochs or config.train.steps not in (None, steps) or config.train.samples not in (None, samples)
    ):
        raise ConfigError(f"{' and '.join(given)} each set the run's length. Keep one, and set the rest to None.")
    if config.stages:
        total = sum(stage.steps for stage in config.stages)
        if given and steps != total:
            raise ConfigError(
                f"{given[0]} disagrees with the stages, whose steps add up to {total}. Change stages.0.steps and "
                "the rest, set train.stop_at to end early, or set stages to () to train without them."
            )
        steps = total
    elif not given:
        steps = DEFAULT_STEPS
    if steps is not None and steps > MAX_STEPS:
        raise ConfigError(f"train.steps would be {steps:,}, and the most is {MAX_STEPS:,}. Shorten the run.")
    return replace(train, steps=steps)


def check_cooldown(config: Config) -> None:
    if not config.train.branch_from:
        raise ConfigError(
            "schedule.kind is cooldown, which falls from the rate of another run. Name that in train.branch_from. "
            "For a run that ends with its own cool-down, set schedule.kind to wsd."
        )
    if config.stages:
        raise ConfigError(
            "schedule.kind is cooldown, which takes the whole of a branch, and there are stages. Set stages to (), or "
            "make the cool-down a stage, with a linear schedule and a warmup_steps of 0."
        )


def check_schedule(config: Config) -> None:
    for i, phase in enumerate(phases(config)):
        schedule = phase.schedule
        stage = config.stages[i] if config.stages else None
        if stage and stage.schedule.decay_steps and schedule.kind != "wsd":
            raise ConfigError(
                f"stages.{i}.schedule.decay_steps belongs to wsd. Set that stage's decay_until in its place."
            )
        if schedule.kind != "constant" and schedule.min_lr > phase.lr:
            floor_key = f"stages.{i}.schedule" if stage and stage.schedule.min_lr is not None else "schedule"
            peak_key = f"stages.{i}" if stage and stage.lr is not None else "optimizer"
            raise ConfigError(
                f"{floor_key}.min_lr ({schedule.min_lr}) is above the peak rate, {peak_key}.lr ({phase.lr}). "
                f"Set {floor_key}.min_lr to {phase.lr / 10:g}, or to 0."
            )
    if config.schedule.warmup_share is not None and config.schedule.warmup_steps:
        raise ConfigError(
            "schedule.warmup_share and schedule.warmup_steps are both set. Set the first to None, or the second to 0."
        )
    if config.schedule.decay_until and all(phase.schedule.kind == "constant" for phase in phases(config)):
        raise ConfigError("schedule.decay_until is set, and a constant schedule has no decay. Set it to None.")
    if config.schedule.decay_steps and all(phase.schedule.kind != "wsd" for phase in phases(config)):
        raise ConfigError(
            f"schedule.decay_steps belongs to wsd, and schedule.kind is {config.schedule.kind}. "
            "To end another kind's decay early, set schedule.decay_until."
        )
    kinds = {phase.schedule.kind for phase in phases(config)}
    for key in ("hold_share", "exponent", "min_weight_decay"):
        if kinds <= {"constant", "inverse_sqrt"} and getattr(config.schedule, key) != getattr(ScheduleConfig, key):
            raise ConfigError(f"schedule.{key} shapes a decay to a floor, which {either(kinds)} lacks. Leave it out.")


def with_warmup(config: Config) -> Config:
    """A share becomes steps once the run's length is known."""
    schedule = config.schedule
    end = config.schedule.decay_until or config.train.steps
    if schedule.warmup_share is None or config.stages or schedule.unit == "samples" or not end:
        return config
    return replace(config, schedule=replace(schedule, warmup_share=None, warmup_steps=warmup_of(schedule, end)))


def warmup_of(schedule: ScheduleConfig, end: int) -> int:
    return schedule.warmup_steps or int(round((schedule.warmup_share or 0) * end, 6))


def stats_every(config: Config) -> int:
    return config.stats.every or config.train.log_every


def split_shares(split: str) -> list[float]:
    """`969,30,1` as three shares that add up to 1."""
    try:
        parts = [float(part) for part in re.split(r"[,/]", split)]
    except ValueError:
        parts = []
    if not 1 <= len(parts) <= 3 or parts[0] <= 0 or not all(0 <= part < math.inf for part in parts):
        raise ConfigError(
            f"data.split ({split!r}) must be up to three shares, for training, evaluation and test, such as 969,30,1."
        )
    return [part / sum(parts) for part in (*parts, 0, 0)[:3]]


def compiler_overrides(options: str | None) -> dict[str, bool | int | float | str]:
    """`name=value name=value`, with each value in the type that it spells."""
    result: dict[str, bool | int | float | str] = {}
    for word in re.split(r"\s+|,(?=\s*-*xla_)", options or ""):
        name, equals, text = word.lstrip("-").partition("=")
        if word and not equals:
            raise ConfigError(f"compiler.options has {word!r}. Write name=value, with spaces between the options.")
        if text.lower() in ("true", "false"):
            result[name] = text.lower() == "true"
        elif re.fullmatch(r"-?\d+(\.\d+)?", text):
            result[name] = float(text) if "." in text else int(text)
        elif word:
            result[name] = text
    return result
