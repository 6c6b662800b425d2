"""Checks the settings for saving, stopping and guarding a run."""

from collections.abc import Sequence

from jaxlm.base.condition import parse_condition
from jaxlm.base.errors import ConfigError, did_you_mean
from jaxlm.config.objectives import objective_spec
from jaxlm.config.parse import walk
from jaxlm.config.schema import Config
from jaxlm.config.schema.model import is_model_known

TRAINING_METRICS = (
    *("step", "loss", "lr", "grad_norm", "param_norm", "tokens", "step_time", "samples_per_second"),
    *("tokens_per_second", "mfu", "loss_scale", "overflow_count", "overflows_in_a_row", "spike_count", "plateau_count"),
    *("z_loss", "batch_size", "moe_balance_loss", "moe_max_load", "moe_min_load", "moe_dropped"),
)
EVAL_METRICS = ("eval_loss", "eval_bits_per_byte", "tasks")  # each may go on, as in `eval_loss/NAME`
UNRESERVED_EVAL_METRICS = ("eval_tokens", "eval_mixture_loss")  # a hook written for 0.1 may have taken these
OTHER_FIELDS = ("eval_seconds", "tasks_seconds", "stats", "event", "events", "undone")


def training_metrics(config: Config) -> tuple[str, ...]:
    return (*TRAINING_METRICS, *optional_metrics(config), *objective_spec(config).metrics(config))


def optional_metrics(config: Config) -> list[str]:
    """Where a run does not log them, these names are the user's to take."""
    return ["moe_z_loss"] if config.model.moe.z_loss else []


def evaluation_names(config: Config) -> list[str]:
    names = [f"eval_{name}" for name in objective_spec(config).evaluation_metrics(config)]
    return [*names, *ema_names(config).values()]


def ema_names(config: Config) -> dict[str, str]:
    """For each metric that is measured on the moving average too, the name that it has there."""
    names = ("loss", "bits_per_byte", *objective_spec(config).evaluation_metrics(config))
    return {f"eval_{name}": f"eval_ema_{name}" for name in names if config.optimizer.ema_decay}


def watched_metrics(config: Config) -> list[str]:
    """Those that decide when the run stops, or what it keeps."""
    names = parse_condition(config.stop.when).names if config.stop.when else []
    if config.stop.patience:
        names.append(config.stop.metric)
    if config.checkpoint.keep_best:
        names.append("eval_loss")
    return names


def watched_evaluation_metrics(config: Config) -> list[str]:
    return [name for name in watched_metrics(config) if name.startswith("eval_") or name.partition("/")[0] == "tasks"]


def is_reserved_metric(config: Config, name: str) -> bool:
    """Whether the name has a meaning in `metrics.jsonl`, so that a user's hook may not take it."""
    kinds = (*EVAL_METRICS, *evaluation_names(config), *OTHER_FIELDS)
    return name in training_metrics(config) or name.partition("/")[0] in kinds


def check_watched_names(config: Config, of_objective: Sequence[str] = ()) -> None:
    """`of_objective` are the metrics of a user's objective."""
    trained = (*training_metrics(config), *of_objective)
    evaluated = [*EVAL_METRICS, *UNRESERVED_EVAL_METRICS, *evaluation_names(config)]
    evaluated += [f"eval_{name}" for name in of_objective]
    for name in watched_metrics(config):
        if name not in trained and name.partition("/")[0] not in evaluated:
            hint = did_you_mean(name, (*trained, *evaluated)) or " Name a field of metrics.jsonl."
            raise ConfigError(f"stop.when or stop.metric names {name}, which is no metric.{hint}")
    if config.stop.metric in trained:
        raise ConfigError(f"stop.metric ({config.stop.metric}) must be a metric of the evaluation, such as eval_loss.")


def check_safeguards(config: Config) -> None:
    # The metrics of a user's objective show only once its loss is traced, and a source's model may bring its own.
    if is_model_known(config) and not config.components.objective:
        check_watched_names(config)
    known = {key.replace(".N.", ".")[:end] for key, _ in walk() for end in (None, key.find("."), key.rfind("."))}
    known.add("components")
    for key in config.resume.accept:
        if key == "all" or key.startswith("custom."):  # it may name a key that only the stored run has
            continue
        if ".".join(part for part in key.split(".") if not part.isdigit()) not in known:
            raise ConfigError(f"resume.accept has {key}, which is no key or section.{did_you_mean(key, known)}")
    mirror = config.checkpoint.mirror or ""
    if "?" in mirror or "::" in mirror or ":" in mirror.partition("://")[2].rpartition("@")[0]:
        raise ConfigError(  # without the URL, which may hold a key
            "checkpoint.mirror must be a plain URL such as s3://bucket/run, since the config is written to the run "
            "folder. Give keys and options in the environment: AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL and the like."
        )
