"""Graphcore's BERT: the JSON beside a checkpoint, or one named recipe of its YAML."""

from jaxlm.hf.families import FAMILIES
from jaxlm.importers.frameworks.common import BERT_LOWER, blend, starting_weights
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import LAUNCH, LOADING, LOGS, PRECISE, Framework, idle, into, only, to

OPTIMIZERS = {"LAMB": ("lamb", True), "LAMBNoBiasCorrection": ("lamb", False), "AdamW": ("adamw", False)}
OBJECTIVES = {"pretraining": "masked_lm", "generated": "masked_lm", "squad": "span_qa"}
IPU = "It tunes the IPU's memory or compiler."
TABLE = {
    "hidden_size": to("model.width", 768),
    "num_hidden_layers": to("model.layers", 12),
    "num_attention_heads": to("model.heads", 12),
    "intermediate_size": into("model.mlp_width", int, remark="Graphcore takes 4 x hidden_size, whatever it says."),
    "vocab_size": to("model.vocab_size", 30_522),
    "max_position_embeddings": to("model.max_positions", 512),
    "type_vocab_size": to("model.token_types", 2),
    "hidden_act": to("model.activation", "gelu", {"gelu": "gelu_tanh", "relu": "relu"}, "The IPU has the tanh form."),
    "layer_norm_eps": to("model.norm_eps", 1e-12),
    "initializer_range": to("model.init_std", 0.02),
    "hidden_dropout_prob": to("model.embedding_dropout model.residual_dropout", 0.1),
    "attention_probs_dropout_prob": to("model.attention_dropout", 0.1),
    "position_embedding_type": only("absolute"),
    "pred_head_transform": only(True),
    "sequence_length": to("data.seq_len"),
    "mask_tokens": to("data.masking.most"),
    "dataset": to("objective", "pretraining", OBJECTIVES),
    "input_files": into("data.train", list),
    "synthetic_data": into("data.train", bool),
    "packed_data": only(reason="jaxlm packs no encoder's rows."),
    "squad_v2": only(reason="span_qa has no unanswerable questions."),
    "squad_do_validation": into("data.eval", bool, True),
    "optimizer": into("optimizer.name optimizer.bias_correction", str),
    "learning_rate": to("optimizer.lr"),
    "weight_decay": to("optimizer.weight_decay"),
    "enable_half_first_order_momentum": to("optimizer.first_moment", None, {True: "bfloat16", False: "float32"}),
    "lr_schedule": into("schedule.kind", str, remark="On SQuAD it is always linear."),
    "lr_warmup": into("schedule.warmup_share", float),
    "training_steps": into("train.steps", int),
    "num_epochs": into("train.epochs", float),
    "random_seed": to("train.seed"),
    "batch_size micro_batch_size": to("train.micro_batch"),
    "global_batch_size": to("train.global_batch"),
    "gradient_accumulation": to("batch.accumulation_steps"),
    "replication_factor": to("batch.replicas"),
    "loss_scaling": to("precision.loss_scale.initial"),
    "auto_loss_scaling": to("precision.loss_scale.window", False, {True: 1000, False: 0}),
    "layers_per_ipu": into("mesh.pipeline mesh.stage_layers", list),
    "recompute_checkpoint_every_layer": to("train.remat", False, {True: "full", False: "none"}),
    "replicated_tensor_sharding": to("mesh.zero", False, {True: 1, False: 0}),
    "optimizer_state_offchip": to("train.offload_optimizer", True),
    "pretrained_checkpoint checkpoint_input_dir": into("train.init_from", str),
    "restore_steps_and_optimizer resume_training_from_checkpoint": only(reason="jaxlm reads only the weights."),
    "checkpoint_steps": to("checkpoint.every"),
    "wandb": to("trackers.wandb.project", None, lambda on: "torch-bert" if on else None),
    "wandb_param_steps": into("stats.every stats.weights", int),
    "profile": to("trace.start", None, lambda on: 2 if on else None),
    "enable_half_partials": idle(PRECISE),
    "samples_per_step ipus_per_replica": idle("It follows from other keys."),
    "max_sequences_per_pack packing_factor*": idle("It matters only with packed_data."),
    "matmul_proportion embedding_serialization_factor custom_ops executable_cache_dir batches_per_step "
    "device_iterations gradient_checkpointing": idle(IPU),
    "async_dataloader dataloader_workers file_buffer_size": idle(LOADING),
    "checkpoint_output_dir profile_dir": idle("All of a run goes in its --workdir."),
    "compile_only use_popdist popdist_rank popdist_size config squad_do_training": idle(LAUNCH),
    "disable_progress_bar": idle(LOGS),
    "_name_or_path architectures model_type *_version use_cache pad_token_id": idle("It describes the file."),
}


