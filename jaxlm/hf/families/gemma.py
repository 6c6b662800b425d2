"""Gemma 2, and the text model of Gemma 3."""

from jaxlm.hf.conversions.derived import EMBEDDING_TIMES_ROOT_WIDTH, SCORES_OVER_ROOT, activation
from jaxlm.hf.conversions.layers import alternating_windows
from jaxlm.hf.conversions.rotation import ROTATION, rotation_by_layer_type
from jaxlm.hf.conversions.tensors import GAIN_LESS_ONE
from jaxlm.hf.families.family import NOT_READ, Family
from jaxlm.hf.families.llama import ATTENTION_BIAS, BRANCH_NORMS, LLAMA_KEYS, LLAMA_NAMES

GEMMA_KEYS = {
    **LLAMA_KEYS,
    **ATTENTION_BIAS,
    "hidden_size": (2304, "width"),
    "intermediate_size": (9216, "mlp_width"),
    "num_hidden_layers": (26, "layers"),
    "num_attention_heads": (8, "heads"),
    "num_key_value_heads": (4, "kv_heads"),
    "head_dim": (256, "head_dim"),
    "tie_word_embeddings": (True, "tie_embeddings"),
}
GEMMA_NAMES = LLAMA_NAMES | BRANCH_NORMS | {"mlp_norm": "pre_feedforward_layernorm"}
GEMMA = (activation("hidden_activation", "gelu_pytorch_tanh"), EMBEDDING_TIMES_ROOT_WIDTH, SCORES_OVER_ROOT)

GEMMA2 = Family(
    "Gemma 2",
    "Gemma2ForCausalLM",
    GEMMA_KEYS
    | {
        "vocab_size": (256_000, "vocab_size"),
        "max_position_embeddings": (8192, "max_positions"),
        "attn_logit_softcapping": (50.0, "attention_softcap"),
        "final_logit_softcapping": (30.0, "logit_softcap"),
    },
    GEMMA_NAMES,
    (*GEMMA, alternating_windows(4096, period=2), ROTATION),
    fixed={"branch_norm": True},
    only={"use_bidirectional_attention": False},
    unread={"hidden_act|sliding_window_size": NOT_READ},
    heads_divide_width=True,
    recodings=(GAIN_LESS_ONE,),
)
GEMMA3 = Family(
    "Gemma 3",
    "Gemma3ForCausalLM",
    GEMMA_KEYS
    | {
        "vocab_size": (262_208, "vocab_size"),
        "max_position_embeddings": (131_072, "max_positions"),
        "final_logit_softcapping": (None, "logit_softcap"),
    },
    GEMMA_NAMES,
    (
        *GEMMA,
        alternating_windows(4096, period=6, period_key="sliding_window_pattern"),
        rotation_by_layer_type(1e6, "rope_local_base_freq", 10_000.0),
    ),
    fixed={"branch_norm": True, "qk_norm": True},
    only={"use_bidirectional_attention": False, "attn_logit_softcapping": None},  # transformers never applies that cap
    unread={"hidden_act": NOT_READ},
    heads_divide_width=True,
    recodings=(GAIN_LESS_ONE,),
)
