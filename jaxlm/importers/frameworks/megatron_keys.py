"""Megatron's options: those of Megatron-LM, and those that its fork with Hydra sections adds."""

from jaxlm.importers.table import (
    INFERENCE,
    LAUNCH,
    LOADING,
    LOGS,
    PRECISE,
    SAVING,
    SPEED,
    idle,
    into,
    only,
    positive,
    text,
    to,
)

OURS = "Our reading: docs/recipes.md has it."
POSITIONS = {
    name: name for name in ("learned", "absolute", "rope", "alibi", "relative_one_q", "relative_one_q_no_proj", "none")
}
NORMS = {"layernorm": "layer", "layernorm1p": "layer", "rmsnorm": "rms"}
STYLES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "WSD": "wsd",
    "inverse-square-root": "inverse_sqrt",
}
ADAMS = ("adam", "adamw", "fused_adam", "distributed_adam", "distributed_fused_adam", "mcore_distributed_optim")
UNKNOWN = "Too little is public of what it does."
TWO_STACKS = "jaxlm has no encoder-decoder model."

MODEL = {
    "num_layers encoder_num_layers": to("model.layers"),
    "hidden_size": to("model.width"),
    "num_attention_heads": to("model.heads"),
    "kv_channels": to("model.head_dim"),
    "ffn_hidden_size": into("model.mlp_width", int),
    "ffn_hidden_size_multiplier": into("model.mlp_width", float),
    "num_query_groups": into("model.kv_heads", int),
    "group_query_attention": into("model.kv_heads", bool),
    "attention_type": into("model.kv_heads", str),
    "max_position_embeddings": to("model.max_positions"),
    "position_embedding_type": to("model.positions", "learned_absolute", POSITIONS | {"learned_absolute": "learned"}),
    "use_rotary_position_embeddings": into("model.positions", bool),
    "add_position_embedding no_position_embedding": idle("position_embedding_type says what positions there are."),
    "rotary_percent": to("model.rotary_fraction"),
    "rotary_base": to("model.rope_theta", 10_000),
    "use_rope_scaling": into("model.rope_scaling.factor", bool),
    "rope_scaling_factor": into("model.rope_scaling.factor", float, 8.0),
    "window_size": to(
        "model.sliding_window",
        None,
        lambda size: int(size[0] if isinstance(size, list) else str(size).split(",")[0]) + 1,
    ),
    "normalization": to("model.norm", "layernorm", NORMS),
    "layernorm_epsilon": to("model.norm_eps", 1e-5),
    "layernorm_zero_centered_gamma apply_layernorm_1p": idle("It stores each gain less 1, and gains are not decayed."),
    "use_extra_norm": to("model.branch_norm", remark=OURS),
    "attn_norm_pattern": to("model.attention_norms", None, text, OURS),
    "qk_layernorm": to("model.attention_norms", None, lambda on: "QK" if on else None),
    "attn_pattern": to("model.attention_pattern", remark=OURS),
    "apply_residual_connection_post_layernorm": to("model.residual_after_norm"),
    "fp32_residual_connection": to("model.fp32_residual"),
    "swiglu use_geglu squared_relu openai_gelu gated_linear_unit": into("model.activation model.gated_mlp", bool),
    "activation_func": into("model.activation model.gated_mlp", str),
    "add_bias_linear": into("model.mlp_bias model.attention_out_bias model.qkv_bias", bool, True),
    "disable_bias_linear": into("model.mlp_bias model.attention_out_bias model.qkv_bias", bool),
    "add_qkv_bias qkv_bias": into("model.qkv_bias", bool),
    "untie_embeddings_and_output_weights": to("model.tie_embeddings", False, {True: False, False: True}),
    "vocab_size": into("model.vocab_size", int),
    "padded_vocab_size": to("model.vocab_size"),
    "make_vocab_size_divisible_by": into("model.vocab_size", int, 128),
    "init_method_std": into("model.init_std", float, 0.02),
    "init_method_xavier_uniform": into("model.init", bool),
    "use_scaled_init_method": into("model.output_init", bool, True),
    "mup": into("model.mup.base_width", bool),
    "mup_base_hidden_size mup_base_head_size": into("model.mup", int),
    "mup_base_ffn_multiple": into("model.mup.base_mlp_width", float, 4),
    "attention_dropout": to("model.attention_dropout", 0.1, positive),
    "hidden_dropout": to("model.embedding_dropout model.residual_dropout", 0.1, positive),
    "num_experts": to("model.moe.experts", None, positive),
    "moe_router_topk": to("model.moe.top_k", 2),
    "moe_layer_freq": only(1, reason="Megatron counts sparse layers from the first.", under="model.moe"),
    "moe_every_n_layers": to("model.moe.every"),
    "moe_capacity_factor": to("model.moe.capacity_factor"),
    "moe_overflow_algo": to("model.moe.overflow", remark=OURS),
    "moe_token_drop_policy": to("model.moe.overflow", None, {"probs": "priority", "position": "causal"}),
    "moe_reserved_expert": to("model.moe.reserved_expert", remark=OURS),
    "moe_aux_loss_coeff": to("model.moe.aux_weight", 0.0, remark="Our reading: it is taken for each sequence."),
    "moe_router_pre_softmax": to("model.moe.normalize", None, {True: False, False: True}),
    "moe_router_load_balancing_type": only("aux_loss", "seq_aux_loss", under="model.moe"),
    "moe_router_score_function": only("softmax", under="model.moe"),
    "moe_z_loss_coeff moe_input_jitter_eps moe_token_dropping moe_router_group_topk moe_router_num_groups "
    "moe_shared_expert_intermediate_size moe_router_enable_expert_bias moe_ffn_hidden_size "
    "moe_router_topk_scaling_factor": only(under="model.moe"),
    "rotary_interleaved": idle("It orders a head's dimensions differently, which trains the same model."),
    "simple_decay wd_improved": only(reason=UNKNOWN),
    "decoder_num_layers decoder_seq_length pipeline_model_parallel_split_rank": only(reason=TWO_STACKS),
    "ict_head_size": only(reason="It belongs to REALM."),
    "hybrid_override_pattern hybrid_attention_ratio": only(reason="A model with Mamba's layers is not a transformer."),
    "rotary_seq_len_interpolation_factor spec init_method output_layer_init_method multi_latent_attention "
    "mtp_num_layers vocab_extra_ids "
    "data_parallel_random_init danger_override_expert_parallel_optimizer skip_train": only(),
    "perform_initialization": only(True),
    "script": into("objective", str),
    "num_key_value_heads": to("model.kv_heads"),
}
ENCODERS = {
    "bert_binary_head": into("model.next_sentence", bool, True),
    "bert_no_binary_head": into("model.next_sentence", bool),
    "mask_prob": to("data.masking.rate"),
    "short_seq_prob": to("data.masking.short_rate", 0.1),
    "retriever_seq_length": into("data.seq_len", int),
    "biencoder_projection_dim": to("model.retriever.projection"),
    "biencoder_shared_query_context_model": to("model.retriever.shared"),
    "retriever_score_scaling": to("model.retriever.scale_scores"),
    "retriever_report_topk_accuracies": to("eval.top_k", None, lambda ranks: ranks or (1, 5, 20)),
    "query_in_block_prob": to("data.cloze.query_in_block"),
    "use_one_sent_docs": to("data.cloze.single_sentences", False),
    "titles_data_path": to("data.cloze.titles"),
    "ict_load bert_load": into("train.init_from", str),
    "evidence_data_path block_data_path embedding_path indexer_batch_size indexer_log_interval sample_rate": idle(
        "It belongs to jaxlm index, which has flags for it."
    ),
    "num_classes": to("model.image.classes"),
    "img_h": to("model.image.height"),
    "img_w": to("model.image.width"),
    "num_channels": to("model.image.channels"),
    "patch_dim": to("model.image.patch"),
    "classes_fraction": to("data.images.class_fraction"),
    "data_per_class_fraction": to("data.images.data_fraction"),
}
OPTIMIZER = {
    "optimizer": to("optimizer.name", "adam", dict.fromkeys(ADAMS, "adamw") | {"sgd": "sgd", "muon": "muon"}),
    "lr": to("optimizer.lr"),
    "min_lr": to("schedule.min_lr", 0.0),
    "decoupled_lr decoupled_min_lr": into("optimizer.groups", float),
    "adam_beta1": to("optimizer.beta1", 0.9),
    "adam_beta2": to("optimizer.beta2", 0.999),
    "adam_eps": to("optimizer.eps", 1e-8),
    "sgd_momentum": into("optimizer.momentum", float, 0.9),
    "clip_grad": to("optimizer.clip_norm", 1.0, positive),
    "weight_decay": into("optimizer.weight_decay", float, 0.01),
    "weight_decay_multiplier weight_decay_multiplier_embedding": into("optimizer.groups", float, 1.0, OURS),
    "max_wd min_wd": into("optimizer.weight_decay schedule.min_weight_decay", float, remark=OURS),
    "wd_mult wd_exp": into("optimizer.weight_decay schedule.weight_decay_exponent", float, 1.0, OURS),
    "weight_decay_incr_style": only(
        "constant", reason="Set schedule.min_weight_decay, which follows the rate's decay."
    ),
    "start_weight_decay end_weight_decay": idle("It matters only with a weight_decay_incr_style."),
    "lr_decay_style": to("schedule.kind", "linear", STYLES),
    "lr_decay_iters lr_decay_samples": into("schedule.decay_until", int),
    "lr_warmup_iters lr_warmup_samples": into("schedule.warmup_steps", int, 0),
    "lr_wsd_decay_iters lr_wsd_decay_samples": into("schedule.decay_steps", int),
    "lr_wsd_decay_style": only("linear", under="schedule.decay_steps", default="exponential"),
    "lr_warmup_fraction": into("schedule.warmup_share", float),
    "lr_warmup_init": to("schedule.warmup_from"),
    "lr_decay_at_percent": to("schedule.hold_share", None, lambda percent: percent / 100, OURS),
    "lr_exp": to("schedule.exponent", remark=OURS),
    "override_lr_scheduler use_checkpoint_lr_scheduler": into("resume.schedule", bool, remark=OURS),
}
RUN = {
    "train_iters": to("train.steps"),
    "train_samples": to("train.samples"),
    "train_tokens": to("train.tokens"),
    "global_batch_size": to("train.global_batch"),
    "micro_batch_size": to("train.micro_batch"),
    "num_microbatches": to("batch.accumulation_steps"),
    "nproc_per_node nnodes": into("batch.devices", object),
    "rampup_batch_size": into("train.ramp", list),
    "step_batch_size_schedule": into("train.ramp train.global_batch", str),
    "batch_size_scaling_fracs": to("train.ramp.double_at"),
    "micro_batch_averaging": to(
        "train.loss_average",
        None,
        {"legacy": "token", "samplewise": "sample"},
        "legacy depends on the micro-batch, and becomes the mean over tokens.",
    ),
    "seed": to("train.seed", 1234),
    "seq_length": into("data.seq_len", int),
    "data_path train_data_path": into("data.train data.mixture", list),
    "valid_data_path": into("data.eval data.eval_sets", list),
    "mock_data": into("data.train", bool),
    "split": to(
        "data.split",
        None,
        lambda split: ",".join(map(str, split)) if isinstance(split, list) else str(split).replace(" ", ""),
    ),
    "tokenizer_type tokenizer_model vocab_file": into("data.tokenizer", str),
    "merge_file": idle("The tokenizer's own merges are used."),
    "test_data_path": idle("A run reads no test set. Score one with jaxlm eval."),
    "reset_position_ids": to("data.reset_positions"),
    "reset_attention_mask": to("data.isolate_documents"),
    "eod_mask_loss": to("data.mask_eod_loss"),
    "fp16 bf16": into("precision.compute", bool),
    "loss_scale": into("precision.loss_scale.initial precision.loss_scale.window", float),
    "initial_loss_scale": into("precision.loss_scale.initial", float, 2**32),
    "loss_scale_window": into("precision.loss_scale.window", int, 1000),
    "min_loss_scale": to("precision.loss_scale.floor"),
    "hysteresis": to("precision.loss_scale.hysteresis"),
    "accumulate_allreduce_grads_in_fp32 grad_reduce_in_bf16": into("precision.reduce", bool),
    "fp8_format": into("precision.fp8 precision.fp8_scaling.format", str),
    "fp8_e4m3 fp8_hybrid": into("precision.fp8 precision.fp8_scaling.format", bool),
    "fp8_margin": to("precision.fp8_scaling.margin"),
    "fp8_interval": to("precision.fp8_scaling.interval"),
    "fp8_amax_history_len": to("precision.fp8_scaling.history", 1),
    "fp8_amax_compute_algo": to("precision.fp8_scaling.amax", "most_recent"),
    "fp8_wgrad": to("precision.fp8_scaling.weight_gradients"),
    "fp8_recipe": only("delayed", under="precision.fp8_scaling"),
    "custom_amax": only(),
    "reduce_amax_across_dp": only(True, reason="Our replicas always agree on their scales."),
    "tensor_model_parallel_size": into("mesh.tensor", int, 1),
    "pipeline_model_parallel_size": to("mesh.pipeline"),
    "context_parallel_size": to("mesh.context"),
    "expert_model_parallel_size": to("mesh.expert"),
    "sequence_parallel": to("mesh.sequence_parallel"),
    "virtual_pipeline_model_parallel_size": to("mesh.virtual_stages"),
    "num_layers_per_virtual_pipeline_stage num_layers_per_pipeline_stage": into(
        "mesh.stage_layers mesh.virtual_stages", str
    ),
    "use_distributed_optimizer": into("mesh.zero", bool),
    "recompute_granularity": to("train.remat", None, {"full": "full", "selective": "selective"}),
    "recompute_activations": to("train.remat", None, {True: "selective", False: "none"}),
    "checkpoint_activations": to("train.remat", None, {True: "full", False: "none"}),
    "recompute_method": to("train.remat_method"),
    "recompute_num_layers": to("train.remat_layers", None, lambda count: count or 1),
    "zero_stage": to("mesh.zero"),
    "use_megatron_fsdp use_custom_fsdp use_torch_fsdp2 fsdp": into("mesh.zero", bool),
    "deepspeed_config": only(reason="It names a file with more of the recipe. Import that too, and waive this."),
    "no_fp8_wgrad": to("precision.fp8_scaling.weight_gradients", None, {True: False, False: True}),
    "cpu_offloading": to("train.offload_activations"),
    "optimizer_cpu_offload": to("train.offload_optimizer"),
    "save_interval": to("checkpoint.every"),
    "save_interval_percent": to(
        "checkpoint.every_share", None, lambda percent: percent / 100 if percent < 100 else None
    ),
    "save_retain_interval": to("checkpoint.keep_every"),
    "extra_save_interval_checkpoints_to_keep": into("checkpoint.keep", int, 0),
    "checkpoints_at_percent": into("checkpoint.keep checkpoint.extra_steps", float),
    "save_optim_intermediate": to(
        "checkpoint.keep_optimizer", None, lambda all_have_it: None if all_have_it else 1, OURS
    ),
    "upload": into("checkpoint.mirror", str),
    "load download pretrained_checkpoint": into("train.init_from", str),
    "finetune no_load_optim prevent_random_weights": into("train.init_from", bool),
    "load_optim": into("train.init_from", bool, True),
    "checkpoint_iter ckpt_step": to("resume.step", None, lambda step: step if step >= 0 else None),
    "override_max_pos_embeddings": idle("The context of train.init_from may always grow."),
    "dummy_steps_with_checksum": to("guards.replica_check_every"),
    "mode": into("eval.every", str),
    "eval_interval": into("eval.every", int, 1000),
    "eval_iters train_validation_iters": into("eval.batches", int, 100),
    "eval_tasks": to("eval.tasks"),
    "clamp_seq_len": idle("Tasks are packed into shapes of our own, up to the model's context."),
    "exit_interval": to("stop.every"),
    "exit_duration_in_mins": to("stop.minutes"),
    "exit_on_metric_cond": to("stop.when", None, lambda condition: str(condition).replace("lm loss", "loss")),
    "distributed_timeout_minutes": to("cluster.start_timeout", None, lambda minutes: 60 * float(minutes)),
    "deterministic_mode": to("compiler.deterministic"),
    "log_interval": to("train.log_every", 100),
    "log_params_norm": idle("metrics.jsonl always has param_norm."),
    "log_stats_by_group log_per_param_stats": into("stats.weights stats.gradients stats.by_tensor", bool),
    "params_norm_log_interval": to("stats.every"),
    "log_num_zeros_in_grad": to("stats.zeros"),
    "log_fp8_stats": to("stats.fp8"),
    "log_moe_stats moe_per_layer_logging": to("stats.routing"),
    "log_memory_to_tensorboard": to("stats.memory"),
    "log_tensors_file": to("stats.dump", None, lambda _: ".", "The files go in the run's tensors/."),
    "prometheus_metric_logging": to("trackers.prometheus.port", None, lambda on: 9464 if on else None),
    "wandb_logging": into("trackers.wandb.project", bool, True),
    "wandb_project": into("trackers.wandb.project", str),
    "wandb_exp_name": to("trackers.wandb.name", None, text),
    "wandb_entity": to("trackers.wandb.entity", None, text),
    "profile": into("trace.start", bool),
    "profile_step_start": into("trace.start", int, 10),
    "profile_step_end": into("trace.steps", int, 12),
    "nsys_profile_steps mem_profile_steps torch_profile_steps": into("trace.steps", int, 0),
}
IDLE = {
    "apply_query_key_layer_scaling query_key_layer_scaling attention_softmax_in_fp32 "
    "fp16_lm_cross_entropy moe_router_dtype": idle(PRECISE),
    "save experiment_dir tensorboard_dir wandb_save_dir": idle("All of a run goes in its --workdir."),
    "exit_signal_handler check_for_nan_in_loss_and_grad": idle("jaxlm always does this."),
    "bias_gelu_fusion bias_activation_fusion": idle("It is a fusion. Megatron's kernel has the tanh form of GELU."),
    "attention_backend use_flash_attn transformer_impl use_mcore_models use_legacy_models "
    "masked_softmax_fusion bias_dropout_fusion bias_swiglu_fusion apply_rope_fusion rope_fusion "
    "gradient_accumulation_fusion jit_geglu cross_entropy_loss_fusion cross_entropy_fusion_impl "
    "persist_layer_norm memory_efficient_layer_norm onnx_safe use_upstream_linear_layer "
    "clone_scatter_output_in_embedding use_cpu_initialization lazy_mpu_init params_dtype pipeline_dtype "
    "enable_autocast autocast_dtype variable_seq_lengths deallocate_pipeline_outputs tp_overlap tp_comm_* "
    "async_tensor_model_parallel_allreduce overlap_grad_reduce overlap_param_gather align_grad_reduce "
    "align_param_gather overlap_p2p_comm overlap_p2p_communication apex_overlap_p2p batch_p2p_comm "
    "batch_p2p_sync use_ring_exchange_p2p scatter_gather_tensors_in_pipeline standalone_embedding_stage "
    "distribute_saved_activations DDP_impl ddp_* local_DDP_allreduce_bucket_count "
    "use_contiguous_buffers_in_local_ddp distributed_adam_overlap_param_sync "
    "distributed_adam_overlap_grad_sync empty_unused_memory_level manual_gc manual_gc_interval "
    "manual_gc_eval num_microbatches_with_partial_activation_checkpoints cpu_offloading_* "
    "_cpu_offloading_context moe_grouped_gemm moe_token_dispatcher_type moe_permute_fusion "
    "moe_layer_recompute moe_pad_expert_input_to_capacity fp8_param_gather expert_tensor_parallel_size "
    "cp_comm_type finalize_model_grads_func grad_scale_func no_sync_func grad_sync_func param_sync_func "
    "dummy_step_after_restart calculate_per_token_loss create_attention_mask_in_dataloader "
    "decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers": idle(SPEED),
    "num_workers data_tmpdir data_cache_path data_impl mmap_bin_files mmap_warmup dataloader_type "
    "nccl_replicate_data preload_training_data data_sharding num_dataset_builder_threads": idle(LOADING),
    "save_optim save_rng load_rng cp_cmd upload_script dp_ckpt_save_strategy load_local_checkpoint "
    "use_tensorizer nccl_replicate_checkpoint delete_local_checkpoint_after_load "
    "override_unset_args_from_checkpoint use_checkpoint_args exit_on_missing_checkpoint async_save "
    "use_persistent_ckpt_worker auto_detect_ckpt_format ckpt_format use_dist_ckpt "
    "ckpt_fully_parallel_save ckpt_fully_parallel_load ckpt_assume_constant_structure dist_ckpt_*": idle(SAVING),
    "sync_timer cuda_event_timer timers barrier_with_L1_time table_logging table_log_name wandb_rank_0 "
    "verbose verbose_level log_refinery_tag log_full_loss log_all_ranks log_ep0_tp0_ranks log_pp_ranks "
    "log_throughput log_progress timing_log_level timing_log_option tensorboard_log_interval "
    "tensorboard_queue_size profile_ranks log_timers_to_tensorboard log_validation_ppl_to_tensorboard "
    "log_world_size_to_tensorboard use_pytorch_profiler log_loss_scale_to_tensorboard "
    "log_batch_size_to_tensorboard enable_one_logger one_logger_* logging_level METRICS": idle(LOGS),
    "distributed_backend distributed_store pg_init_parallel local_rank nccl_communicator_config_path "
    "adlr_autoresume adlr_autoresume_interval master_addr master_port node_rank rdzv_* hydra.* env.* "
    "ENV_VARS.* TEST_TYPE LAUNCHER": idle(LAUNCH),
    "inference_* max_tokens_to_oom": idle(INFERENCE),
    "use_tp_pp_dp_mapping num_distributed_optimizer_instances enable_cuda_graph cuda_graph_* enable_experimental "
    "disable_gloo_process_groups defer_embedding_wgrad_compute wgrad_deferral_limit megatron_fsdp_* deepspeed "
    "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split moe_flex_dispatcher_backend "
    "overlap_p2p_communication_warmup_flush microbatch_group_size_per_virtual_pipeline_stage pipeline_parallel "
    "hierarchical_context_parallel_sizes data_parallel_sharding_strategy deepspeed_activation_checkpointing "
    "partition_activations use_flash_attn_v2": idle(SPEED),
    "async_strategy verify_integrity use_tokenizer_model_from_checkpoint_args": idle(SAVING),
    "straggler_* log_straggler record_memory_history rerun_mode one_logger barrier_with_level_1_timing "
    "log_optimizer_states_to_tensorboard": idle(LOGS),
    "MODE BEFORE_SCRIPT": idle(LAUNCH),
}
TABLE = MODEL | ENCODERS | OPTIMIZER | RUN | IDLE

