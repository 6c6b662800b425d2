"""Megatron's options, from its arguments or its YAML: what takes more than one key to work out."""

import functools
import itertools
import math
import re
from typing import Any

from jaxlm.config.objectives import CAUSAL, IMAGES, MASKED, RETRIEVAL
from jaxlm.config.schema import Config
from jaxlm.importers.frameworks import megatron_parts as parts
from jaxlm.importers.frameworks.common import blend, starting_weights, vocabulary
from jaxlm.importers.frameworks.megatron_keys import DATA_LISTS, OTHER_NAMES, SECTIONS, TABLE
from jaxlm.importers.recipe import Recipe
from jaxlm.importers.table import Framework, positive

# Their name, or their switch: our activation, and whether it is gated.
ACTIVATIONS = {
    **dict.fromkeys(("swiglu", "fast-swiglu", "t5_swiglu"), ("silu", True)),
    **dict.fromkeys(("geglu", "fast-geglu", "use_geglu"), ("gelu", True)),
    **dict.fromkeys(("squared_relu", "squared-relu", "squaredrelu"), ("squared_relu", False)),
    **{"gelu": ("gelu", False), "openai_gelu": ("gelu_tanh", False), "reglu": ("relu", True)},
}
SWITCHES = ("swiglu", "t5_swiglu", "use_geglu", "squared_relu", "openai_gelu")
SCRIPTS = {"gpt": CAUSAL, "bert": MASKED, "ict": RETRIEVAL, "vit": IMAGES, "vision_classify": IMAGES}
UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def rename(key: str) -> str:
    """Without its section. A switch that changes nothing may be negated."""
    section, _, rest = key.partition(".")
    name = rest if rest and section in SECTIONS else key
    affirmed = re.sub("^(no|disable)_", "", name)
    row = MEGATRON.row(affirmed) if affirmed != name else None
    return affirmed if row and row.status == "no_effect" else OTHER_NAMES.get(name, name)


def objective(r: Recipe) -> str:
    script = (r["script"] or "").removeprefix("pretrain_").removesuffix(".py")
    if script and script not in SCRIPTS and not re.search("gpt|llama|qwen|mi[sx]tral", script):
        r.refuse("script", "Its model is not a transformer that jaxlm has: GPT, BERT, ICT or ViT.")
    elif script and script not in SCRIPTS:
        r.warn(f"{r['script']} is a fork's own program. What it builds without a flag is not imported.")
    is_bert = "bert" in f"{r['tokenizer_type']} {r['vocab_file']}".lower()
    guessed = RETRIEVAL if "ict_load" in r or "titles_data_path" in r else MASKED if is_bert else CAUSAL
    task = SCRIPTS.get(script, guessed)
    r.set("objective", task, "script", remark="Megatron's script chooses it. For another, give --config.objective.")
    return str(r.flags.get("objective", task))


