"""NeMo's YAML for Megatron models. Most of its keys are Megatron's, under other names."""

import re

from jaxlm.config.schema import Config
from jaxlm.importers import table
from jaxlm.importers.frameworks import megatron, megatron_keys
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import Framework, idle, into, only, positive, to

PRECISIONS = {"bf16": "bfloat16", "16": "float16", "32": "float32", "fp16": "float16", "fp32": "float32"}
PRECISIONS |= {f"{name}-{suffix}": kind for name, kind in PRECISIONS.items() for suffix in ("mixed", "true")}
NEURON_PRECISIONS = {"mixed_precision": "bfloat16", "autocast": "bfloat16", "fp32": "float32"}
SCHEDULES = {"CosineAnnealing": "cosine", "WarmupAnnealing": "linear", "WarmupPolicy": "constant"}
DEFAULTS = dict(clip_grad=0, weight_decay=0.0, sgd_momentum=0.0, lr_decay_style="constant", log_interval=50)
DEFAULTS |= dict(eval_iters=1.0, wandb_logging=False)
NAMES = {
    "trainer.max_steps": "train_iters",
    "trainer.gradient_clip_val": "clip_grad",
    "trainer.log_every_n_steps": "log_interval",
    "trainer.val_check_interval": "eval_interval",
    "trainer.limit_val_batches": "eval_iters",
    "trainer.devices": "nproc_per_node",
    "trainer.num_nodes": "nnodes",
    "exp_manager.create_wandb_logger": "wandb_logging",
    "restore_from_path": "pretrained_checkpoint",
    "restore_from_ckpt": "pretrained_checkpoint",
    "resume_from_checkpoint": "load",
    "exp_manager.resume_from_checkpoint": "load",
    "activation": "activation_func",
    "bias": "add_bias_linear",
    "has_bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "scale_positional_embedding": "use_rope_scaling",
    "native_amp_init_scale": "initial_loss_scale",
    "native_amp_growth_interval": "loss_scale_window",
    "activations_checkpoint_granularity": "recompute_granularity",
    "tokenizer.type": "tokenizer_type",
    "tokenizer.model": "tokenizer_model",
    "override_vocab_size": "padded_vocab_size",
    "data_prefix": "data_path",
    "data_prefix.train": "train_data_path",
    "data_prefix.validation": "valid_data_path",
    "mock_dataset": "mock_data",
    "splits_string": "split",
    "masked_lm_prob": "mask_prob",
    "optim.name": "optimizer",
    "optim.lr": "lr",
    "optim.eps": "adam_eps",
    "optim.momentum": "sgd_momentum",
    "optim.weight_decay": "weight_decay",
    "optim.sched.min_lr": "min_lr",
    "num_moe_experts": "num_experts",
    "nsys_profile.enabled": "profile",
    "nsys_profile.start_step": "profile_step_start",
    "nsys_profile.end_step": "profile_step_end",
}


def minutes(time: str) -> float:
    return sum(int(count) * unit for count, unit in zip(time.split(":"), (1440, 60, 1, 1 / 60), strict=True))


OWN = {
    "trainer.precision": to("precision.compute", None, PRECISIONS),
    "precision.type": to("precision.compute", None, NEURON_PRECISIONS, "It is AWS Neuron's."),
    "model_source": only("megatron"),
    "trainer.max_time": to("stop.minutes", None, minutes),
    "trainer.accumulate_grad_batches": only(1, reason="NeMo's Megatron models accumulate by global_batch_size."),
    "trainer.max_epochs precision precision.* fim.*": idle("Another key says whether it applies."),
    "exp_manager.checkpoint_callback_params.save_top_k": to("checkpoint.keep", None, positive, "Ours are the newest."),
    "exp_manager.create_tensorboard_logger": to("trackers.tensorboard"),
    "exp_manager.ema.enable": only(reason="Set optimizer.ema_decay, and waive this."),
    "exp_manager.create_early_stopping_callback": only(reason="Set stop.when, and waive this."),
    "share_embeddings_and_output_weights": to("model.tie_embeddings"),
    "optimizer": to("optimizer.name", "adamw", megatron_keys.OPTIMIZERS | {"adam": "adam"}, "adam has coupled L2."),
    "optim.betas": into("optimizer.beta1 optimizer.beta2", list, [0.9, 0.999]),
    "optim.grad_sync_dtype": to("precision.reduce", "fp32", PRECISIONS),
    "optim.sched.name": to("schedule.kind", None, SCHEDULES),
    "optim.sched.warmup_steps optim.sched.warmup_ratio": into("schedule.warmup_steps", float),
    "optim.sched.constant_steps optim.sched.max_steps": into("schedule.decay_until", int),
    "encoder_seq_length": into("data.seq_len", int),
    "fp8": to("precision.fp8"),
    "tokenizer.library": into("data.tokenizer", str),
    "mcore_gpt transformer_engine do_layer_norm_weight_decay": into("optimizer.decay_vectors", bool),
    "transformer_block_type": only("pre_ln"),
    "pre_process post_process normalize_attention_scores shuffle_documents add_pooler add_lm_head": only(True),
    "ffn_dropout headscale add_fim mcore_customization_config.* drop_layers reset_lr* fine_tuning chat *_ds.*": only(),
    "megatron_amp_O2 mcore_bert megatron_legacy *allreduce* *bucket* gc_interval use_emha fp8_params env_vars.* "
    "optim.dtype optim.capturable optim.lock_timeout trainer.benchmark *with_zero zero_use_* zero1": idle(table.SPEED),
    "skip_warmup index_mapping_dir validation_drop_last no_seqlen_plus_one_input_tokens exchange_indices_* delay_* "
    "pad_samples_to_global_batch_size legacy_dataset data_cache_*": idle(table.LOADING),
    "exp_manager.* convert_to_hf output_dir": idle(table.SAVING),
    "trainer.enable_* trainer.*_val_* *test_batches data_prefix.test *_instrumentation": idle(table.LOGS),
    "run.* name defaults trainer.accelerator trainer.*sampler* neuron_* compiler_* *inflight_requests": idle(
        table.LAUNCH
    ),
}


