"""DeepSpeed's JSON: the optimizer, its schedule, the precision and ZeRO. It names no model."""

from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import LAUNCH, LOADING, LOGS, PRECISE, SAVING, SPEED, Framework, idle, into, only, to

PARAMS = "optimizer.params."
SCHEDULER = "scheduler.params."
ZERO = "zero_optimization."
OPTIMIZERS = dict.fromkeys(("Adam", "AdamW", "FusedAdam", "cpu_adam", "cpu_torch_adam"), "adamw")
OPTIMIZERS |= {"Lamb": "lamb", "SGD": "sgd", "Muon": "muon"}
MUON = {"muon.scale": "shape_scaling", "muon.factor": 1.0, "muon.matrices": "with_routers", "decay_vectors": True}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "bfp16": "bfloat16"}
TYPES |= {name: name for name in ("bfloat16", "float16")}
SWITCHES = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled")
UNREAD = "The framework does not read it."
WITH_ENABLED = "It matters only with its section's `enabled`."
STAYS = "Parameters stay on the device. That changes the memory, and not the result."
SECTIONS_OFF = "amp progressive_layer_drop curriculum_learning data_efficiency elasticity eigenvalue quantize_training"
# DeepSpeed passes over a key that it does not know. One with these words may be a slip, or be read by the script.
NOT_OF_TRAINING = (
    r"^(?!.*(optimizer\.|sched|fp16|bf16|grad|clip|norm|batch|lr|learning|decay|warmup|epoch|step|dropout|seed))"
)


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
    f"{PARAMS}adam_w_mode": into("optimizer.name", bool, True),
    f"{PARAMS}amsgrad": to("optimizer.amsgrad"),
    f"{PARAMS}bias_correction": to("optimizer.bias_correction"),
    under(PARAMS, "max_coeff min_coeff"): only(reason="Our LAMB does not bound its trust ratio."),
    under(PARAMS, "freeze_step var_freeze_step"): only(reason="It belongs to an optimizer with compressed moments."),
    under(PARAMS, "nesterov dampening maximize eps_inside_sqrt"): only(),
    f"{PARAMS}max_grad_norm": into("optimizer.clip_norm", float, remark="Early versions took it."),
    f"{PARAMS}torch_adam": into("optimizer.weight_decay", bool, remark="PyTorch's AdamW decays by 0.01 by default."),
    under(PARAMS, "fused foreach cuda_aware comm_backend_name set_grad_none ns_method"): idle(SPEED),
    "scheduler.type": into("schedule.kind", str),
    f"{SCHEDULER}warmup_max_lr": into("optimizer.lr", float, remark="WarmupDecayLR's default is 0.001."),
    f"{SCHEDULER}warmup_min_lr": into("schedule.warmup_from schedule.min_lr", float, 0.0),
    f"{SCHEDULER}warmup_num_steps": into("schedule.warmup_steps", int, 1000),
    f"{SCHEDULER}warmup_type": into("schedule.warmup_shape", str, "log"),
    f"{SCHEDULER}total_num_steps": into("train.steps", int),
    f"{SCHEDULER}warmup_min_ratio": into("schedule.warmup_from", float, 0.0),
    f"{SCHEDULER}cos_min_ratio": into("schedule.min_lr", float, 1e-4, "DeepSpeed's cosine is a step ahead of ours."),
    f"{SCHEDULER}last_batch_iteration": only(-1),
    "fp16.enabled bf16.enabled bfloat16.enabled torch_autocast.enabled": into("precision.compute", bool),
    "fp16.type": into("precision.compute", str, "fp16", "It is DeeperSpeed's, under NeoX 1."),
    "torch_autocast.dtype": into("precision.compute", str, "float16"),
    "fp16.loss_scale": into("precision.loss_scale.initial precision.loss_scale.window", float, 0),
    "fp16.initial_scale_power": into("precision.loss_scale.initial", int, 16),
    "fp16.loss_scale_window": into("precision.loss_scale.window", int, 1000),
    "fp16.hysteresis": into("precision.loss_scale.hysteresis", int, 2),
    "fp16.min_loss_scale": into("precision.loss_scale.floor", float, 1),
    "fp16.consecutive_hysteresis": only(under="precision.loss_scale"),
    "fp16.fp16 fp16.opt_level bf16.*scale* bf16.hysteresis": idle(UNREAD),
    "fp16.auto_cast fp16.*master_weights_and_grads bf16.* bfloat16.* data_types.* torch_autocast.* "
    "seq_parallel_communication_data_type optimizer.params.fp32_optimizer_states": idle(PRECISE),
    "fp32_allreduce": into("precision.reduce", bool),
    "communication_data_type": into("precision.reduce", str),
    f"{ZERO}stage": to("mesh.zero", 0),
    f"{ZERO}offload_optimizer.device": to("train.offload_optimizer", None, {"cpu": True, "nvme": True, "none": False}),
    f"{ZERO}cpu_offload": to("train.offload_optimizer"),
    under(ZERO, "offload_param.device cpu_offload_params"): only("none", False, reason=STAYS, blocks=False),
    under(ZERO, "zero_hpz_partition_size mics_shard_size"): only(1, -1, reason="Set mesh.zero_group.", blocks=False),
    under(ZERO, "zero_quantized_* zenflow.*"): only(),
    "gradient_allreduce_op": only("mean"),
    f"{ZERO}*_on_model_save {ZERO}elastic_checkpoint checkpoint.* nebula.* datastates.*": idle(SAVING),
    f"{ZERO}* prescale_gradients gradient_predivide_factor sparse_gradients zero_allow_untested_optimizer "
    "disable_allgather zero_force_ds_cpu_optimizer aio.* compile.* pipeline.* activation_checkpointing.* "
    "optimizer.legacy_fusion graph_harvesting tensor_parallel.* expert_parallel.* use_data_before_expert_*": idle(
        SPEED
    ),
    "wall_clock_breakdown memory_breakdown dump_state flops_profiler.* comms_logger.* csv_monitor.* comet.* timers.* "
    "log_level tensorboard.*": idle(LOGS),
    "tensorboard.enabled": to("trackers.tensorboard"),
    "dataloader_drop_last": idle(LOADING),
    "autotuning.* hybrid_engine.* weight_quantization.* managed_gradient_accumulation": idle(LAUNCH),
    "sparse_attention.*": only(reason="jaxlm has no block-sparse attention."),
    under("compression_training.", "*.shared_parameters.enabled layer_reduction.enabled"): only(),
    " ".join(f"{name}.enabled" for name in SECTIONS_OFF.split()): only(),
    "compression_training.* " + " ".join(f"{name}.*" for name in SECTIONS_OFF.split()): idle(WITH_ENABLED),
}
TABLE = ENGINE | {
    "gradient_clipping": to(
        "optimizer.clip_norm", 1.0, lambda norm: max(norm, 0) or None, "Until June 2026 the default was 0."
    ),
    f"{PARAMS}weight_decay": into("optimizer.weight_decay", float, 0.0),
    "steps_per_print": to("train.log_every", None, lambda steps: 10**9 if steps in ("inf", "Infinity") else steps),
    "tensor_parallel.autotp_size tensor_parallel.tp.tp_size": to("mesh.tensor", None, lambda size: size or 1),
    "sequence_parallel_size": to("mesh.context"),
    "wandb.enabled": into("trackers.wandb.project", bool),
    "wandb.project": into("trackers.wandb.project", str, "deepspeed"),
    "wandb.team": to("trackers.wandb.entity"),
    "wandb.group": to("trackers.wandb.group"),
}


