"""Megatron's options, from its arguments or its YAML: what takes more than one key to work out."""

import functools
import itertools
import re
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.config.objectives import CAUSAL, IMAGES, MASKED, RETRIEVAL
from jaxlm.config.schema import Config
from jaxlm.importers.frameworks.common import blend, starting_weights, vocabulary
from jaxlm.importers.frameworks.megatron_keys import IDLE, OTHER_NAMES, SECTIONS, TABLE
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import Framework

# Their name, or their switch: our activation, and whether it is gated.
ACTIVATIONS = {
    **dict.fromkeys(("swiglu", "fast-swiglu"), ("silu", True)),
    **dict.fromkeys(("geglu", "fast-geglu", "use_geglu"), ("gelu", True)),
    **dict.fromkeys(("squared_relu", "squared-relu", "squaredrelu"), ("squared_relu", False)),
    **{"gelu": ("gelu", False), "openai_gelu": ("gelu_tanh", False), "reglu": ("relu", True)},
}
SCRIPTS = {"pretrain_gpt.py": CAUSAL, "pretrain_bert.py": MASKED, "pretrain_ict.py": RETRIEVAL}
SCRIPTS |= dict.fromkeys(("pretrain_vit.py", "pretrain_vision_classify.py"), IMAGES)
UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
IDLE_NAMES = {name for names in IDLE for name in names.split()}


def rename(key: str) -> str:
    """Without its section. A switch that changes nothing may be negated."""
    section, _, rest = key.partition(".")
    name = rest if rest and section in SECTIONS else key
    return name[3:] if name.startswith("no_") and name[3:] in IDLE_NAMES else OTHER_NAMES.get(name, name)


def objective(r: Recipe) -> str:
    is_bert = "bert" in f"{r['tokenizer_type']} {r['vocab_file']}".lower()
    guessed = RETRIEVAL if "ict_load" in r or "titles_data_path" in r else MASKED if is_bert else CAUSAL
    if re.search("mamba|hybrid", r["script"] or ""):
        raise ConfigError(f"{r.entries['script']} trains a model that is not a transformer. jaxlm cannot train it.")
    guessed = r.choose("script", SCRIPTS) or guessed
    r.set("objective", guessed, "script", remark="Megatron's script chooses it. For another, give --config.objective.")
    return str(r.flags.get("objective", guessed))


def block(r: Recipe, task: str) -> None:
    named = {name: ACTIVATIONS[name] for name in ("swiglu", "use_geglu", "squared_relu", "openai_gelu") if r[name]}
    if chosen := r.choose("activation_func", ACTIVATIONS):
        named["activation_func"] = chosen
    if {"use_geglu", "openai_gelu"} <= set(named):
        named = dict.fromkeys(named, ("gelu_tanh", True))
    for name, (activation, is_gated) in (named or {"swiglu": ("gelu", False)}).items():
        r.set("model.activation", activation, name)
        r.set("model.gated_mlp", is_gated or bool(r["gated_linear_unit"]), name)
    if r["ffn_hidden_size"]:
        r.set("model.mlp_width", r["ffn_hidden_size"], "ffn_hidden_size")
    elif r["ffn_hidden_size_multiplier"] is not None:
        times = r["ffn_hidden_size_multiplier"]
        r.set(
            "model.mlp_width",
            lambda c: None if times == 4 else int(times * c.model.width),
            "ffn_hidden_size_multiplier",
        )
    elif r["swiglu"]:
        r.set("model.mlp_width", lambda c: max(int(4 * c.model.width * 2 / 3 / 64) * 64, 64), "swiglu")

    biased = r["add_bias_linear"] and not r["disable_bias_linear"]
    names = ("add_bias_linear", "disable_bias_linear")
    r.set("model.mlp_bias", biased, *names)
    r.set("model.attention_out_bias", biased, *names)
    own = ("qkv_bias",) if "qkv_bias" in r else names if biased else ("add_qkv_bias", *names)
    r.set("model.qkv_bias", r["qkv_bias"] if "qkv_bias" in r else bool(biased or r["add_qkv_bias"]), *own)
    if r.choose("attention_type", {"self": 0, "self_multi_q": 1, "multihead": 0, "multiquery": 1}):
        r.set("model.kv_heads", 1, "attention_type")
    elif r["num_query_groups"] and (r["group_query_attention"] or "attention_type" in r or r.framework is not MEGATRON):
        r.set("model.kv_heads", r["num_query_groups"], "num_query_groups", "group_query_attention")
    elif r["num_query_groups"]:
        r.warn(f"Megatron reads {r.entries['num_query_groups']} only with group_query_attention, which is off.")
    if r["use_rotary_position_embeddings"]:
        r.set("model.positions", "rope", "use_rotary_position_embeddings")
    if r["use_rope_scaling"]:
        r.set("model.rope_scaling.factor", r["rope_scaling_factor"], "use_rope_scaling", "rope_scaling_factor")
    has_pairs = task == MASKED and r["bert_binary_head"] and not r["bert_no_binary_head"]
    r.set("model.next_sentence", has_pairs, "bert_binary_head", "bert_no_binary_head")
    r.set("model.token_types", 2 if has_pairs or task == RETRIEVAL else 0)
    if has_pairs:
        r.warn("Megatron's binary head tells swapped parts apart. Ours, as in BERT, tells a random second part.")


