"""Qwen2, Qwen3 and Qwen3-MoE."""

from jaxlm.hf.conversions.derived import SILU
from jaxlm.hf.conversions.experts import LISTED_DENSE_LAYERS, pooled_aux_loss
from jaxlm.hf.conversions.layers import LATER_WINDOWS, SWITCHED_WINDOW
from jaxlm.hf.conversions.rotation import ROTATION
from jaxlm.hf.families.family import NOT_READ, Family
from jaxlm.hf.families.llama import ATTENTION_BIAS, EXPERT_NAMES, LLAMA_KEYS, LLAMA_NAMES, STACKED_EXPERTS

QWEN_KEYS = LLAMA_KEYS | {
    "vocab_size": (151_936, "vocab_size"),
    "intermediate_size": (22_016, "mlp_width"),
    "num_key_value_heads": (32, "kv_heads"),
    "max_position_embeddings": (32_768, "max_positions"),
}

QWEN2 = Family(
    "Qwen2",
    "Qwen2ForCausalLM",
    QWEN_KEYS,
    LLAMA_NAMES,
    (SILU, ROTATION, LATER_WINDOWS),
    fixed={"qkv_bias": True},
    is_lenient=True,
)
QWEN3 = Family(
    "Qwen3",
    "Qwen3ForCausalLM",
    QWEN_KEYS | ATTENTION_BIAS | {"head_dim": (128, "head_dim")},
    LLAMA_NAMES,
    (SILU, ROTATION, LATER_WINDOWS),
    fixed={"qk_norm": True},
    is_lenient=True,
)
QWEN3_MOE = Family(
    "Qwen3-MoE",
    "Qwen3MoeForCausalLM",
    QWEN_KEYS
    | ATTENTION_BIAS
    | {
        "hidden_size": (2048, "width"),
        "intermediate_size": (6144, "mlp_width"),
        "num_hidden_layers": (24, "layers"),
        "num_key_value_heads": (4, "kv_heads"),
        "num_experts": (128, "moe.experts"),
        "num_experts_per_tok": (8, "moe.top_k"),
        "moe_intermediate_size": (768, "moe.mlp_width"),
        "decoder_sparse_step": (1, "moe.every"),
        "norm_topk_prob": (False, "moe.normalize"),
    },
    LLAMA_NAMES | EXPERT_NAMES,
    (SILU, ROTATION, SWITCHED_WINDOW, LISTED_DENSE_LAYERS, pooled_aux_loss(0.001)),
    fixed={"qk_norm": True},
    only={"use_qk_norm": True},  # as Qwen3-Coder states
    unread={"max_window_layers": NOT_READ},
    aliases={"num_local_experts": "num_experts"},
    stacked_names=STACKED_EXPERTS,
)