def block(r: Recipe, task: str) -> None:
    named = {name: ACTIVATIONS[name] for name in SWITCHES if r[name]}
    if chosen := r.choose("activation_func", ACTIVATIONS):
        named["activation_func"] = chosen
    if {"use_geglu", "openai_gelu"} <= set(named):
        named = dict.fromkeys(named, ("gelu_tanh", True))
    for name, (activation, is_gated) in (named or {"swiglu": ("gelu", False)}).items():
        r.set("model.activation", activation, name)
        r.set("model.gated_mlp", is_gated or bool(r["gated_linear_unit"]), name)
    name = "moe_ffn_hidden_size" if r["moe_ffn_hidden_size"] and r["num_experts"] else "ffn_hidden_size"
    if name == "moe_ffn_hidden_size" and parts.has_dense_layers(r):
        r.set("model.moe.mlp_width", r[name], name)
        name = "ffn_hidden_size"
    times = r["ffn_hidden_size_multiplier"]
    if r[name]:
        r.set("model.mlp_width", r[name], name)
    elif times != 4:
        r.set("model.mlp_width", lambda c: int(times * c.model.width), "ffn_hidden_size_multiplier")
    elif r["swiglu"]:
        r.set("model.mlp_width", lambda c: max(int(4 * c.model.width * 2 / 3 / 64) * 64, 64), "swiglu")

    biased = r["add_bias_linear"] and not r["disable_bias_linear"]
    names = ("add_bias_linear", "disable_bias_linear")
    r.set("model.mlp_bias", biased, *names)
    r.set("model.attention_out_bias", biased, *names)
    own = ("qkv_bias",) if "qkv_bias" in r else names if biased else ("add_qkv_bias", *names)
    r.set("model.qkv_bias", r.get("qkv_bias", bool(biased or r["add_qkv_bias"])), *own)
    if r.choose("attention_type", {"self": 0, "self_multi_q": 1, "multihead": 0, "multiquery": 1}):
        r.set("model.kv_heads", 1, "attention_type")
    elif r["num_query_groups"] and (r["group_query_attention"] or "attention_type" in r or r.framework is not MEGATRON):
        r.set("model.kv_heads", r["num_query_groups"], "num_query_groups", "group_query_attention")
    elif r["num_query_groups"]:
        r.warn(f"Megatron reads {r.entries['num_query_groups']} only with group_query_attention, which is off.")
    r.set("model.positions", "none" if r["no_position_embedding"] else "learned")
    if r["window_size"]:
        before = int(str(r["window_size"][0]).strip("[(").split(",")[0])  # -1 is no limit
        r.set("model.sliding_window", positive(before + 1), "window_size")
    if r["use_rope_scaling"]:
        r.set("model.rope_scaling.factor", r["rope_scaling_factor"], "use_rope_scaling", "rope_scaling_factor")
    has_pairs = task == MASKED and r["bert_binary_head"] and not r["bert_no_binary_head"]
    r.set("model.next_sentence", has_pairs, "bert_binary_head", "bert_no_binary_head")
    r.set("model.token_types", 2 if has_pairs or task == RETRIEVAL else 0)
    if has_pairs:
        r.warn("Megatron's binary head tells swapped parts apart. Ours, as in BERT, tells a random second part.")


def experts(r: Recipe) -> None:
    """Megatron Core, DeepSpeed and MegaBlocks each have a router of their own."""
    defaults: dict[str, Any] = dict(top_k=2, aux_weight=0.0, overflow="priority")
    if r["deepspeed"]:
        defaults = dict(top_k=r["topk"] or 1, aux_weight=0.1, overflow="uniform", every=2, capacity_factor=1.0)
    elif weight := r["moe_loss_weight"]:
        defaults = dict(top_k=1, normalize=False)
        r.set("model.moe.aux_weight", lambda c: weight / c.model.layers, "moe_loss_weight")
    elif (r["num_experts"] or 0) > 1 and not r.first_given("moe_router_topk", "moe_top_k"):
        r.warn("Two experts for each token is Megatron's default since 2024. Before that it was one, by Sinkhorn.")
    for key, value in defaults.items():
        r.set(f"model.moe.{key}", value)
    if r["disable_moe_token_dropping"] or not r.account.values.get("model.moe.capacity_factor"):
        for key in ("capacity_factor", "overflow"):
            r.account.drop(f"model.moe.{key}", "No token is dropped.")