def precision(r: Recipe, key: str, is_on: bool = True) -> None:
    """`key` names a type, as the sections' switches do."""
    if r["fp16.enabled"]:
        r.set("precision.compute", TYPES[r["fp16.type"]], "fp16.enabled", "fp16.type")
    if name := r.first_given("bf16.enabled", "bfloat16.enabled"):
        r.set("precision.compute", "bfloat16", name)
    if is_on and (kind := r.choose(key, TYPES)):
        r.set("precision.compute", kind, key)
    if "precision.compute" not in r.account.values and not r.is_auto("precision.compute"):
        r.set("precision.compute", "float32", *SWITCHES)
    static = r["fp16.loss_scale"]
    names = ["fp16.loss_scale"] if static else ["fp16.initial_scale_power", "fp16.loss_scale"]
    r.set("precision.loss_scale.initial", static or 2.0 ** r["fp16.initial_scale_power"], *names)
    if static:
        r.set("precision.loss_scale.window", 0, "fp16.loss_scale")
    else:
        r.set("precision.loss_scale.window", r["fp16.loss_scale_window"], "fp16.loss_scale_window")
        r.set("precision.loss_scale.hysteresis", r["fp16.hysteresis"], "fp16.hysteresis")
        r.set("precision.loss_scale.floor", r["fp16.min_loss_scale"] or 1e-30, "fp16.min_loss_scale")  # ours is above 0
    if kind := r.choose("communication_data_type", TYPES):
        r.set("precision.reduce", kind, "communication_data_type")
    elif r["fp32_allreduce"]:
        r.set("precision.reduce", "float32", "fp32_allreduce")


