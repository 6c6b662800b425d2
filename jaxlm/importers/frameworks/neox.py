"""GPT-NeoX's YAML. Its files merge into one, and its defaults count wherever they are silent."""

import math

from jaxlm.base.errors import ConfigError
from jaxlm.config.model import uses_init_std
from jaxlm.config.resolve import LENGTH_KEYS
from jaxlm.importers import table
from jaxlm.importers.frameworks import deepspeed
from jaxlm.importers.frameworks.common import blend, starting_weights, vocabulary
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import Framework, idle, into, only, positive, switch, to

INITS = {name: name for name in ("normal", "scaled_normal", "single_residual_scaled_normal", "small_init", "wang_init")}
INITS |= {name: name for name in ("xavier_uniform", "xavier_normal", "orthogonal", "scaled_orthogonal")}
NORMS = {"layernorm": "layer", "rmsnorm": "rms", "non_parametric_layernorm": "nonparametric"}
NORMS |= {"te_layernorm": "layer", "te_rmsnorm": "rms"}
PLAIN = {"gelu": "gelu", "relu": "relu", "swish": "silu", "silu": "silu"}
GATED = {"geglu": "gelu", "reglu": "relu", "swiglu": "silu"}
POSITIONS = {"learned": "learned", "rotary": "rope", "sinusoidal": "absolute", "alibi": "alibi", "none": "none"}
DECAYS = {"cosine": "cosine", "linear": "linear_floored", "constant": "constant"}
OF_OTHERS = "It matters only to a feature that another key turns on, and that jaxlm lacks."
ROUTERS = "NeoX's default router is Sinkhorn's. jaxlm has top-k routing."
NOT_TRANSFORMERS = ("mamba", "rwkv", "gmlp", "amlp")

