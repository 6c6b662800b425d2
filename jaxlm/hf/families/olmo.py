"""OLMo 2, OLMo 3 and OLMoE."""

from jaxlm.hf.conversions.derived import SILU
from jaxlm.hf.conversions.experts import pooled_aux_loss
from jaxlm.hf.conversions.layers import alternating_windows
from jaxlm.hf.conversions.rotation import ROTATION, rotation_by_layer_type
from jaxlm.hf.families.family import Family
from jaxlm.hf.families.llama import (
    ATTENTION_BIAS,
    BRANCH_NORMS,
    COMMON_KEYS,
    EXPERT_NAMES,
    LLAMA_KEYS,
    LLAMA_NAMES,
    STACKED_EXPERTS,
)

OLMO_KEYS = ATTENTION_BIAS | {"vocab_size": (50_304, "vocab_size"), "rms_norm_eps": (1e-5, "norm_eps")}
WHOLE_QK_NORM = {"qk_norm": True, "qk_norm_across_heads": True}

OLMO2 = Family(
    "OLMo 2",
    "Olmo2ForCausalLM",
    LLAMA_KEYS | OLMO_KEYS,
    LLAMA_NAMES | BRANCH_NORMS,
    (SILU, ROTATION),
    fixed=WHOLE_QK_NORM | {"pre_norm": False, "branch_norm": True},
)
OLMO3 = Family(
    "OLMo 3",
    "Olmo3ForCausalLM",
    OLMO2.keys,
    OLMO2.names,
    (SILU, alternating_windows(4096, period=4), rotation_by_layer_type(500_000.0)),
    fixed=OLMO2.fixed,
)
OLMOE = Family(
    "OLMoE",
    "OlmoeForCausalLM",
    COMMON_KEYS
    | OLMO_KEYS
    | {
        "hidden_size": (2048, "width"),
        "intermediate_size": (2048, "mlp_width"),
        "num_hidden_layers": (16, "layers"),
        "num_attention_heads": (16, "heads"),
        "max_position_embeddings": (4096, "max_positions"),
        "num_experts": (64, "moe.experts"),
        "num_experts_per_tok": (8, "moe.top_k"),
        "norm_topk_prob": (False, "moe.normalize"),
    },
    LLAMA_NAMES | EXPERT_NAMES,
    (SILU, ROTATION, pooled_aux_loss(0.01)),
    fixed=WHOLE_QK_NORM,
    only={"clip_qkv": None},
    aliases={"num_local_experts": "num_experts"},
    heads_divide_width=True,
    stacked_names=STACKED_EXPERTS,
)