def init(r: Recipe) -> None:
    if r["init_method_xavier_uniform"]:
        r.set("model.init", "xavier_uniform", "init_method_xavier_uniform")
    else:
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
        r.set("schedule.min_weight_decay", r.get("min_wd", r["min_lr"]), "min_wd")
        r.set("schedule.weight_decay_exponent", r["wd_exp"], "wd_exp")
    else:
        r.set("optimizer.weight_decay", r["weight_decay"], "weight_decay")
    momentum = "muon_momentum" if "muon" in str(r["optimizer"]).lower() else "sgd_momentum"
    r.set("optimizer.momentum", r[momentum], momentum)
    r.set("optimizer.muon.matrices", "megatron")
    groups: list[dict[str, Any]] = []
    if r["weight_decay_multiplier"] != 1 and r["attn_pattern"] != "none":
        groups.append(dict(name="attention", pattern=r"attention\.", decay_multiplier=r["weight_decay_multiplier"]))
    decoupled = ("decoupled_lr", "decoupled_min_lr") if r["decoupled_lr"] else ()
    if decoupled:
        rates = dict(lr_multiplier=r["decoupled_lr"] / r["lr"], min_lr=r.get("decoupled_min_lr", r["min_lr"]))
        groups.append(dict(name="embedding and head", pattern=r"^(embedding|head)\.", **rates))
    multiplier = r["weight_decay_multiplier_embedding"]
    if multiplier != 1:
        groups.append(dict(name="embeddings", pattern="embedding", decay_multiplier=multiplier))
    r.set("optimizer.groups", tuple(groups), "weight_decay_multiplier", "weight_decay_multiplier_embedding", *decoupled)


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
    words = re.split(r"[ ,]+", r["step_batch_size_schedule"].upper())
    steps = [re.findall(r"^([\d.]+)([KMBT]?):(\d+)$", word)[0] for word in words]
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
    stems = {"warmup_steps": "lr_warmup", "decay_until": "lr_decay", "decay_steps": "lr_wsd_decay"}
    names = {key: [f"{stem}_{unit}" for unit in ("tokens", "samples", "iters")] for key, stem in stems.items()}
    # Megatron-DeepSpeed stops at train_tokens or at the other length, and only the other is the decay's default.
    if r["train_tokens"] and (other := r.first_given("train_samples", "train_iters")):
        samples = r[other] * (r.get("global_batch_size", math.inf) if other == "train_iters" else 1)
        is_sooner = r["train_tokens"] <= samples * r.get("seq_length", math.inf)
        for key in ("train.steps", "train.samples") if is_sooner else ("train.tokens",):
            r.account.drop(key, "The run's other length ends it sooner.")
        names["decay_until"].append(other)
    given = {key: r.first_given(*(name for name in each if name in r)) for key, each in names.items()}
    in_samples = any(name and not name.endswith("iters") for name in given.values())
    counts_samples = bool(in_samples or "train.ramp" in r.account.values or r["batch_size_scaling_fracs"])
    r.set("schedule.unit", "samples" if counts_samples else "steps")

    def length(amount: int, name: str, config: Config) -> int | None:
        size = config.train.global_batch if counts_samples else 1
        amount *= size if name.endswith("iters") else 1
        amount //= config.data.seq_len if name.endswith("tokens") else 1
        if name != given["decay_until"]:
            return amount
        whole = (config.train.samples if counts_samples else None) or config.train.steps * size
        amount += int(config.schedule.hold_share * whole)  # the decay's length counts from the end of the hold
        return None if amount == whole else amount

    for key, name in given.items():
        if name:
            r.set(f"schedule.{key}", functools.partial(length, r[name], name), name)


def precision(r: Recipe) -> None:
    r.set("precision.compute", "float32", remark="Neither fp16 nor bf16 is set.")
    if r["bf16"]:
        r.set("precision.reduce", "bfloat16" if r["grad_reduce_in_bf16"] else "float32", "grad_reduce_in_bf16")
    if r["loss_scale"]:
        r.set("precision.loss_scale.initial", r["loss_scale"], "loss_scale")
        r.set("precision.loss_scale.window", 0, "loss_scale")
    else:
        r.set("precision.loss_scale.initial", r["initial_loss_scale"], "initial_loss_scale")
        r.set("precision.loss_scale.window", r["loss_scale_window"], "loss_scale_window")
    if r.framework is MEGATRON and (name := r.first_given("fp8_format", "fp8_e4m3", "fp8_hybrid")):
        r.set("precision.fp8", True, name)  # NeMo has a switch of its own