def init(r: Recipe) -> None:
    if r["init_method_xavier_uniform"]:
        r.set("model.init", "xavier_uniform", "init_method_xavier_uniform")
        r.set("model.output_init", None)
    else:
        r.set("model.init", "normal", "init_method_xavier_uniform")
        r.set("model.init_std", r["init_method_std"], "init_method_std")
        r.set("model.output_init", "scaled_normal" if r["use_scaled_init_method"] else None, "use_scaled_init_method")
    if r["mup"]:
        width = r["mup_base_hidden_size"]
        r.set("model.mup.base_width", width, "mup", "mup_base_hidden_size")
        r.set("model.mup.base_mlp_width", round(width * r["mup_base_ffn_multiple"]), "mup_base_ffn_multiple")
        r.set("model.mup.base_head_dim", r["mup_base_head_size"], "mup_base_head_size")


def decay_and_groups(r: Recipe) -> None:
    if "max_wd" in r:
        r.set("optimizer.weight_decay", r["max_wd"] * r["wd_mult"], "max_wd", "wd_mult")
        r.set("schedule.min_weight_decay", r["min_wd"] if "min_wd" in r else r["min_lr"], "min_wd")
        r.set("schedule.weight_decay_exponent", r["wd_exp"], "wd_exp")
    else:
        r.set("optimizer.weight_decay", r["weight_decay"], "weight_decay")
    if str(r["optimizer"]).lower() == "sgd":
        r.set("optimizer.momentum", r["sgd_momentum"], "sgd_momentum")
    groups: list[dict[str, Any]] = []
    if r["weight_decay_multiplier"] != 1 and r["attn_pattern"] != "none":
        groups.append(dict(name="attention", pattern=r"attention\.", decay_multiplier=r["weight_decay_multiplier"]))
    if r["decoupled_lr"]:
        rates = dict(lr_multiplier=r["decoupled_lr"] / r["lr"], min_lr=r["decoupled_min_lr"] or r["min_lr"])
        groups.append(dict(name="embedding and head", pattern=r"^(embedding|head)\.", **rates))
    multiplier = r["weight_decay_multiplier_embedding"]
    if multiplier != 1:
        groups.append(dict(name="embeddings", pattern="embedding", decay_multiplier=multiplier))
    names = ["weight_decay_multiplier", "weight_decay_multiplier_embedding"]
    if r["decoupled_lr"]:
        names += ["decoupled_lr", "decoupled_min_lr"]
    r.set("optimizer.groups", tuple(groups), *names)


def ramp(r: Recipe) -> None:
    if "train.global_batch" in r.flags and {"global_batch_size", "step_batch_size_schedule"} & set(r.entries):
        if names := [name for name in ("rampup_batch_size", "step_batch_size_schedule") if name in r]:
            r.ignore("A flag sets another batch.", *names)
            r.warn("The recipe's ramp leads to its own batch, so it is left out. For one, set train.ramp.")
        return
    if sizes := r["rampup_batch_size"]:
        start, increment, samples = " ".join(map(str, sizes)).split()
        r.set("train.ramp", dict(start=start, increment=increment, samples=samples), "rampup_batch_size")
    if not r["step_batch_size_schedule"]:
        return
    steps = [
        re.findall(r"^([\d.]+)([KMBT]?):(\d+)$", word.upper())[0]
        for word in re.split(r"[ ,]+", r["step_batch_size_schedule"])
    ]
    tokens = [float(count) * UNITS[unit] for count, unit, _ in steps]
    sizes = [int(size) for *_, size in steps]
    r.set("train.global_batch", sizes[-1], "step_batch_size_schedule")
    if tokens[0] or any(len({b - a for a, b in itertools.pairwise(each)}) > 1 for each in (tokens, sizes)):
        r.refuse("step_batch_size_schedule", "Our ramps rise by equal amounts at equal intervals.")
    elif len(sizes) > 1:
        linear = dict(start=sizes[0], increment=sizes[1] - sizes[0], samples=round(tokens[-1] / r["seq_length"]))
        r.set("train.ramp", linear, "step_batch_size_schedule")


