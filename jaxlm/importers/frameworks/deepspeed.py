"""DeepSpeed's JSON: the optimizer, its schedule, the precision and ZeRO. It names no model."""

from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import (
    LAUNCH,
    LOADING,
    LOGS,
    PRECISE,
    SAVING,
    SPEED,
    Framework,
    idle,
    into,
    only,
    positive,
    text,
    to,
)

PARAMS = "optimizer.params."
SCHEDULER = "scheduler.params."
ZERO = "zero_optimization."
OPTIMIZERS = {
    **dict.fromkeys(("Adam", "AdamW", "FusedAdam", "cpu_adam", "cpu_torch_adam"), "adamw"),
    **{"Lamb": "lamb", "SGD": "sgd", "Muon": "muon"},
}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "bfp16": "bfloat16", "bfloat16": "bfloat16"}
STAYS = "Parameters stay on the device. That changes the memory, and not the result."
SECTIONS_OFF = "amp progressive_layer_drop curriculum_learning data_efficiency elasticity eigenvalue quantize_training"
SECTIONS_OFF += " compression_training.layer_reduction"
WITH_ENABLED = "It matters only with its section's `enabled`."
COMPRESSIONS = "weight_quantization activation_quantization sparse_pruning row_pruning head_pruning channel_pruning"


def under(prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split())