def layout(r: Recipe) -> None:
    """An IPU with no layers holds the embedding, which needs no stage here."""
    layers = [int(count) for count in r["layers_per_ipu"] or () if count]
    if len(r["layers_per_ipu"] or ()) == len(layers) == 1:
        layers *= min(r["num_hidden_layers"] // layers[0], 1000)
    if len(layers) > 1:
        r.set("mesh.pipeline", len(layers), "layers_per_ipu")
        r.set("mesh.stage_layers", tuple(layers), "layers_per_ipu")
        r.warn(
            "The pipeline, the recomputation and the offload suit an IPU's small memory. On H100 the same training is "
            "faster without them: jaxlm plan --search ranks the layouts."
        )


def derive(r: Recipe) -> None:
    for key, value in {**FAMILIES["bert"].fixed, "init_cutoff": 2.0}.items():
        r.set(f"model.{key}", value)
    for key, value in {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6, "clip_norm": None}.items():
        r.set(f"optimizer.{key}", value)
    r.set("precision.compute", "float16")
    if chosen := r.choose("optimizer", OPTIMIZERS):
        r.set("optimizer.name", chosen[0], "optimizer")
        r.set("optimizer.bias_correction", chosen[1], "optimizer")
    if r["intermediate_size"] == 4 * r["hidden_size"]:
        r.set("model.mlp_width", r["intermediate_size"], "intermediate_size")
    is_squad = r["dataset"] == "squad"
    kind = "linear" if is_squad else r.choose("lr_schedule", {"linear": "linear", "constant": "constant"})
    if kind:
        r.set("schedule.kind", kind, "dataset" if is_squad else "lr_schedule")
    if r["lr_warmup"] is not None and kind != "constant":
        r.set("schedule.warmup_share", r["lr_warmup"], "lr_warmup")
    lengths = ("num_epochs", "training_steps") if is_squad else ("training_steps", "num_epochs")
    if name := r.first_given(*lengths):
        r.set("train.epochs" if name == "num_epochs" else "train.steps", r[name], name)
    if r["synthetic_data"] or r["dataset"] == "generated":
        r.set("data.train", "synthetic", "synthetic_data" if r["synthetic_data"] else "dataset")
    elif is_squad:
        r.set("data.train", "data/squad/train-v1.1.json", remark="Graphcore downloads it. Put the file there.")
        if r["squad_do_validation"]:
            r.set("data.eval", "data/squad/dev-v1.1.json", "squad_do_validation")
    elif r["input_files"]:
        blend(r, r["input_files"], None, "input_files")
        if len(r["input_files"]) > 1:
            r.warn("Each of input_files gets an equal share. If they differ in size, set the weights, or use one glob.")
    if r["vocab_size"] == 30_522:
        r.set("data.tokenizer", BERT_LOWER)
    if name := r.first_given("checkpoint_input_dir", "pretrained_checkpoint"):
        starting_weights(r, name)
    if r["wandb_param_steps"]:
        r.set("stats.every", r["wandb_param_steps"], "wandb_param_steps")
        r.set("stats.weights", True, "wandb_param_steps")
    layout(r)


GRAPHCORE = Framework("Graphcore", TABLE, derive)
