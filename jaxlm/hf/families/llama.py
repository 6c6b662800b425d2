"""Llama, and the families that differ from it in a few options."""

from jaxlm.hf.conversions.derived import LOGITS_DIVIDED, SILU
from jaxlm.hf.conversions.layers import UNROTATED_LAYERS
from jaxlm.hf.conversions.rotation import LONGROPE, ROTATION, rotation
from jaxlm.hf.families.family import ATTENTION_BIASES, NOT_READ, QKV, Family

COMMON_KEYS = {
    "vocab_size": (32_000, "vocab_size"),
    "hidden_size": (4096, "width"),
    "intermediate_size": (11_008, "mlp_width"),
    "num_hidden_layers": (32, "layers"),
    "num_attention_heads": (32, "heads"),
    "num_key_value_heads": (None, "kv_heads"),
    "max_position_embeddings": (2048, "max_positions"),
    "rms_norm_eps": (1e-6, "norm_eps"),
    "tie_word_embeddings": (False, "tie_embeddings"),
    "initializer_range": (0.02, "init_std"),
    "attention_dropout": (0.0, "attention_dropout"),
}
LLAMA_KEYS = COMMON_KEYS | {"head_dim": (None, "head_dim")}
ATTENTION_BIAS = {"attention_bias": (False, *ATTENTION_BIASES)}
BIASES = ATTENTION_BIAS | {"mlp_bias": (False, "mlp_bias")}

LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "layers": "layers",
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
BRANCH_NORMS = {"attention_branch_norm": "post_attention_layernorm", "mlp_branch_norm": "post_feedforward_layernorm"}
EXPERT_NAMES = {
    "mlp.router": "mlp.gate",
    "mlp.experts.gate": "mlp.experts.{}.gate_proj",
    "mlp.experts.up": "mlp.experts.{}.up_proj",
    "mlp.experts.down": "mlp.experts.{}.down_proj",
}
STACKED_EXPERTS = {
    "mlp.router": "mlp.gate",
    "mlp.experts.gate.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.up.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.down.weight": "mlp.experts.down_proj",
}

LLAMA = Family(
    "Llama",
    "LlamaForCausalLM",
    LLAMA_KEYS | BIASES,
    LLAMA_NAMES,
    (SILU, ROTATION),
    is_lenient=True,
    heads_divide_width=True,
)
MISTRAL = Family(
    "Mistral",
    "MistralForCausalLM",
    LLAMA_KEYS
    | {
        "intermediate_size": (14_336, "mlp_width"),
        "num_key_value_heads": (8, "kv_heads"),
        "max_position_embeddings": (131_072, "max_positions"),
        "sliding_window": (4096, "sliding_window"),
    },
    LLAMA_NAMES,
    (SILU, ROTATION),
    is_lenient=True,
)
MIXTRAL = Family(
    "Mixtral",
    "MixtralForCausalLM",
    {
        **MISTRAL.keys,
        "sliding_window": (None, "sliding_window"),
        "rms_norm_eps": (1e-5, "norm_eps"),
        "num_local_experts": (8, "moe.experts"),
        "num_experts_per_tok": (2, "moe.top_k"),
        "router_aux_loss_coef": (0.001, "moe.aux_weight"),
    },
    LLAMA_NAMES
    | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up": "block_sparse_moe.experts.{}.w3",
    },
    (SILU, rotation(1e6)),
    fixed={"moe.normalize": True},
    only={"router_jitter_noise": 0},
    is_lenient=True,
    stacked_names=STACKED_EXPERTS,
)
PHI3 = Family(
    "Phi-3",
    "Phi3ForCausalLM",
    COMMON_KEYS
    | {
        "vocab_size": (32_064, "vocab_size"),
        "hidden_size": (3072, "width"),
        "intermediate_size": (8192, "mlp_width"),
        "max_position_embeddings": (4096, "max_positions"),
        "rms_norm_eps": (1e-5, "norm_eps"),
        "sliding_window": (None, "sliding_window"),
        "resid_pdrop": (0.0, "residual_dropout"),
    },
    LLAMA_NAMES | dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj"),
    (SILU, LONGROPE),
    only={"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
    | {"full_attn_mod": 1, "interpolate_factor": 1},
    unread={"embd_pdrop": NOT_READ},
    own_code="modeling_phi3.Phi3ForCausalLM",
    heads_divide_width=True,
)
GRANITE = Family(
    "Granite",
    "GraniteForCausalLM",
    LLAMA_KEYS
    | BIASES
    | {
        "embedding_multiplier": (1.0, "embedding_multiplier"),
        "residual_multiplier": (1.0, "residual_multiplier"),
        "attention_multiplier": (1.0, "attention_scale"),
    },
    LLAMA_NAMES,
    (SILU, ROTATION, LOGITS_DIVIDED),
)
SMOLLM3 = Family(
    "SmolLM3",
    "SmolLM3ForCausalLM",
    LLAMA_KEYS
    | BIASES
    | {
        "vocab_size": (128_256, "vocab_size"),
        "hidden_size": (2048, "width"),
        "num_hidden_layers": (36, "layers"),
        "num_attention_heads": (16, "heads"),
        "num_key_value_heads": (4, "kv_heads"),
        "max_position_embeddings": (32_768, "max_positions"),
        "tie_word_embeddings": (True, "tie_embeddings"),
    },
    LLAMA_NAMES,
    (SILU, rotation(2e6), UNROTATED_LAYERS),
    unread={"max_window_layers": NOT_READ},
)
