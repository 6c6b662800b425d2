"""Megatron Core's options for newer models: routing, latent attention, and layers of several kinds."""

import ast
import math
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.hf.conversions.layers import every_nth, rope_pattern, shortest_period
from jaxlm.hf.conversions.rotation import mscale
from jaxlm.importers.recipe import Recipe

MOST_LAYERS = 4096
YARN_KEYS = {"original_length": "original_max_position_embeddings", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}


def evaluated(node: ast.expr) -> Any:
    """Sums and multiples of lists, such as `[0]*3+[1]*58`. Megatron hands these to `eval`."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left = evaluated(node.left)
    right = evaluated(node.right)
    if isinstance(node.op, ast.Add):
        return left + right
    sizes = [each if isinstance(each, int) else len(each) for each in (left, right)]
    if not isinstance(node.op, ast.Mult) or math.prod(sizes) > MOST_LAYERS:
        raise ValueError
    return left * right


def frequency(r: Recipe, name: str) -> int | list[int]:
    """A period, or 0 or 1 for each layer."""
    text = str(r[name]).strip("'\"")  # a YAML file may quote it for the shell
    try:
        value = evaluated(ast.parse(text[: 8 * MOST_LAYERS], mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError from None
    if type(value) is int and 0 < value <= MOST_LAYERS:
        return value
    if not isinstance(value, list) or not value or set(value) - {0, 1}:
        raise ValueError
    layers = r.account.values.get("model.layers")
    if layers not in (None, len(value)):
        raise ConfigError(f"{r.entries[name]} lists {len(value)} layers, and the model has {layers}. Make them agree.")
    return value


def sparse_layers(r: Recipe) -> None:
    name = "moe_layer_freq"
    if name not in r or (listed := frequency(r, name)) == 1:
        return
    if isinstance(listed, int):
        return r.refuse(name, "With a number, Megatron's first layer is sparse. Ours count from the nth.", "model.moe")
    sparse = [layer for layer, is_sparse in enumerate(listed) if is_sparse]
    for every in range(1, len(listed) + 1) if sparse else ():
        if sparse == [layer for layer in range(sparse[0], len(listed)) if (layer + 1) % every == 0]:
            r.set("model.moe.every", every, name)
            return r.set("model.moe.dense_layers", sparse[0] if sparse[0] >= every else 0, name)
    r.refuse(name, "jaxlm has dense layers first, and then every nth layer sparse.", "model.moe")


def has_dense_layers(r: Recipe) -> bool:
    values = r.account.values
    return bool(values.get("model.moe.dense_layers")) or values.get("model.moe.every", 1) != 1


def routing(r: Recipe) -> None:
    is_sigmoid = r.account.values.get("model.moe.scores") == "sigmoid"
    if is_sigmoid:
        r.account.drop("model.moe.normalize", "Megatron always normalises two or more sigmoid gates.")
    name = "moe_router_load_balancing_type"
    if name in r and r.choose(name, {"aux_loss": 1, "seq_aux_loss": 1, "none": 0}, "model.moe") == 0:
        r.account.drop("model.moe.aux_weight", f"{name} is none.")
        r.set("model.moe.aux_weight", 0.0, name)
    if r["moe_router_enable_expert_bias"]:
        r.set("model.moe.balance_bias", True, "moe_router_enable_expert_bias")
        r.set("model.moe.balance_rate", r["moe_router_bias_update_rate"], "moe_router_bias_update_rate")

    has_biases = r.account.values["model.mlp_bias"] and (r["num_experts"] or 0) > 1
    if has_biases and not r.first_given("deepspeed", "moe_loss_weight"):
        r.warn(
            "Megatron Core 0.16 gives the router a bias too, unless disable_bias_linear is set. "
            "For that, add --config.model.moe.router_bias=True."
        )

    name = "moe_shared_expert_intermediate_size"
    width = r["moe_ffn_hidden_size"] or r["ffn_hidden_size"]
    if r[name] and width and r[name] % width == 0:
        r.set("model.moe.shared_experts", r[name] // width, name)
    elif r[name]:
        r.refuse(name, "It must be a multiple of a stated moe_ffn_hidden_size or ffn_hidden_size.", "model.moe")

    names = ("moe_router_num_groups", "moe_router_group_topk")
    groups, kept = (r[name] for name in names)
    if not kept or kept == groups:
        return
    if r.account.values["model.moe.top_k"] // kept == 2 and groups and (is_sigmoid or r["moe_router_pre_softmax"]):
        r.set("model.moe.groups", groups, *names)
        r.set("model.moe.top_groups", kept, *names)
    else:
        reason = (
            "jaxlm rates each of moe_router_num_groups by its two best scores. Megatron does so only where "
            "moe_router_topk is twice this, and the sigmoid or softmax comes first."
        )
        r.refuse(names[1], reason, "model.moe")


def latent_attention(r: Recipe) -> None:
    name = "multi_latent_attention"
    values = r.account.values
    if not r[name]:
        if r["rope_type"] not in (None, "rope"):
            r.refuse("rope_type", "It is read only with multi_latent_attention. Set model.rope_scaling.")
        if r["rotary_scaling_factor"] != 1:
            r.refuse("rotary_scaling_factor", "It is read only with multi_latent_attention. Set model.rope_scaling.")
        return
    if not (r["qk_layernorm"] and values["model.norm"] == "rms" and values["model.positions"] == "rope"):
        return r.refuse(name, "jaxlm has it with qk_layernorm, RMSNorm and rotary positions.")
    if not r["kv_lora_rank"]:
        return r.refuse(name, "It needs kv_lora_rank, whose default differs between Megatron's flags and its classes.")
    for key in ("attention_norms", "head_dim", "kv_heads", "qkv_bias"):
        r.account.drop(f"model.{key}", "Latent attention has norms and sizes of its own, and no Q/K/V biases.")
    head_dim = r["qk_head_dim"] + r["qk_pos_emb_head_dim"]
    r.set("model.head_dim", head_dim, "qk_head_dim", "qk_pos_emb_head_dim")
    r.set("model.mla.kv_rank", r["kv_lora_rank"], name, "kv_lora_rank")
    r.set("model.mla.query_rank", r["q_lora_rank"], "q_lora_rank")
    r.set("model.mla.rope_dim", r["qk_pos_emb_head_dim"], "qk_pos_emb_head_dim")
    r.set("model.mla.value_dim", r["v_head_dim"], "v_head_dim")
    r.set("model.mla.norm_eps", values["model.norm_eps"], "qk_layernorm")

    factor = r["rotary_scaling_factor"]
    of_scores = mscale(factor, r["mscale_all_dim"])
    if of_scores != 1:
        r.set("model.attention_scale", of_scores**2 / math.sqrt(head_dim), "mscale_all_dim")
    if r.choose("rope_type", {"rope": 0, "yarn": 1}) != 0 and factor != 1:
        r.set("model.rope_scaling.kind", "yarn", "rope_type", "rotary_scaling_factor")
        r.set("model.rope_scaling.factor", factor, "rotary_scaling_factor")
        r.set("model.rope_scaling.attention_factor", mscale(factor, r["mscale"]) / of_scores, "mscale")
        for ours, theirs in YARN_KEYS.items():
            r.set(f"model.rope_scaling.{ours}", r[theirs], theirs)


def layer_letters(r: Recipe, name: str, usual: str, nth: str, listed: str) -> str:
    """A number marks every nth layer. In a list, 0 and 1 stand for the two letters of `listed`."""
    value = frequency(r, name)
    return every_nth(value, usual, nth, value) if isinstance(value, int) else "".join(listed[x] for x in value)


def other_parts(r: Recipe) -> None:
    if r["window_attn_skip_freq"] and r.account.values.get("model.sliding_window"):
        letters = layer_letters(r, "window_attn_skip_freq", "L", "G", listed="GL")
        r.set("model.window_pattern", shortest_period(letters), "window_attn_skip_freq")
    if r["no_rope_freq"] and r["multi_latent_attention"]:
        r.ignore("Megatron's latent attention rotates in every layer.", "no_rope_freq")
    elif r["no_rope_freq"]:
        r.set("model.rope_pattern", rope_pattern(layer_letters(r, "no_rope_freq", "R", "N", "RN")), "no_rope_freq")
    name = "rotary_seq_len_interpolation_factor"
    if r[name] not in (None, 1) and (r["use_rope_scaling"] or r["multi_latent_attention"]):
        r.refuse(name, "jaxlm has it only as the one scaling of plain attention.")
    elif r[name] not in (None, 1):
        r.set("model.rope_scaling.kind", "linear", name)
        r.set("model.rope_scaling.factor", r[name], name)
    if r["mtp_num_layers"]:
        r.set("model.mtp.depth", r["mtp_num_layers"], "mtp_num_layers")
        r.set("model.mtp.weight", r["mtp_loss_scaling_factor"], "mtp_loss_scaling_factor")