TABLE = deepspeed.ENGINE | {
    "num_layers": to("model.layers"),
    "hidden_size": to("model.width"),
    "num_attention_heads": to("model.heads"),
    "num_kv_heads": to("model.kv_heads"),
    "seq_length": to("data.seq_len"),
    "max_position_embeddings": to("model.max_positions"),
    "intermediate_size": into("model.mlp_width", int, remark="A gated MLP gets a third of it."),
    "expansion_factor": into("model.mlp_width", float, 4),
    "mlp_multiple_of": into("model.mlp_width", int, 1),
    "mlp_type": into("model.gated_mlp", str, "regular", "Older versions have it. llama takes intermediate_size whole."),
    "activation": into("model.activation model.gated_mlp", str, "gelu"),
    "norm": to("model.norm", "layernorm", NORMS),
    "layernorm_epsilon": into("model.norm_eps", float, 1e-5),
    "rms_norm_epsilon": into("model.norm_eps", float, 1e-8),
    "pos_emb": to("model.positions", "learned", POSITIONS),
    "rotary_pct": to("model.rotary_fraction"),
    "rotary_emb_base": to("model.rope_theta", 10_000),
    "sliding_window_width": to("model.sliding_window", None, lambda width: width + 1, "Ours counts the token itself."),
    "no_weight_tying": to("model.tie_embeddings", False, {True: False, False: True}),
    "gpt_j_residual": to("model.parallel_residual"),
    "use_bias_in_attn_linear": to("model.qkv_bias model.attention_out_bias", True),
    "use_bias_in_mlp": into("model.mlp_bias", bool, True),
    "attention_config": into("", list),
    "init_method": to("model.init", "normal", INITS),
    "output_layer_init_method": to("model.output_init", "scaled_normal", INITS),
    "init_method_std": into("model.init_std", float, 0.02),
    "attention_dropout": to("model.attention_dropout", None, positive),
    "hidden_dropout": to("model.embedding_dropout model.residual_dropout", None, positive),
    "z_loss": idle("NeoX applies it only to reward models. For a z-loss, set model.z_loss."),
    "moe_num_experts num_experts": to("model.moe.experts", None, lambda count: count if count > 1 else None),
    "moe_top_k": to("model.moe.top_k", 1),
    "moe_expert_interval expert_interval": only(1, reason="NeoX counts them from the first layer.", under="model.moe"),
    "moe_router_type": only("topk", reason=ROUTERS, under="model.moe", default="sinkhorn"),
    "moe_type": only("megablocks", reason="DeepSpeed's layers keep a dense MLP beside the experts.", under="model.moe"),
    "moe_token_dropping moe_use_residual moe_jitter_eps moe_glu": only(under="model.moe"),
    "moe_expert_parallel_size": to("mesh.expert"),
    "padded_vocab_size": into("model.vocab_size", int),
    "make_vocab_size_divisible_by": into("model.vocab_size", int, 128),
    "tokenizer_type": into("data.tokenizer", str, "GPT2BPETokenizer"),
    "vocab_file": into("data.tokenizer", str),
    "merge_file": idle("The tokenizer's own merges are used."),
    "data_path": into("data.train", str),
    "train_data_paths train_data_weights": into("data.mixture", list),
    "valid_data_paths": into("data.eval_sets", list),
    "valid_data_weights": idle("Each held-out set is scored by itself."),
    "test_*data_paths test_data_weights": idle("A run reads no test set. Score one with jaxlm eval."),
    "split": into("data.split", str, "969,30,1"),
    "eod_mask_loss": to("data.mask_eod_loss"),
    "seed": to("train.seed", 1234),
    "weight_decay": to("optimizer.weight_decay", 0.1),
    "gradient_clipping": to("optimizer.clip_norm", 1.0, positive),
    "optimizer.params.weight_decay": idle("NeoX gives the optimizer its own weight_decay."),
    "min_lr decay_lr_to": into("schedule.min_lr", float, 0.0, "decay_lr_to, a share of the peak, is Llemma's."),
    "lr_decay_style": to("schedule.kind", "linear", DECAYS),
    "lr_decay_iters": into("schedule.decay_until", int),
    "lr_decay_fraction": into("schedule.decay_until", float),
    "warmup": into("schedule.warmup_steps", float, 0.01),
    "warmup_iters": into("schedule.warmup_steps", int, remark="It is Llemma's."),
    "train_iters": to("train.steps"),
    "train_epochs": to("train.epochs"),
    "override_lr_scheduler": switch("resume.schedule", "new"),
    "use_checkpoint_lr_scheduler": switch("resume.schedule", "stored"),
    "precision": into("precision.compute", str),
    "model_parallel_size": into("mesh.tensor", int, 1),
    "pipe_parallel_size": to("mesh.pipeline", None, lambda size: max(size, 1)),
    "sequence_parallel": to("mesh.sequence_parallel"),
    "global_num_gpus world_size": to("batch.devices"),
    "num_gpus num_nodes": into("batch.devices", int),
    "checkpoint_activations": to("train.remat", False, {True: "full", False: "none"}),
    "checkpoint_num_layers": to("train.remat_layers"),
    "checkpoint_in_cpu": to("train.offload_activations"),
    "checkpoint_factor save_interval": to("checkpoint.every"),
    "checkpoint_scale": only("linear", reason="Name such steps in checkpoint.extra_steps.", blocks=False),
    "extra_save_iters": to("checkpoint.extra_steps"),
    "keep_last_n_checkpoints": into("checkpoint.keep", int),
    "s3_path": to("checkpoint.mirror"),
    "load": into("train.init_from", str),
    "finetune": into("train.init_from", bool),
    "eval_interval": into("eval.every", int, 1000),
    "eval_iters": into("eval.batches eval.every", int, 100, "0 means no evaluation."),
    "exit_interval": to("stop.every", None, positive),
    "log_interval": to("train.log_every", 100),
    "log_param_norm": to("stats.weights"),
    "log_grad_norm": to("stats.gradients"),
    "log_optimizer_states": to("stats.optimizer"),
    "log_grad_pct_zeros": to("stats.zeros"),
    "use_wandb": into("trackers.wandb.project", bool),
    "wandb_project": into("trackers.wandb.project", str, "neox"),
    "wandb_team": to("trackers.wandb.entity"),
    "wandb_run_name": to("trackers.wandb.name"),
    "wandb_group": to("trackers.wandb.group"),
    "profile": into("trace.start", bool),
    "profile_step_start": into("trace.start", int, 10),
    "profile_step_stop": into("trace.steps", int, 12),
    "save log_dir tensorboard_dir": idle("All of a run goes in its --workdir."),
    "use_bias_in_norms hysteresis loss_scale loss_scale_window min_scale short_seq_prob autotuning_config.* "
    "attention_type wandb.*": idle(deepspeed.UNREAD),
    "gas clip_grad lr optimizer_type batch_size zero_stage zero_reduce_* zero_contiguous_gradients is_pipe_parallel "
    "zero_allgather_bucket_size dynamic_loss_scale config_files.* do_train do_valid do_test iteration rank local_rank "
    "save_iters user_script": idle("NeoX works it out from other keys, whatever it says."),
    "use_qk_layernorm": only(reason="NeoX's has a gain for each head. model.attention_norms has one for all."),
    "use_mup": only(reason="NeoX's muP reads a file of base shapes. Set model.mup."),
    "gpt_j_tied num_unique_layers opt_pos_emb_offset soft_prompt_tuning.* sparsity_config.* use_bnb_optimizer "
    "weight_by_num_documents *label_data_paths te_fp8_mha curriculum_seqlen coord_check save_base_shapes": only(),
    "te_fp8_* mup_* base_shapes_file mamba_* gmlp_attn_dim dim_att head_size ffn_dim rpe_* scalenorm_epsilon dpo_* "
    "kto_* kl_* *reinforce* online_dataserver_* pos_*_paths neg_*_paths *_reward_data_paths param_sharing_style "
    "weighted_sampler_alpha moe_loss_coeff moe_*capacity* create_moe_param_group": idle(OF_OTHERS),
    "attention_head_type": only("multihead"),
    "rotary_interleaved reset_attention_mask reset_position_ids apply_residual_connection_post_layernorm": only(),
    "pack_impl": only("packed"),
    "dataset_impl": only("gpt2"),
    "train_impl": only("normal"),
    "*_lm_cross_entropy attention_softmax_in_fp32 apply_query_key_layer_scaling moe_lbl_in_fp32": idle(table.PRECISE),
    "bias_gelu_fusion": idle("It is a fusion. NeoX's has the tanh form, which model.activation gelu_tanh gives."),
    "output_layer_parallelism *_fusion use_flashattn_swiglu partition_activations onnx_safe synchronize_each_layer "
    "*_checkpointing pipe_partition_method use_cpu_initialization te_* rotary_save_freqs_buffer "
    "enable_expert_tensor_parallelism use_tutel fused_kernels_build_path": idle(table.SPEED),
    "data_impl mmap_warmup num_workers use_shared_fs allow_chopped": idle(table.LOADING),
    "checkpoint_validation_with_forward_pass no_save_* no_load_optim no_load_rng s3_*": idle(table.SAVING),
    "steps_per_print wandb_* use_comet comet_* *gradient_noise_scale* memory_profiling* profile_backward "
    "peak_theoretical_tflops char_level_ppl git_hash": idle(table.LOGS),
    "distributed_backend hostfile include exclude launcher master_* deepspeed deepspeed_mpi deepspeed_slurm "
    "deepscale* no_ssh_check force_multi *comment account lazy_mpu_init adlr_* autotuning_run detect_nvlink_pairs "
    "serve_model_weights weight_server_port ssh_port": idle(table.LAUNCH),
    "text_gen_type temperature top_p top_k maximum_tokens num_samples recompute sample_*_file prompt_end "
    "return_logits eval_tasks eval_results_prefix precompute_model_name": idle(table.INFERENCE),
}