SECTIONS = (
    *("MODEL_ARGS", "language_model", "model_parallel", "logging", "data", "distributed", "mixed_precision"),
    *("transformer_engine", "network_size", "initialization", "learning_rate", "regularization", "training"),
    *("checkpointing", "autoresume", "validation", "moe", "biencoder", "vit", "inference"),
)
OTHER_NAMES = {
    "pos_encoding_type": "position_embedding_type",
    "norm_type": "normalization",
    "norm_epsilon": "layernorm_epsilon",
    "encoder_seq_length": "seq_length",
    "tokenizer": "tokenizer_type",
    "num_moe_experts": "num_experts",
    "moe_num_experts": "num_experts",
    "moe_top_k": "moe_router_topk",
    "moe_loss_coeff": "moe_aux_loss_coeff",
    "moe_expert_capacity_factor": "moe_capacity_factor",
    "expert_parallel_size": "expert_model_parallel_size",
    "fp8": "fp8_format",
    "override_opt_param_scheduler": "override_lr_scheduler",
    "use_checkpoint_opt_param_scheduler": "use_checkpoint_lr_scheduler",
    "pg_timeout_minutes": "distributed_timeout_minutes",
    "wandb_name": "wandb_exp_name",
    "tokenizer_name_or_path": "tokenizer_model",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
}
