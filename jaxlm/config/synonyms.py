"""Other frameworks' names for our keys. They are suggested, and never accepted in their place."""

import pkgutil

# Hugging Face's TrainingArguments and model configs, and what is common elsewhere. The importers' tables have the rest.
NAMES = {
    "optimizer.lr": "learning_rate peak_lr max_lr",
    "optimizer.name": "optim",
    "optimizer.beta1": "adam_beta1 b1",
    "optimizer.beta2": "adam_beta2 b2",
    "optimizer.beta1 optimizer.beta2": "betas",
    "optimizer.eps": "adam_epsilon epsilon",
    "optimizer.clip_norm": "max_grad_norm grad_clip",
    "optimizer.weight_decay": "wd",
    "schedule.kind": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "schedule.min_lr": "min_learning_rate",
    "schedule.warmup_steps": "num_warmup_steps warmup_iters",
    "schedule.warmup_share": "warmup_ratio",
    "train.steps": "max_steps num_steps num_train_steps total_steps max_iters",
    "train.epochs": "num_train_epochs num_epochs",
    "train.global_batch": "batch_size global_batch_size train_batch_size gradient_accumulation_steps",
    "train.micro_batch": "per_device_train_batch_size per_device_batch_size",
    "train.init_from": "model_name_or_path model_name pretrained_model_name_or_path",
    "train.remat": "gradient_checkpointing activation_checkpointing",
    "train.log_every": "logging_steps",
    "checkpoint.every": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "load_best_model_at_end",
    "eval.every": "eval_steps",
    "precision.compute": "bf16 fp16 dtype torch_dtype mixed_precision",
    "data.train": "dataset dataset_name train_file data_files",
    "data.eval": "validation_file eval_dataset",
    "data.seq_len": "max_length max_seq_length max_seq_len block_size sequence_length context_length",
    "data.tokenizer": "tokenizer_name tokenizer_name_or_path",
    "data.text_field": "dataset_text_field",
    "model.width": "hidden_size d_model n_embd dim",
    "model.layers": "num_hidden_layers n_layer n_layers",
    "model.heads": "num_heads n_head n_heads",
    "model.kv_heads": "n_kv_heads",
    "model.mlp_width": "intermediate_size d_ff",
    "model.activation": "hidden_act",
    "model.norm_eps": "rms_norm_eps layer_norm_eps",
    "model.tie_embeddings": "tie_word_embeddings",
    "model.init_std": "initializer_range",
    "model.attention": "attn_implementation",
    "model.residual_dropout model.attention_dropout model.embedding_dropout": "dropout",
    "model.moe.experts": "num_local_experts num_experts n_routed_experts",
    "model.moe.top_k": "num_experts_per_tok",
    "model.moe.aux_weight": "router_aux_loss_coef",
}
# By name, since the importers stand on this package. They are loaded only for a key that is refused anyway.
FRAMEWORKS = ("jaxlm.importers.frameworks.megatron:MEGATRON", "jaxlm.importers.frameworks.neox:NEOX")


def our_keys_for(name: str) -> list[str]:
    """Those that do what another framework's `name` does."""
    name = name.replace("-", "_")
    for ours, theirs in NAMES.items():
        if name in theirs.split():
            return ours.split()
    for framework in FRAMEWORKS:
        row = pkgutil.resolve_name(framework).rows.get(name)
        if row and row.status == "mapped":
            return row.text.split()
    return []