def blocks(r: Recipe) -> None:
    kinds = {kind for each, _ in r["attention_config"] or () for kind in each}
    for other in NOT_TRANSFORMERS:
        if other in kinds:
            raise ConfigError(f"{r.last} makes a {other} model, which is not a transformer. jaxlm cannot train it.")
    if kinds - {"global", "flash"}:
        r.refuse("attention_config", "jaxlm has global and flash, and no sparse attention.")
    else:
        r.ignore("global and flash are the same attention.", "attention_config")
    eps = "rms_norm_epsilon" if "rmsnorm" in str(r["norm"]) else "layernorm_epsilon"
    r.set("model.norm_eps", r[eps], eps)
    if any(uses_init_std(str(r[name])) for name in ("init_method", "output_layer_init_method")):
        r.set("model.init_std", r["init_method_std"], "init_method_std")
    if r["init_method"] == r["output_layer_init_method"] and "model.output_init" in r.account.values:
        r.account.values["model.output_init"] = None
    r.set("model.moe.aux_weight", 0.0)
    r.set("model.moe.normalize", False)


def mlp(r: Recipe) -> None:
    """Of a gated activation's size, a third is the width. The older `mlp_type` states the width itself."""
    is_older = r.choose("mlp_type", {"regular": False, "llama": True, "gated": True})
    is_gated = bool(is_older or r["activation"] in GATED)
    is_llama = r["mlp_type"] == "llama"
    r.set("model.activation", r.choose("activation", PLAIN | GATED) or "gelu", "activation")
    r.set("model.gated_mlp", is_gated, "activation", "mlp_type")
    r.set("model.mlp_bias", r["use_bias_in_mlp"] and not is_llama, "mlp_type" if is_llama else "use_bias_in_mlp")
    stated = r["intermediate_size"]
    factor = 8 / 3 if is_older else r["expansion_factor"]
    multiple = r.get("mlp_multiple_of", 256 if is_older and not stated else 1)

    def mlp_width_for(width: int) -> int:
        size = stated or int(factor * width)
        return math.ceil((size // 3 if is_gated and not is_older else size) / multiple) * multiple

    names = ["intermediate_size" if stated else "expansion_factor", "mlp_multiple_of"]
    if is_gated or any(name in r for name in names):
        mlp_width_for(1)  # a bad value fails here, where its key is known
        r.set("model.mlp_width", lambda config: mlp_width_for(config.model.width), *names)
    width = r["hidden_size"]
    if is_gated and not is_older and isinstance(width, int) and mlp_width_for(width) < 1.5 * width:
        size = r.entries["intermediate_size"] if stated else f"{factor} x hidden_size"
        advice = "If that key was meant as the true width" if stated else "For another width"
        r.warn(
            f"NeoX builds a gated MLP a third of {size} wide: {mlp_width_for(width):,}. "
            f"{advice}, add --config.model.mlp_width={stated or 'N'}."
        )


def schedule(r: Recipe) -> None:
    steps = r["train_iters"]
    end = r["lr_decay_iters"] or (int(steps * r["lr_decay_fraction"]) if r["lr_decay_fraction"] and steps else steps)
    if end == steps and any(f"train.{key}" in r.flags for key in LENGTH_KEYS):  # the warm-up is a share of that length
        end = None
    if end:
        name = "lr_decay_iters" if "lr_decay_iters" in r else "lr_decay_fraction"
        r.set("schedule.decay_until", None if end == steps else end, name)
    if "warmup_iters" in r:
        r.set("schedule.warmup_steps", r["warmup_iters"], "warmup_iters")
    elif end:
        r.set("schedule.warmup_steps", round(r["warmup"] * end), "warmup")
    else:
        r.set("schedule.warmup_share", r["warmup"], "warmup")
    r.set("schedule.min_lr", max(r["min_lr"], r["decay_lr_to"] * r["optimizer.params.lr"]), "min_lr", "decay_lr_to")
    if "scheduler.type" in r:
        r.refuse("scheduler.type", "NeoX has a schedule of its own beside this one. Import the two apart.")


def data_and_run(r: Recipe) -> None:
    vocabulary(r, r["tokenizer_type"], "vocab_file", "model_parallel_size")
    if r["train_data_paths"]:
        blend(r, r["train_data_paths"], r["train_data_weights"], "train_data_paths", "train_data_weights")
    else:
        r.set("data.split", r["split"].replace(" ", ""), "split")
    if r["data_path"]:
        r.set("data.train", r["data_path"], "data_path")
    if r["valid_data_paths"]:
        blend(r, r["valid_data_paths"], None, "valid_data_paths", held_out=True)
    if r["finetune"] and r["load"]:
        starting_weights(r, "load", "finetune")
    elif r["finetune"]:
        r.warn("finetune is set, and load is not. Name the weights to start from in train.init_from.")
    else:
        r.ignore("A run resumes from its --workdir.", "load")
    if r["checkpoint_scale"] == "log":
        r.account.drop("checkpoint.every", "It is the base of a logarithmic scale.")
    if r["eval_iters"] > 0:
        r.set("eval.every", r["eval_interval"], "eval_interval")
        r.set("eval.batches", r["eval_iters"], "eval_iters")
    else:
        r.set("eval.every", 0, "eval_iters")
    r.set("checkpoint.keep", r["keep_last_n_checkpoints"], "keep_last_n_checkpoints")
    r.set("mesh.tensor", r["model_parallel_size"], "model_parallel_size")
    if (r["num_gpus"] or 0) > 0 and (r["num_nodes"] or 0) > 0:
        r.set("batch.devices", r["num_gpus"] * r["num_nodes"], "num_gpus", "num_nodes")
    if r["use_wandb"]:
        r.set("trackers.wandb.project", r["wandb_project"], "use_wandb", "wandb_project")
    if r["profile"]:
        r.set("trace.start", max(r["profile_step_start"], 1), "profile", "profile_step_start")
        r.set("trace.steps", max(r["profile_step_stop"] - r["profile_step_start"], 1), "profile_step_stop")


def derive(r: Recipe) -> None:
    blocks(r)
    mlp(r)
    deepspeed.precision(r, "precision")
    if "precision" in r:
        r.ignore("precision says the same.", "fp16.enabled", "fp16.type", "bf16.enabled")
    deepspeed.optimizer(r)
    schedule(r)
    data_and_run(r)


def rename(key: str) -> str:
    return key.removeprefix("deepspeed_extra_args.")


NEOX = Framework("GPT-NeoX", TABLE, derive, rename, defaults={"optimizer.type": "Adam"})
