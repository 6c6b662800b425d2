"""GPT-2, GPT-NeoX and gpt-oss."""

from jaxlm.hf.conversions.derived import GELU, activation
from jaxlm.hf.conversions.experts import pooled_aux_loss
from jaxlm.hf.conversions.layers import alternating_windows
from jaxlm.hf.conversions.rotation import ORIGINAL, rotation
from jaxlm.hf.families.family import ATTENTION_BIASES, CLASSIC, NOT_READ, QKV, Family
from jaxlm.hf.families.llama import LLAMA_KEYS, LLAMA_NAMES

GPT2 = Family(
    "GPT-2",
    "GPT2LMHeadModel",
    {
        "vocab_size": (50_257, "vocab_size"),
        "n_embd": (768, "width"),
        "n_layer": (12, "layers"),
        "n_head": (12, "heads"),
        "n_inner": (None, "mlp_width"),
        "n_positions": (1024, "max_positions"),
        "layer_norm_epsilon": (1e-5, "norm_eps"),
        "tie_word_embeddings": (True, "tie_embeddings"),
        "initializer_range": (0.02, "init_std"),
        "embd_pdrop": (0.1, "embedding_dropout"),
        "resid_pdrop": (0.1, "residual_dropout"),
        "attn_pdrop": (0.1, "attention_dropout"),
    },
    {
        "embedding": "wte",
        "position_embedding": "wpe",
        "layers": "h",
        "attention_norm": "ln_1",
        **dict.fromkeys(QKV, "attn.c_attn"),
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    (activation("activation_function", "gelu_new"),),
    fixed=CLASSIC | {"qkv_bias": True},
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    aliases={
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    is_lenient=True,
    heads_divide_width=True,
    prefix="transformer.",
    transposed=False,
)
GPT_NEOX = Family(
    "GPT-NeoX",
    "GPTNeoXForCausalLM",
    {
        "vocab_size": (50_432, "vocab_size"),
        "hidden_size": (6144, "width"),
        "num_hidden_layers": (44, "layers"),
        "num_attention_heads": (64, "heads"),
        "intermediate_size": (24_576, "mlp_width"),
        "max_position_embeddings": (2048, "max_positions"),
        "layer_norm_eps": (1e-5, "norm_eps"),
        "use_parallel_residual": (True, "parallel_residual"),
        "attention_bias": (True, *ATTENTION_BIASES),
        "tie_word_embeddings": (False, "tie_embeddings"),
        "initializer_range": (0.02, "init_std"),
        "hidden_dropout": (0.0, "residual_dropout", "embedding_dropout"),
        "attention_dropout": (0.0, "attention_dropout"),
    },
    {
        "embedding": "embed_in",
        "layers": "layers",
        "attention_norm": "input_layernorm",
        **dict.fromkeys(QKV, "attention.query_key_value"),
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
    (GELU, rotation(fraction=0.25)),
    fixed={"norm": "layer", "gated_mlp": False, "mlp_bias": True},
    aliases={"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    exports_aliases=True,  # all that transformers 4 reads
    is_lenient=True,
    heads_divide_width=True,
    prefix="gpt_neox.",
    interleaved="heads",
)
GPT_OSS = Family(
    "gpt-oss",
    "GptOssForCausalLM",
    LLAMA_KEYS
    | {
        "vocab_size": (201_088, "vocab_size"),
        "hidden_size": (2880, "width"),
        "intermediate_size": (2880, "mlp_width"),
        "num_hidden_layers": (36, "layers"),
        "num_attention_heads": (64, "heads"),
        "num_key_value_heads": (8, "kv_heads"),
        "head_dim": (64, "head_dim"),
        "max_position_embeddings": (131_072, "max_positions"),
        "rms_norm_eps": (1e-5, "norm_eps"),
        "attention_bias": (True, *ATTENTION_BIASES),
        "num_local_experts": (128, "moe.experts"),
        "num_experts_per_tok": (4, "moe.top_k"),
    },
    LLAMA_NAMES
    | {
        "attention.sinks.bias": "self_attn.sinks",
        "mlp.router": "mlp.router",
        "mlp.experts.gate.weight": "mlp.experts.gate_up_proj",
        "mlp.experts.up.weight": "mlp.experts.gate_up_proj",
        "mlp.experts.gate.bias": "mlp.experts.gate_up_proj_bias",
        "mlp.experts.up.bias": "mlp.experts.gate_up_proj_bias",
        "mlp.experts.down.weight": "mlp.experts.down_proj",
        "mlp.experts.down.bias": "mlp.experts.down_proj_bias",
    },
    (
        alternating_windows(128, period=2),
        rotation(150_000.0, scaling={"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}),
        pooled_aux_loss(0.001),
    ),
    fixed={"activation": "clamped_swiglu", "mlp_bias": True, "attention_sinks": True}
    | {"moe.router_bias": True, "moe.normalize": True},
    only={"swiglu_limit": 7, "swiglu_alpha": 1.702, "hidden_act": "silu"},
    unread={"experts_per_token|initial_context_length": NOT_READ},
    aliases={"num_experts": "num_local_experts"},
    interleaved="outputs",
    stacks_transposed=False,
)