def schedule(r: Recipe) -> None:
    """Megatron's counts samples. That only matters if the batch changes, or if the recipe counts them too."""
    in_samples = [name for name in ("lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples") if r[name]]
    counts_samples = bool(in_samples or "train.ramp" in r.account.values or r["batch_size_scaling_fracs"])
    r.set("schedule.unit", "samples" if counts_samples else "steps")
    lengths = {
        "schedule.warmup_steps": "lr_warmup",
        "schedule.decay_until": "lr_decay",
        "schedule.decay_steps": "lr_wsd_decay",
    }

    def length(amount: int, name: str, config: Config) -> int | None:
        size = config.train.global_batch if counts_samples else 1
        amount *= size if name.endswith("iters") else 1
        whole = (config.train.samples if counts_samples else None) or config.train.steps * size
        if not name.startswith("lr_decay"):
            return amount
        amount += int(config.schedule.hold_share * whole)  # the decay's length counts from the end of the hold
        return None if amount == whole else amount

    if r["lr_warmup_fraction"]:
        r.set("schedule.warmup_share", r["lr_warmup_fraction"], "lr_warmup_fraction")
    for ours, stem in lengths.items():
        for name in (name for name in (f"{stem}_iters", f"{stem}_samples") if r[name]):
            r.set(ours, functools.partial(length, r[name], name), name)
    for name, choice in (("override_lr_scheduler", "new"), ("use_checkpoint_lr_scheduler", "stored")):
        if r[name]:
            r.set("resume.schedule", choice, name)


def precision(r: Recipe) -> None:
    halves = {name: kind for name, kind in (("fp16", "float16"), ("bf16", "bfloat16")) if r[name]}
    for name, kind in (halves or {"bf16": "float32"}).items():
        r.set("precision.compute", kind, name)
    if r["bf16"]:
        r.set("precision.reduce", "bfloat16" if r["grad_reduce_in_bf16"] else "float32", "grad_reduce_in_bf16")
    r.ignore("Gradients are summed in fp32 in any case.", "accumulate_allreduce_grads_in_fp32")
    if r["loss_scale"]:
        r.set("precision.loss_scale.initial", r["loss_scale"], "loss_scale")
        r.set("precision.loss_scale.window", 0, "loss_scale")
    else:
        r.set("precision.loss_scale.initial", r["initial_loss_scale"], "initial_loss_scale")
        r.set("precision.loss_scale.window", r["loss_scale_window"], "loss_scale_window")
    formats = {name: name[4:] for name in ("fp8_e4m3", "fp8_hybrid") if r[name]}
    if chosen := r.choose("fp8_format", {"e4m3": "e4m3", "hybrid": "hybrid"}):
        formats["fp8_format"] = chosen
    for name, kind in formats.items():
        r.set("precision.fp8_scaling.format", kind, name)
        if r.framework is MEGATRON:  # NeMo has a switch of its own
            r.set("precision.fp8", True, name)


