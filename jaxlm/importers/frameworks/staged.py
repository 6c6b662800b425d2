"""The staged optimizer's JSON. It names no model or data, and says many things twice."""

import re
from typing import Any

from jaxlm.hf.families.llama import LLAMA_NAMES
from jaxlm.importers.frameworks.deepspeed import STAYS, TYPES, under
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import SAVING, SPEED, Framework, idle, into, only, to

KINDS = {"cosine": "cosine", "cosine_with_warmup": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
KINDS |= dict.fromkeys(("linear", "linear_decay", "linear_with_warmup"), "linear")
ZERO_STAGES = {f"zero_stage_{i}": i for i in (1, 2, 3)}
MODULES = {theirs: ours for ours, theirs in LLAMA_NAMES.items()}
RATES = "learning_rate_schedule."
MIXED = "mixed_precision."
ADVANCED = "advanced_techniques."
MEMORY = "memory_optimization."
STAGE = "optimization_stages.N."
GROUP = "parameter_groups.N."
GRADIENT = "gradient_configuration."
EARLY = "convergence_criteria.early_stopping."
PLATEAU = "convergence_criteria.plateau_detection."
SPIKE, OVERFLOW, NAN = (
    f"stability_features.{name}_detection." for name in ("loss_spike", "gradient_overflow", "nan_inf")
)
SHARDING = f"{ADVANCED}optimizer_state_sharding."
COMMUNICATION = "distributed_optimization.communication_optimization."

TABLE = {
    "optimizer_name": to("optimizer.name", None, {"AdamW": "adamw", "SGD": "sgd", "LAMB": "lamb", "Muon": "muon"}),
    "optimizer_class": idle("optimizer_name says the same."),
    f"hyperparameters.learning_rate {RATES}max_lr {ADVANCED}warmup_schedule.target_lr": to("optimizer.lr"),
    "hyperparameters.betas": into("optimizer.beta1 optimizer.beta2", list, [0.9, 0.999]),
    "hyperparameters.eps": to("optimizer.eps", 1e-8),
    "hyperparameters.weight_decay": to("optimizer.weight_decay", 0.01),
    "hyperparameters.amsgrad": to("optimizer.amsgrad"),
    "hyperparameters.momentum": to("optimizer.momentum"),
    "hyperparameters.maximize": only(),
    under("hyperparameters.", "foreach capturable differentiable fused"): idle(SPEED),
    f"{RATES}scheduler_type": to("schedule.kind", None, KINDS),
    f"{RATES}warmup_steps {ADVANCED}warmup_schedule.steps": to("schedule.warmup_steps"),
    f"{RATES}warmup_init_lr {ADVANCED}warmup_schedule.start_lr": to("schedule.warmup_from"),
    f"{RATES}total_steps convergence_criteria.max_steps": to("train.steps"),
    f"{RATES}min_lr": to("schedule.min_lr"),
    f"{RATES}cycle_mult": only(1),
    f"{RATES}last_epoch": only(-1),
    f"{ADVANCED}warmup_schedule.type": only("linear"),
    f"{GRADIENT}max_grad_norm {ADVANCED}gradient_clipping.max_norm": to("optimizer.clip_norm"),
    f"{ADVANCED}gradient_clipping.method": only("norm"),
    f"{ADVANCED}gradient_clipping.norm_type": only(2),
    f"{GRADIENT}gradient_accumulation_steps": to("batch.accumulation_steps"),
    f"{GRADIENT}gradient_checkpointing {MEMORY}activation_checkpointing.enabled": to(
        "train.remat", None, {True: "full", False: "none"}
    ),
    f"{MEMORY}activation_checkpointing.checkpoint_every_n_layers": to("train.remat_layers"),
    f"{MIXED}enabled": into("precision.compute", bool, True),
    f"{MIXED}dtype": into("precision.compute", str),
    f"{MIXED}loss_scale": into("precision.loss_scale.initial", object, "dynamic"),
    f"{MIXED}initial_scale_power": into("precision.loss_scale.initial", int, 16),
    f"{MIXED}scale_window": into("precision.loss_scale.window", int, 1000),
    f"{MIXED}scale_growth_factor": to("precision.loss_scale.growth"),
    f"{MIXED}backoff_factor": to("precision.loss_scale.backoff"),
    f"{MIXED}hysteresis": to("precision.loss_scale.hysteresis"),
    f"{MIXED}min_loss_scale": to("precision.loss_scale.floor"),
    under(STAGE, "stage scheduler"): into("stages", str, remark="Our reading: the stages replace the one cosine."),
    under(STAGE, "steps warmup_steps"): into("stages", int),
    under(STAGE, "learning_rate weight_decay"): into("stages", float),
    f"{GROUP}name": into("optimizer.groups", str),
    f"{GROUP}modules": into("optimizer.groups", list),
    under(GROUP, "learning_rate_multiplier weight_decay"): into("optimizer.groups", float),
    f"{STAGE}description {ADVANCED}layer_wise_lr_decay.description": idle("It is a comment."),
    f"{ADVANCED}layer_wise_lr_decay.decay_rate": into("optimizer.layer_lr_decay", float, 1.0),
    f"{SHARDING}strategy": into("mesh.zero", str),
    f"{MEMORY}zero_optimization.stage": to("mesh.zero"),
    f"{SHARDING}offload_optimizer {MEMORY}zero_optimization.offload_optimizer "
    f"{MEMORY}cpu_offload.offload_optimizer_states": to("train.offload_optimizer"),
    f"{SHARDING}offload_params {MEMORY}zero_optimization.offload_param {MEMORY}cpu_offload.offload_params": only(
        reason=STAYS, blocks=False
    ),
    f"{MEMORY}cpu_offload.enabled": idle("The keys beside it say what is offloaded."),
    "monitoring.log_interval": to("train.log_every"),
    "monitoring.log_optimizer_states": to("stats.optimizer"),
    "monitoring.log_* monitoring.tracked_metrics": idle("metrics.jsonl always has these."),
    f"{EARLY}patience": into("stop.patience", int, 10_000, "Our reading: it counts steps."),
    f"{EARLY}min_delta": into("stop.min_delta", float, 0.0),
    f"{EARLY}monitor": into("stop.metric", str, "eval_loss"),
    f"{PLATEAU}patience": into("guards.plateau_patience", int, 5000, "Our reading: a plateau is only reported."),
    f"{PLATEAU}threshold": into("guards.plateau_threshold", float, 1e-3),
    f"{PLATEAU}cooldown": into("guards.plateau_cooldown", int, 0),
    f"{SPIKE}threshold": into("guards.spike_factor", float, 2.0, "Our reading: times the mean of the accepted losses."),
    f"{SPIKE}window_size": into("guards.window", int, 100),
    f"{SPIKE}action": only("skip_update"),
    f"{OVERFLOW}max_overflow_count": into("guards.rollback_after", int, 10, "Our reading: that many skips in a row."),
    f"{OVERFLOW}action": only("reduce_loss_scale"),
    f"{NAN}action": only("rollback_checkpoint"),
    f"{NAN}enabled {NAN}check_frequency": idle("jaxlm checks the weights at every step."),
    f"{ADVANCED}layer_wise_lr_decay.enabled {SHARDING}enabled {EARLY}enabled {PLATEAU}enabled {SPIKE}enabled "
    f"{OVERFLOW}enabled": into("", bool, True),
    f"{COMMUNICATION}bf16_reduce_scatter {COMMUNICATION}fp16_reduce_scatter": into("precision.reduce", bool),
    "checkpointing.save_interval_steps": to("checkpoint.every"),
    "checkpointing.keep_last_n_checkpoints": to("checkpoint.keep"),
    "checkpointing.*": idle(SAVING),
    f"{MEMORY}zero_optimization.* *.gradient_checkpointing_policy *.use_reentrant *.pin_memory *.backend *bucket* "
    "*.static_graph *.find_unused_parameters *.broadcast_buffers *.overlap_grad_reduce *.use_multi_stream": idle(SPEED),
}


def items(r: Recipe, pattern: str) -> list[str]:
    """The prefix of each item's keys."""
    start = pattern.removesuffix("N.")
    matches = (re.fullmatch(rf"({start}\d+\.)\w+", name) for name in r.entries)
    return list(dict.fromkeys(match[1] for match in matches if match))


def stages(r: Recipe) -> None:
    """Each states only where it differs from the whole run. A linear stage ends at 0."""
    result = list[dict[str, Any]]()
    common = r.account.values
    for at in items(r, STAGE):
        kind = r.choose(f"{at}scheduler", KINDS)
        own = {"optimizer.lr": r[f"{at}learning_rate"], "optimizer.weight_decay": r[f"{at}weight_decay"]}
        own |= {"schedule.kind": kind, "schedule.warmup_steps": r[f"{at}warmup_steps"]}
        name = r[f"{at}stage"] or f"stage_{len(result)}"
        stage: dict[str, Any] = {"name": name, "steps": r[f"{at}steps"], "schedule": {}}
        for key, value in (own | {"schedule.min_lr": 0.0 if kind == "linear" else None}).items():
            if value is not None and value != common.get(key):
                (stage["schedule"] if key.startswith("schedule") else stage)[key.partition(".")[2]] = value
        result.append(stage)
    if result:
        if common.get("train.steps") == sum(stage["steps"] for stage in result):
            r.account.drop("train.steps", "The stages add up to it.")
        r.set("stages", tuple(result), *(n for n in r.entries if n.startswith(STAGE[:-2]) and "description" not in n))


def groups(r: Recipe) -> None:
    """Only those that differ from the rule: decay on matrices, and none on norms."""
    result = []
    names = []
    common = r["hyperparameters.weight_decay"]
    for at in items(r, GROUP):
        modules = [MODULES.get(str(module).removeprefix("model.")) for module in r[f"{at}modules"] or ()]
        if not (modules and all(modules)):
            r.refuse(f"{at}modules", "jaxlm knows the names of Llama's modules. Write optimizer.groups yourself.")
            continue
        is_norms = all("norm" in str(name) for name in modules)
        own = [at + key for key in ("name", "modules", "learning_rate_multiplier", "weight_decay")]
        rate, decay = (usual if r[key] is None else r[key] for key, usual in zip(own[2:], (1, common), strict=True))
        if (is_norms and decay and own[3] in r) or (decay and not common):
            r.refuse(own[3], "A group scales the common decay, which leaves norms alone. Set optimizer.decay_vectors.")
        if (rate, decay) == (1, 0 if is_norms else common):
            r.ignore("This group is treated as it would be anyway.", *own)
            continue
        pattern = rf"(^|\.)({'|'.join(re.escape(str(name)) for name in modules)})\."
        share = decay / common if common else 1
        result.append(dict(name=r[own[0]] or at[:-1], pattern=pattern, lr_multiplier=rate, decay_multiplier=share))
        names += own
    if result:
        r.set("optimizer.groups", tuple(result), *names)


def optional_sections(r: Recipe) -> None:
    """The sections that have an `enabled`."""
    read_rows = {name: row for name, row in r.framework.rows.items() if row.kind and row.text}
    for section in (f"{ADVANCED}layer_wise_lr_decay.", EARLY, PLATEAU, SPIKE, OVERFLOW):
        rows = {name: row for name, row in read_rows.items() if name.startswith(section)}
        if not r[f"{section}enabled"]:
            r.ignore("Its section is not enabled.", *rows, f"{section}enabled")
        elif any(name.startswith(section) for name in r.entries):
            switches = [] if section == OVERFLOW else [f"{section}enabled"]
            for name, row in rows.items():
                r.set(row.text, r[name], name, *switches)
    if r[f"{SHARDING}enabled"] and (stage := r.choose(f"{SHARDING}strategy", ZERO_STAGES)):
        r.set("mesh.zero", stage, f"{SHARDING}strategy")


def precision(r: Recipe) -> None:
    if not r[f"{MIXED}enabled"]:
        r.set("precision.compute", "float32", f"{MIXED}enabled")
    elif kind := r.choose(f"{MIXED}dtype", TYPES):
        r.set("precision.compute", kind, f"{MIXED}enabled", f"{MIXED}dtype")
    scale, power, window = (MIXED + name for name in ("loss_scale", "initial_scale_power", "scale_window"))
    if r[scale] in ("dynamic", 0):
        r.set("precision.loss_scale.initial", 2.0 ** r[power], scale, power)
        r.set("precision.loss_scale.window", r[window], window)
    else:
        r.set("precision.loss_scale.initial", r[scale], scale)
        r.set("precision.loss_scale.window", 0, scale)
    for kind in ("bf16", "fp16"):
        if r[f"{COMMUNICATION}{kind}_reduce_scatter"]:
            r.set("precision.reduce", TYPES[kind], f"{COMMUNICATION}{kind}_reduce_scatter")


def derive(r: Recipe) -> None:
    for ours, beta in zip(("beta1", "beta2"), r["hyperparameters.betas"], strict=True):
        r.set(f"optimizer.{ours}", beta, "hyperparameters.betas")
    for part in (stages, groups, optional_sections, precision):
        part(r)


STAGED = Framework("the staged optimizer", TABLE, derive, states_model=False)
