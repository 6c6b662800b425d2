"""DeepSeek-V3, which Moonlight and Kimi K2 are too."""

from jaxlm.hf.conversions.derived import HEAD_IN_TWO_PARTS, SILU
from jaxlm.hf.conversions.experts import GROUPS, SEQUENCE_AUX_LOSS, SHARED_EXPERTS
from jaxlm.hf.conversions.rotation import ROTATION, YARN_SCALES_SCORES
from jaxlm.hf.conversions.tensors import INTERLEAVED_KEY, INTERLEAVED_QUERIES
from jaxlm.hf.families.family import Family
from jaxlm.hf.families.llama import COMMON_KEYS, EXPERT_NAMES, LLAMA_NAMES, STACKED_EXPERTS

DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    "DeepseekV3ForCausalLM",
    COMMON_KEYS
    | {
        "vocab_size": (129_280, "vocab_size"),
        "hidden_size": (7168, "width"),
        "intermediate_size": (18_432, "mlp_width"),
        "num_hidden_layers": (61, "layers"),
        "num_attention_heads": (128, "heads"),
        "num_key_value_heads": (128, "kv_heads"),
        "max_position_embeddings": (4096, "max_positions"),
        "kv_lora_rank": (512, "mla.kv_rank"),
        "q_lora_rank": (1536, "mla.query_rank"),
        "qk_rope_head_dim": (64, "mla.rope_dim"),
        "v_head_dim": (128, "mla.value_dim"),
        "n_routed_experts": (256, "moe.experts"),
        "num_experts_per_tok": (8, "moe.top_k"),
        "moe_intermediate_size": (2048, "moe.mlp_width"),
        "first_k_dense_replace": (3, "moe.dense_layers"),
        "norm_topk_prob": (True, "moe.normalize"),
        "routed_scaling_factor": (2.5, "moe.gate_scale"),
        "num_nextn_predict_layers": (1, "mtp.depth"),
    },
    LLAMA_NAMES
    | EXPERT_NAMES
    | {
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_latent_norm": "self_attn.q_a_layernorm",
        "attention.query": "self_attn.q_b_proj",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_latent_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
        "mlp.balance.bias": "mlp.gate.e_score_correction_bias",
        **{f"mlp.shared.{name}": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
        "mtp.embedding_norm": "enorm",
        "mtp.hidden_norm": "hnorm",
        "mtp.projection": "eh_proj",
        "mtp.final_norm": "shared_head.norm",
        "mtp.embedding": "embed_tokens",  # this and the next are copies of the model's
        "mtp.head": "shared_head.head",
    },
    (SILU, HEAD_IN_TWO_PARTS, ROTATION, YARN_SCALES_SCORES, GROUPS, SHARED_EXPERTS, SEQUENCE_AUX_LOSS),
    fixed={"moe.scores": "sigmoid", "moe.balance_bias": True},
    only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "seq_aux": True}
    | {"attention_bias": False},
    unread={
        "ep_size": "It chooses how the same function is computed.",
        "head_dim|qk_head_dim": "It follows from the two parts of a head.",
        "rope_interleave": "It says in which order the stored weights are, and those are read accordingly.",
    },
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    own_code="modeling_deepseek.DeepseekV3ForCausalLM",
    recodings=(INTERLEAVED_QUERIES, INTERLEAVED_KEY),
    stacked_names=STACKED_EXPERTS,
    names_without={"attention.query_down": {"attention.query": "self_attn.q_proj"}},
    mtp_layer=61,
)