def rename(key: str) -> str:
    name = re.sub(r"^(model\.|distributed_strategy\.)?(data\.)?", "", key)
    return NAMES.get(name, name.replace("exp_manager.wandb_logger_kwargs.", "wandb_"))


def schedule(r: Recipe) -> None:
    def step_size(config: Config) -> int:
        return config.train.global_batch if config.schedule.unit == "samples" else 1

    total = r["optim.sched.max_steps"] or r["train_iters"]
    constant = r["optim.sched.constant_steps"] or 0
    warmup = 0
    if name := r.first_given("optim.sched.warmup_steps", "optim.sched.warmup_ratio"):
        warmup = int(r[name] * (total if "ratio" in name else 1))
        r.set("schedule.warmup_steps", lambda c: warmup * step_size(c), name)
        if not constant:  # then step s has (s + 1) / (warmup + 1) of the peak
            r.set("schedule.warmup_from", lambda c: c.optimizer.lr / (warmup + 1), name)
    if name := r.first_given("optim.sched.constant_steps", "optim.sched.max_steps"):
        if total - constant <= warmup:
            r.warn("constant_steps leaves no steps for the decay, so the rate falls to min_lr right after the warm-up.")
        r.set("schedule.decay_until", lambda c: max(total - constant, warmup, 1) * step_size(c), name)


def optimizer(r: Recipe) -> None:
    for ours, beta in zip(("beta1", "beta2"), r["optim.betas"], strict=True):
        r.set(f"optimizer.{ours}", beta, "optim.betas")
    if r["optimizer"] == "adamw":
        r.set("optimizer.weight_decay", r.get("weight_decay", 0.01), "weight_decay")
    if r["optimizer"] == "mcore_distributed_optim":  # it makes its own parameter groups
        return
    # NeMo exempts the gains of Apex's norms only, and Megatron Core and Transformer Engine have norms of their own.
    name = r.first_given("do_layer_norm_weight_decay", "mcore_gpt", "transformer_engine")
    if name and (str(r["normalization"]).endswith("1p") or r["layernorm_zero_centered_gamma"]):
        r.warn("NeMo decays these norms' gains towards 1. Here they are not decayed.")
    elif name:
        r.set("optimizer.decay_vectors", True, name)
        has_biases = r["add_bias_linear"] or r["add_qkv_bias"] or r["normalization"].lower() != "rmsnorm"
        if has_biases and name != "do_layer_norm_weight_decay":
            r.set("optimizer.groups", (dict(name="biases", pattern="bias$", decay_multiplier=0.0),), name)


def derive(r: Recipe) -> None:
    if r["tokenizer.library"] == "huggingface" and r["tokenizer_type"] not in (None, "gpt2"):
        r.set("data.tokenizer", r["tokenizer_type"], "tokenizer_type", "tokenizer.library")
    if "fine_tuning" in r:
        r.ignore("It matters only with fine_tuning.", *(name for name in r.notes if "_ds." in name))
    optimizer(r)
    megatron.derive(r)
    schedule(r)
    if "seq_length" not in r and r["encoder_seq_length"]:
        r.set("data.seq_len", r["encoder_seq_length"], "encoder_seq_length")
    elif r["encoder_seq_length"] not in (None, r["seq_length"]):
        r.warn(f"{r.entries['seq_length']} is taken as the length, and {r.entries['encoder_seq_length']} differs.")
    r.set("checkpoint.every", r["eval_interval"] if type(r["eval_interval"]) is int else 1000, "eval_interval")


NEMO = Framework("NeMo", megatron_keys.TABLE | OWN, derive, rename, defaults=DEFAULTS)