def stage_layers(form: str, config: Config, is_virtual: bool) -> tuple[int, ...]:
    """`3_7_7_7`, `2x4_1x2`; for virtual stages also `2`, or `1_2`, where the first and last have the first number."""
    runs = [part.partition("x") for part in form.split("_")]
    layers = [int(size) for size, _, count in runs for _ in range(min(int(count or 1), config.model.layers))]
    if is_virtual and "x" not in form and len(layers) <= 2:
        return (layers[0], *[layers[-1]] * ((config.model.layers - 2 * layers[0]) // layers[-1]), layers[0])
    return tuple(layers)


def layout(r: Recipe) -> None:
    if fsdp := r.first_given("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2", "fsdp"):
        r.set("mesh.zero", 3, fsdp)
    elif zero := [name for name in ("zero_stage", "use_distributed_optimizer") if name in r]:
        r.set("mesh.zero", int(r[zero[0]]), zero[0])
    if (name := r.first_given("checkpoint_activations", "recompute_activations")) and "recompute_granularity" not in r:
        r.set("train.remat", "full" if name == "checkpoint_activations" else "selective", name)
    r.set("mesh.tensor", r["tensor_model_parallel_size"], "tensor_model_parallel_size")
    if name := r.first_given("num_layers_per_virtual_pipeline_stage", "num_layers_per_pipeline_stage"):
        layers = functools.partial(stage_layers, r[name], is_virtual="virtual" in name)
        if not re.fullmatch(r"[1-9]\d*(x\d+)?(_[1-9]\d*(x\d+)?)*", r[name]):
            raise ValueError
        r.set("mesh.stage_layers", lambda c: layers(c) if len(set(layers(c))) > 1 else (), name)
        r.set("mesh.virtual_stages", lambda c: max(len(layers(c)) // c.mesh.pipeline, 1), name)
    if all(isinstance(r[name], int) and r[name] > 0 for name in ("nproc_per_node", "nnodes")):
        r.set("batch.devices", r["nproc_per_node"] * r["nnodes"], "nproc_per_node", "nnodes")


def data(r: Recipe, task: str) -> None:
    name = "retriever_seq_length" if task == RETRIEVAL and "retriever_seq_length" in r else "seq_length"
    if r[name] and task != IMAGES:
        r.set("data.seq_len", r[name], name)
    if task != IMAGES:
        usual = "GPT2BPETokenizer" if task == CAUSAL else "BertWordPieceLowerCase"  # the script's default
        kind = r.get("tokenizer_type", usual if "vocab_file" in r.notes else "")
        vocabulary(r, kind, "tokenizer_model", "tensor_model_parallel_size")
    if r["mock_data"] or r["data_impl"] == "mock":
        return r.set("data.train", "synthetic", "mock_data" if r["mock_data"] else "data_impl")
    if ("split" in r or "data_path" in r.notes) and "train_weighted_split_paths" not in r:
        r.set("data.split", ",".join(re.findall(r"[^\s,]+", " ".join(map(str, r["split"])))), "split")
    for name in filter(r.first_given, ("data_path", "train_data_path", "valid_data_path")):
        words = r[name][0].split() if len(r[name]) == 1 and re.match(r"[\d.]+ ", str(r[name][0])) else r[name]
        is_weighted = len(words) > 1 and re.fullmatch(r"[\d.e-]+", str(words[0]))
        paths, weights = (words[1::2], [float(x) for x in words[::2]]) if is_weighted else (words, None)
        if all(isinstance(word, int | float) for word in words):  # empty variables have left only the weights
            paths, weights = [""], None
        blend(r, paths, weights, name, held_out=name == "valid_data_path")
        if len(paths) > 1 and not weights and name != "valid_data_path":
            r.warn(f"Megatron weighs the paths of {name} by their sizes, which are not stated. Set the weights.")
    if "train_weighted_split_paths" in r:
        weighted_splits(r)
    if not {"data.train", "data.mixture"} & {*r.account.values, *r.flags}:
        for name in filter(r.__contains__, DATA_LISTS.split()):
            r.warn(
                f"{r.entries[name]} lists the data, and is not read. So there is none yet. Give --config.data.train."
            )


def weighted_splits(r: Recipe) -> None:
    """BigScience's `NAME: WEIGHT START:END PATH, ...`, where each source has its own range of documents."""
    names = ("train_weighted_split_paths", "valid_weighted_split_paths")
    train, valid = (re.findall(r'(\S+) +([\d.]+):([\d.]+) +([^\s,"]+)', r[name] or "") for name in names)
    if not train:
        return r.warn(f"{r.entries[names[0]]} lists no data that can be read. Give --config.data.train.")
    blend(r, [path for *_, path in train], [weight.rpartition(":")[2] for weight, *_ in train], names[0])
    ranges, held_out = ({(float(start), float(end)) for _, start, end, _ in each} for each in (train, valid))
    start, end = min(ranges)
    if start or len(ranges) > 1:
        r.refuse(names[0], "jaxlm trains on the same share of each source, from its start: see data.split.")
    elif end < 1:
        last = max([end, *(stop for begin, stop in held_out if begin == end)])
        r.set("data.split", ",".join(f"{share:g}" for share in (end, last - end, 1 - last)), *names)
    if held_out == {(0, 1)}:
        blend(r, [path for *_, path in valid], None, names[1], held_out=True)


def checkpoints(r: Recipe) -> None:
    percent = r["checkpoints_at_percent"]
    extra = "extra_save_interval_checkpoints_to_keep"
    if percent:
        r.set("checkpoint.keep", r[extra] + 1, extra)
        shares = [i * percent / 100 for i in range(1, int(100 / max(percent, 0.1)) + 1) if i * percent < 100]
        r.set("checkpoint.extra_steps", lambda c: [round(x * c.train.steps) for x in shares], "checkpoints_at_percent")
    elif "save_interval" in r or "checkpoints_at_percent" in r:
        r.set("checkpoint.keep", 1 if "save_retain_interval" in r else None, "checkpoints_at_percent")
    afresh = r.first_given("finetune", "no_load_optim", "reset_iteration") or ("" if r["load_optim"] else "load_optim")
    if r["use_checkpoint_args"] and not {"model.layers", "train.init_from"} & {*r.account.values, *r.flags}:
        afresh = "use_checkpoint_args"
        if not r["load"]:
            r.refuse(afresh, "The model's shape is in a checkpoint. Give --config.train.init_from.")
    if name := r.first_given("pretrained_checkpoint", "ict_load", "bert_load", "download"):
        starting_weights(r, name)
    elif r["load"] and (afresh or r["prevent_random_weights"]):
        return starting_weights(r, "load", afresh)
    elif r["prevent_random_weights"] and "train.init_from" not in r.flags:
        r.refuse("prevent_random_weights", "The recipe names no weights to start from. Give --config.train.init_from.")
    elif r["load"] and r["load"] != str(r["save"]) and "train.init_from" not in r.flags:
        r.warn(f"{r.entries['load']} is not where it saves. To start from those weights, set train.init_from.")
    r.ignore("A run resumes from its --workdir.", "load")


def monitoring(r: Recipe) -> None:
    name = "train_validation_iters" if "train_validation_iters" in r.notes else "eval_iters"
    batches = r[name] if name in r or name == "eval_iters" else None
    if r.choose("mode", {"train": 0, "train_and_eval": 1}) == 0 or batches == 0:
        r.set("eval.every", 0, "mode", name)
    else:  # NeMo's floats are shares of the data
        r.set("eval.every", r["eval_interval"] if type(r["eval_interval"]) is int else 1000, "eval_interval", "mode")
        r.set("eval.batches", positive(batches) if type(batches) is int else None, name)
    if r["wandb_logging"] and r["wandb_project"]:
        r.set("trackers.wandb.project", r["wandb_project"], "wandb_project", "wandb_logging")
    if r["profile"]:
        r.set("trace.start", max(r["profile_step_start"], 1), "profile", "profile_step_start")
        r.set("trace.steps", max(r["profile_step_end"] - r["profile_step_start"], 1), "profile_step_end")
    elif profiler := r.first_given("nsys_profile_steps", "torch_profile_steps", "mem_profile_steps"):
        r.set("trace.start", 10)
        r.set("trace.steps", r[profiler], profiler)


def leave_to_deepspeed(r: Recipe, config: Recipe | None) -> None:
    """Megatron-DeepSpeed hands over a bare optimizer. DeepSpeed clips, scales and shards by its own config."""
    if "deepspeed_config" not in r:
        return
    if not config:
        r.warn(
            f"{r.entries['deepspeed_config']} is not read. DeepSpeed takes the clip, the loss scale and the ZeRO stage "
            "from it, and here they are the flags'. Give that file as a second source."
        )
        return
    if "clip_grad" in r and "gradient_clipping" not in config:
        r.warn(f"{r.entries['clip_grad']} has no effect under DeepSpeed. For that clip, set optimizer.clip_norm.")
    if "log_interval" in r:
        config.account.drop("train.log_every", "Megatron's log_interval says this.")
    r.ignore("That config is imported too.", "deepspeed_config")
    for key in list(r.account.values):
        if key.startswith(("optimizer.clip_norm", "precision.loss_scale.", "mesh.zero")):
            r.account.drop(key, "DeepSpeed takes this from its config, which is imported too.")


def derive(r: Recipe) -> None:
    task = objective(r)
    parts.sparse_layers(r)
    block(r, task)
    data(r, task)
    for part in (experts, parts.routing, parts.latent_attention, parts.other_parts):
        part(r)
    for part in (init, decay_and_groups, ramp, schedule, precision, layout, checkpoints, monitoring):
        part(r)


MEGATRON = Framework("Megatron", TABLE, derive, rename)