# GPT-NeoX hands these on to DeepSpeed.
ENGINE = {
    "train_batch_size": to("train.global_batch"),
    "train_micro_batch_size_per_gpu": to("train.micro_batch"),
    "gradient_accumulation_steps": to("batch.accumulation_steps"),
    "optimizer.type": into("optimizer.name", str),
    f"{PARAMS}lr": into("optimizer.lr", float, 1e-3),
    f"{PARAMS}betas": into("optimizer.beta1 optimizer.beta2", list, [0.9, 0.999]),
    f"{PARAMS}eps": into("optimizer.eps", float, 1e-8),
    f"{PARAMS}momentum": to("optimizer.momentum"),
    under(PARAMS, "muon_lr adam_lr"): into("optimizer.lr optimizer.adam_lr", float),
    f"{PARAMS}ns_method": idle(SPEED),
    f"{PARAMS}amsgrad": to("optimizer.amsgrad"),
    f"{PARAMS}bias_correction": to("optimizer.bias_correction"),
    under(PARAMS, "max_coeff min_coeff"): only(reason="Our LAMB does not bound its trust ratio."),
    under(PARAMS, "freeze_step var_freeze_step"): only(reason="It belongs to an optimizer with compressed moments."),
    under(PARAMS, "nesterov dampening maximize eps_inside_sqrt max_grad_norm"): only(),
    under(PARAMS, "torch_adam fused foreach cuda_aware comm_backend_name set_grad_none")
    + " optimizer.legacy_fusion": idle(SPEED),
    "scheduler.type": into("schedule.kind", str),
    f"{SCHEDULER}warmup_max_lr": into("optimizer.lr", float),
    f"{SCHEDULER}warmup_min_lr": into("schedule.warmup_from schedule.min_lr", float, 0.0),
    f"{SCHEDULER}warmup_num_steps": into("schedule.warmup_steps", int, 1000),
    f"{SCHEDULER}warmup_type": into("schedule.warmup_shape", str, "log"),
    f"{SCHEDULER}total_num_steps": into("train.steps", int),
    f"{SCHEDULER}warmup_min_ratio": into("schedule.warmup_from", float, 0.0),
    f"{SCHEDULER}cos_min_ratio": into(
        "schedule.min_lr", float, 1e-4, "DeepSpeed's cosine runs one step ahead of ours."
    ),
    f"{SCHEDULER}last_batch_iteration": only(-1),
    "fp16.enabled bf16.enabled bfloat16.enabled": into("precision.compute", bool),
    "fp16.loss_scale": into("precision.loss_scale.initial precision.loss_scale.window", float, 0),
    "fp16.initial_scale_power": into("precision.loss_scale.initial", int, 16),
    "fp16.loss_scale_window": into("precision.loss_scale.window", int, 1000),
    "fp16.hysteresis": into("precision.loss_scale.hysteresis", int, 2),
    "fp16.min_loss_scale": into("precision.loss_scale.floor", float, 1),
    "fp16.consecutive_hysteresis": only(under="precision.loss_scale"),
    "fp16.fp16 fp16.type fp16.opt_level "
    + under("bf16.", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale")
    + " "
    + under(ZERO, "prefetch_bucket_size param_persistence_threshold max_live_parameters"): idle(
        "DeepSpeed does not read it."
    ),
    "fp16.auto_cast fp16.fp16_master_weights_and_grads data_types.grad_accum_dtype": idle(PRECISE),
    "fp32_allreduce": into("precision.reduce", bool),
    "communication_data_type": into("precision.reduce", str),
    f"{ZERO}stage": to("mesh.zero", 0),
    f"{ZERO}offload_optimizer.device": to("train.offload_optimizer", None, {"cpu": True, "nvme": True, "none": False}),
    f"{ZERO}cpu_offload": to("train.offload_optimizer"),
    under(ZERO, "offload_param.device cpu_offload_params"): only("none", False, reason=STAYS, blocks=False),
    under(ZERO, "zero_hpz_partition_size mics_shard_size"): only(1, -1, reason="Set mesh.zero_group.", blocks=False),
    under(ZERO, "zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights"): only(),
    under(
        ZERO,
        "allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size sub_group_size "
        "contiguous_gradients round_robin_gradients stage3_max_live_parameters stage3_max_reuse_distance "
        "stage3_prefetch_bucket_size stage3_param_persistence_threshold stage3_model_persistence_threshold "
        "memory_efficient_linear ignore_unused_parameters use_multi_rank_bucket_allreduce cpu_offload_use_pin_memory "
        "find_unused_parameters legacy_stage1 mics_hierarchical_params_gather offload_optimizer.* offload_param.*",
    ): idle(SPEED),
    under(
        ZERO,
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save elastic_checkpoint "
        "gather_16bit_weights_on_model_save load_from_fp32_weights",
    )
    + " checkpoint.* nebula.*": idle(SAVING),
    "prescale_gradients gradient_predivide_factor sparse_gradients zero_allow_untested_optimizer disable_allgather "
    "zero_force_ds_cpu_optimizer bf16.immediate_grad_update aio.* compile.* pipeline.* "
    "activation_checkpointing.*": idle(SPEED),
    "wall_clock_breakdown memory_breakdown dump_state flops_profiler.* comms_logger.* csv_monitor.* comet.* timers.* "
    "tensorboard.output_path tensorboard.job_name": idle(LOGS),
    "dataloader_drop_last": idle(LOADING),
    "autotuning.* hybrid_engine.*": idle(LAUNCH),
    "sparse_attention.*": only(reason="jaxlm has no block-sparse attention."),
    " ".join(f"compression_training.{name}.shared_parameters.enabled" for name in COMPRESSIONS.split()): only(),
    " ".join(f"compression_training.{name}.*" for name in COMPRESSIONS.split()): idle(WITH_ENABLED),
    " ".join(f"{name}.enabled" for name in SECTIONS_OFF.split()): only(),
    " ".join(f"{name}.*" for name in SECTIONS_OFF.split()): idle(WITH_ENABLED),
}
TABLE = ENGINE | {
    "gradient_clipping": into("optimizer.clip_norm", float, 0),
    f"{PARAMS}weight_decay": into("optimizer.weight_decay", float, 0.0),
    f"{PARAMS}adam_w_mode": into("", bool, True),
    "steps_per_print": to("train.log_every", None, lambda steps: 10**9 if steps in ("inf", "Infinity") else steps),
    "tensor_parallel.autotp_size tensor_parallel.tp.tp_size": to("mesh.tensor", None, lambda size: size or 1),
    "sequence_parallel_size": to("mesh.context"),
    "tensorboard.enabled": to("trackers.tensorboard"),
    "wandb.enabled": into("trackers.wandb.project", bool),
    "wandb.project": into("trackers.wandb.project", str, "deepspeed"),
    "wandb.team": to("trackers.wandb.entity", None, text),
    "wandb.group": to("trackers.wandb.group", None, text),
}


def is_auto(r: Recipe, ours: str) -> bool:
    return r.account.left_open.get(ours, "").endswith("auto")


def precision(r: Recipe, named: str | None = None, *also: str) -> None:
    switches = {"fp16.enabled": "float16", "bf16.enabled": "bfloat16", "bfloat16.enabled": "bfloat16"}
    chosen = [(name, kind) for name, kind in switches.items() if r[name]] + [(name, named) for name in also if named]
    for name, kind in chosen:
        r.set("precision.compute", kind, name)
    if not chosen and not is_auto(r, "precision.compute"):
        r.set("precision.compute", "float32", *switches)
    if r["fp16.loss_scale"]:
        r.set("precision.loss_scale.initial", r["fp16.loss_scale"], "fp16.loss_scale")
        r.set("precision.loss_scale.window", 0, "fp16.loss_scale")
    else:
        r.set(
            "precision.loss_scale.initial",
            2.0 ** r["fp16.initial_scale_power"],
            "fp16.initial_scale_power",
            "fp16.loss_scale",
        )
        for ours, theirs in {
            "window": "loss_scale_window",
            "hysteresis": "hysteresis",
            "floor": "min_loss_scale",
        }.items():
            r.set(f"precision.loss_scale.{ours}", r[f"fp16.{theirs}"], f"fp16.{theirs}")
    reduce_dtype = r.choose("communication_data_type", TYPES)
    if reduce_dtype or r["fp32_allreduce"]:
        r.set(
            "precision.reduce",
            reduce_dtype or "float32",
            "communication_data_type" if reduce_dtype else "fp32_allreduce",
        )


def muon(r: Recipe) -> None:
    """Its Adam has other defaults than DeepSpeed's Adam, and it decays every weight."""
    variant = {"muon.scale": "shape_scaling", "muon.factor": 1.0, "muon.matrices": "with_routers"}
    for ours, value in (variant | {"decay_vectors": True}).items():
        r.set(f"optimizer.{ours}", value, "optimizer.type")
    betas = r.get(f"{PARAMS}betas", (0.9, 0.95))
    for ours, beta in zip(("beta1", "beta2"), betas, strict=True):
        r.set(f"optimizer.{ours}", beta, f"{PARAMS}betas")
    r.set("optimizer.eps", r.get(f"{PARAMS}eps", 1e-10), f"{PARAMS}eps")
    for ours, own, default in (("lr", "muon_lr", 0.02), ("adam_lr", "adam_lr", 3e-4)):
        name = next((name for name in (f"{SCHEDULER}warmup_max_lr", PARAMS + own, f"{PARAMS}lr") if name in r), None)
        if name or not is_auto(r, "optimizer.lr"):
            r.set(f"optimizer.{ours}", r[name] if name else default, name or PARAMS + own)


def optimizer(r: Recipe) -> None:
    if name := r.choose("optimizer.type", OPTIMIZERS):
        r.set("optimizer.name", name, "optimizer.type")
    if name == "muon":
        return muon(r)
    if name == "lamb":
        r.warn("DeepSpeed's LAMB bounds the trust ratio, and applies it to biases too. Ours does neither.")
    beta1, beta2 = r[f"{PARAMS}betas"]
    for ours, value, key in (("beta1", beta1, "betas"), ("beta2", beta2, "betas"), ("eps", r[f"{PARAMS}eps"], "eps")):
        if PARAMS + key in r or (name and not is_auto(r, f"optimizer.{ours}")):
            r.set(f"optimizer.{ours}", value, PARAMS + key)
    if f"{SCHEDULER}warmup_max_lr" in r:
        r.set("optimizer.lr", r[f"{SCHEDULER}warmup_max_lr"], f"{SCHEDULER}warmup_max_lr")
        r.ignore("The scheduler's warmup_max_lr takes its place.", f"{PARAMS}lr")
        if r[f"{PARAMS}lr"] != r[f"{SCHEDULER}warmup_max_lr"] and f"{PARAMS}lr" in r:
            r.warn(f"{r.entries[PARAMS + 'lr']} is not the scheduler's warmup_max_lr, which is the rate that is used.")
    elif f"{PARAMS}lr" in r or (name and not is_auto(r, "optimizer.lr")):
        r.set("optimizer.lr", r[f"{PARAMS}lr"], f"{PARAMS}lr")


def scheduler(r: Recipe) -> None:
    kind = r.choose("scheduler.type", SCHEDULES)
    if not kind:
        return
    r.set("schedule.kind", kind, "scheduler.type")
    steps, shape, total = (SCHEDULER + name for name in ("warmup_num_steps", "warmup_type", "total_num_steps"))
    if not is_auto(r, "schedule.warmup_steps"):
        r.set("schedule.warmup_steps", max(r[steps], 2), steps)
    r.set("schedule.warmup_shape", "linear" if r[shape] == "linear" else "log", shape)
    if r[total] and kind != "constant":
        r.set("train.steps", r[total], total)
    if kind == "cosine":
        for ours, name in (("warmup_from", f"{SCHEDULER}warmup_min_ratio"), ("min_lr", f"{SCHEDULER}cos_min_ratio")):
            r.set(f"schedule.{ours}", lambda config, ratio=r[name]: ratio * config.optimizer.lr, name)
    else:
        for ours in ("warmup_from", "min_lr"):
            r.set(f"schedule.{ours}", r[f"{SCHEDULER}warmup_min_lr"], f"{SCHEDULER}warmup_min_lr")


def derive(r: Recipe) -> None:
    precision(r)
    optimizer(r)
    scheduler(r)
    if not is_auto(r, "optimizer.clip_norm"):
        r.set("optimizer.clip_norm", positive(r["gradient_clipping"]), "gradient_clipping")
    decay = r[f"{PARAMS}weight_decay"]
    if "optimizer.type" in r and not is_auto(r, "optimizer.weight_decay"):
        r.set("optimizer.weight_decay", decay, f"{PARAMS}weight_decay")
    if str(r["optimizer.type"]).lower() == "adam" and not r[f"{PARAMS}adam_w_mode"] and decay:
        r.refuse(f"{PARAMS}adam_w_mode", "It adds the decay to Adam's gradient, and ours is decoupled.")
    if r["wandb.enabled"]:
        r.set("trackers.wandb.project", r["wandb.project"], "wandb.enabled", "wandb.project")


DEEPSPEED = Framework("DeepSpeed", TABLE, derive, states_model=False)