def optimizer(r: Recipe) -> None:
    name = r.choose("optimizer.type", OPTIMIZERS)
    if str(r["optimizer.type"]).lower() == "adam" and not r[f"{PARAMS}adam_w_mode"]:
        r.set("optimizer.name", "adam", "optimizer.type", f"{PARAMS}adam_w_mode")
    elif name:
        r.set("optimizer.name", name, "optimizer.type")
    if r[f"{PARAMS}max_grad_norm"]:
        r.set("optimizer.clip_norm", r[f"{PARAMS}max_grad_norm"], f"{PARAMS}max_grad_norm")
    if name == "lamb":
        r.warn("DeepSpeed's LAMB bounds the trust ratio, and applies it to biases too. Ours does neither.")
    is_muon = name == "muon"  # its Adam has other defaults than DeepSpeed's Adam
    for ours, value in MUON.items() if is_muon else ():
        r.set(f"optimizer.{ours}", value, "optimizer.type")
    if name or f"{PARAMS}betas" in r:
        betas = r.get(f"{PARAMS}betas", (0.9, 0.95 if is_muon else 0.999))
        for ours, beta in zip(("beta1", "beta2"), betas, strict=True):
            r.set(f"optimizer.{ours}", beta, f"{PARAMS}betas")
    if name or f"{PARAMS}eps" in r:
        r.set("optimizer.eps", r.get(f"{PARAMS}eps", 1e-10 if is_muon else 1e-8), f"{PARAMS}eps")
    rates = [("lr", "muon_lr", 0.02), ("adam_lr", "adam_lr", 3e-4)] if is_muon else [("lr", "lr", 1e-3)]
    for ours, own, default in rates:
        learning_rate(r, f"optimizer.{ours}", PARAMS + own, default)


def learning_rate(r: Recipe, ours: str, own: str, default: float) -> None:
    """The scheduler's peak takes the place of the optimizer's rate, and WarmupDecayLR always has one."""
    peak = f"{SCHEDULER}warmup_max_lr"
    key = own if own in r else f"{PARAMS}lr"
    is_auto = r.is_auto("optimizer.lr")
    if peak in r or (str(r["scheduler.type"]).lower() == "warmupdecaylr" and not is_auto):
        rate = r.get(peak, 1e-3)
        r.set(ours, rate, peak)
        r.ignore("The scheduler's warmup_max_lr takes its place.", key)
        if r.get(key, rate) != rate:
            r.warn(f"{r.entries[key]} is not the scheduler's warmup_max_lr ({rate}), which is the rate that is used.")
    elif key in r or (r["optimizer.type"] and not is_auto):
        r.set(ours, r.get(key, default), key)


def scheduler(r: Recipe) -> None:
    kind = r.choose("scheduler.type", SCHEDULES)
    if not kind:
        return
    r.set("schedule.kind", kind, "scheduler.type")
    steps, shape, total = (SCHEDULER + name for name in ("warmup_num_steps", "warmup_type", "total_num_steps"))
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
    precision(r, "torch_autocast.dtype", r["torch_autocast.enabled"])
    optimizer(r)
    scheduler(r)
    decay = f"{PARAMS}weight_decay"
    is_torch = r[f"{PARAMS}torch_adam"] and r.account.values.get("optimizer.name") == "adamw"
    if "optimizer.type" in r or decay in r:
        r.set("optimizer.weight_decay", r.get(decay, 0.01 if is_torch else 0.0), decay)
    if r["wandb.enabled"]:
        r.set("trackers.wandb.project", r["wandb.project"], "wandb.enabled", "wandb.project")


DEEPSPEED = Framework("DeepSpeed", TABLE, derive, states_model=False, harmless=NOT_OF_TRAINING)