def stage_layers(form: str, config: Config, is_virtual: bool) -> tuple[int, ...]:
    """`3_7_7_7`, `2x4_1x2`; for virtual stages also `2`, or `1_2`, where the first and last have the first number."""
    parts = [part.partition("x") for part in form.split("_")]
    layers = [int(size) for size, _, count in parts for _ in range(min(int(count or 1), config.model.layers))]
    if is_virtual and "x" not in form and len(layers) <= 2:
        return (layers[0], *[layers[-1]] * ((config.model.layers - 2 * layers[0]) // layers[-1]), layers[0])
    return tuple(layers)


def layout(r: Recipe) -> None:
    if fsdp := [name for name in ("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2", "fsdp") if r[name]]:
        r.set("mesh.zero", 3, *fsdp)
    elif "use_distributed_optimizer" in r:
        r.set("mesh.zero", int(r["use_distributed_optimizer"]), "use_distributed_optimizer")
    r.set("mesh.tensor", r["tensor_model_parallel_size"], "tensor_model_parallel_size")
    if name := r.first_given("num_layers_per_virtual_pipeline_stage", "num_layers_per_pipeline_stage"):
        layers = functools.partial(stage_layers, r[name], is_virtual="virtual" in name)
        if not re.fullmatch(r"[1-9]\d*(x\d+)?(_[1-9]\d*(x\d+)?)*", r[name]):
            raise ValueError
        r.set("mesh.stage_layers", lambda c: layers(c) if len(set(layers(c))) > 1 else (), name)
        r.set("mesh.virtual_stages", lambda c: max(len(layers(c)) // c.mesh.pipeline, 1), name)
    if all(isinstance(r[name], int) for name in ("nproc_per_node", "nnodes")):
        r.set("batch.devices", r["nproc_per_node"] * r["nnodes"], "nproc_per_node", "nnodes")
    else:
        r.ignore("The recipe leaves the number of GPUs open.", "nproc_per_node", "nnodes")


def data(r: Recipe, task: str) -> None:
    name = "retriever_seq_length" if task == RETRIEVAL and "retriever_seq_length" in r else "seq_length"
    if r[name] and task != IMAGES:
        r.set("data.seq_len", r[name], name)
    if task != IMAGES:
        vocabulary(r, "vocab_size", "tokenizer_model", "tensor_model_parallel_size")
    if r["mock_data"]:
        return r.set("data.train", "synthetic", "mock_data")
    for name in (name for name in ("data_path", "train_data_path", "valid_data_path") if r[name]):
        words = [
            word
            for each in r[name]
            for word in (each.split() if len(r[name]) == 1 and re.match(r"[\d.]+ ", str(each)) else [each])
        ]
        is_weighted = len(words) > 1 and re.fullmatch(r"[\d.e-]+", str(words[0]))
        paths, weights = (words[1::2], [float(x) for x in words[::2]]) if is_weighted else (words, None)
        blend(r, paths, weights, name, held_out=name == "valid_data_path")
        if len(paths) > 1 and not weights and name != "valid_data_path":
            r.warn(
                f"Megatron weighs the paths of {name} by their sizes, which the recipe does not state. Set the weights."
            )


def checkpoints(r: Recipe) -> None:
    percent = r["checkpoints_at_percent"]
    extra = "extra_save_interval_checkpoints_to_keep"
    if percent:
        r.set("checkpoint.keep", r[extra] + 1, extra)
        shares = [i * percent / 100 for i in range(1, int(100 / max(percent, 0.1)) + 1) if i * percent < 100]
        r.set(
            "checkpoint.extra_steps",
            lambda c: tuple(round(x * c.train.steps) for x in shares),
            "checkpoints_at_percent",
        )
    elif "save_interval" in r or "checkpoints_at_percent" in r:
        r.set("checkpoint.keep", 1 if "save_retain_interval" in r else None, "checkpoints_at_percent")
    if "://" in (r["upload"] or ""):
        r.set("checkpoint.mirror", r["upload"], "upload")
    elif r["upload"]:
        r.refuse("upload", "checkpoint.mirror takes an fsspec URL, such as az://container/run.", blocks=False)
    afresh = [name for name in ("finetune", "no_load_optim") if r[name]]
    if not r["load_optim"]:
        afresh.append("load_optim")
    sources = ["pretrained_checkpoint", "ict_load", "bert_load", "download"]
    if afresh or r["prevent_random_weights"]:
        sources.append("load")
    name = r.first_given(*sources)
    if name == "load":
        starting_weights(r, name, *afresh[:1])
    elif name:
        starting_weights(r, name)
    elif r["prevent_random_weights"] and "train.init_from" not in r.flags:
        r.refuse("prevent_random_weights", "The recipe names no weights to start from. Give --config.train.init_from.")
    if name != "load":
        r.ignore("A run resumes from its --workdir.", "load")


def monitoring(r: Recipe) -> None:
    evaluates = r.choose("mode", {"train": 0, "train_and_eval": 1}) != 0
    if evaluates:
        r.set("eval.every", r["eval_interval"], "eval_interval", "mode")
    else:
        r.set("eval.every", 0, "mode")
    name = "train_validation_iters" if "train_validation_iters" in r.notes else "eval_iters"
    if evaluates:
        r.set("eval.batches", None if name not in r and name != "eval_iters" else r[name] or None, name)
    if names := [name for name in ("log_per_param_stats", "log_stats_by_group") if r[name]]:
        for ours, value in {"weights": True, "gradients": True, "by_tensor": bool(r["log_per_param_stats"])}.items():
            r.set(f"stats.{ours}", value, names[0])
    if r["wandb_logging"] and r["wandb_project"]:
        r.set("trackers.wandb.project", r["wandb_project"], "wandb_project", "wandb_logging")
    if r["profile"]:
        r.set("trace.start", max(r["profile_step_start"], 1), "profile", "profile_step_start")
        r.set("trace.steps", max(r["profile_step_end"] - r["profile_step_start"], 1), "profile_step_end")
    else:
        longest = max(("nsys_profile_steps", "mem_profile_steps", "torch_profile_steps"), key=r.__getitem__)
        if r[longest]:
            r.set("trace.start", 10)
            r.set("trace.steps", r[longest], longest)


def derive(r: Recipe) -> None:
    task = objective(r)
    block(r, task)
    data(r, task)
    for part in (init, decay_and_groups, ramp, schedule, precision, layout, checkpoints, monitoring):
        part(r)


MEGATRON = Framework("Megatron", TABLE, derive, rename)
