"""The sizes and options of published models, spelt as their `config.json` files spell them. None is complete."""

SLIDING, FULL = "sliding_attention", "full_attention"


def sizes(kind, vocab, width, mlp, layers, heads, kv_heads, context, **others):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    values = dict(zip(names, (vocab, width, mlp, layers, heads), strict=True))
    values |= dict(num_key_value_heads=kv_heads, max_position_embeddings=context)
    return dict(model_type=kind, torch_dtype="bfloat16", use_cache=True, **values, **others)


def yarn(factor, length, **others):
    return dict(factor=factor, original_max_position_embeddings=length, **others)


DEEPSEEK = dict(
    auto_map=dict(AutoModelForCausalLM="modeling_deepseek.DeepseekV3ForCausalLM"), attention_bias=False, ep_size=1,
    moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True, kv_lora_rank=512,
    qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
)  # fmt: skip
MOONSHOT = DEEPSEEK | dict(
    aux_loss_alpha=0.001, seq_aux=True, n_group=1, topk_group=1, first_k_dense_replace=1, num_nextn_predict_layers=0
)
MSCALES = dict(type="yarn", mscale=1.0, mscale_all_dim=1.0)
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])

PUBLISHED = {
    "DeepSeek-V3": sizes(
        "deepseek_v3", 129_280, 7168, 18_432, 61, 128, 128, 163_840, **DEEPSEEK, num_nextn_predict_layers=1,
        rope_scaling=yarn(40, 4096, beta_fast=32, beta_slow=1, **MSCALES), quantization_config=FP8,
    ),
    "Moonlight-16B-A3B": sizes(
        "deepseek_v3", 163_840, 2048, 11_264, 27, 16, 16, 8192, **MOONSHOT, q_lora_rank=None, n_routed_experts=64,
        n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408, routed_scaling_factor=2.446,
        rope_theta=50_000.0, rms_norm_eps=1e-5,
    ),
    "Kimi-K2": sizes(
        "kimi_k2", 163_840, 7168, 18_432, 61, 64, 64, 131_072, **MOONSHOT, n_routed_experts=384, pretraining_tp=1,
        rope_scaling=yarn(32.0, 4096, beta_fast=1.0, beta_slow=1.0, **MSCALES), quantization_config=FP8,
    ),
    "gpt-oss-20b": sizes(
        "gpt_oss", 201_088, 2880, 2880, 24, 64, 8, 131_072, head_dim=64, num_local_experts=32, experts_per_token=4,
        hidden_act="silu", initial_context_length=4096, layer_types=[SLIDING, FULL] * 12, swiglu_limit=7.0,
        rope_scaling=yarn(32.0, 4096, rope_type="yarn", truncate=False), router_aux_loss_coef=0.9,
        quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"]),
    ),
    "Qwen3-30B-A3B": sizes(
        "qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, 40_960, head_dim=128, num_experts=128, norm_topk_prob=True,
        mlp_only_layers=[], max_window_layers=48, sliding_window=None, use_sliding_window=False, rope_scaling=None,
        rope_theta=1e6,
    ),
    "OLMoE-1B-7B": sizes("olmoe", 50_304, 2048, 1024, 16, 16, 16, 4096, clip_qkv=None, output_router_logits=False),
    "OLMo-2-1B": sizes("olmo2", 100_352, 2048, 8192, 16, 16, 16, 4096, rope_theta=500_000),
    "OLMo-3-7B": sizes(
        "olmo3", 100_278, 4096, 11_008, 32, 32, 32, 65_536, layer_types=[*[SLIDING] * 3, FULL] * 8,
        rope_theta=500_000, rope_scaling=yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2079441541679836),
    ),
    "gemma-2-27b": sizes(
        "gemma2", 256_000, 4608, 36_864, 46, 32, 16, 8192, head_dim=128, query_pre_attn_scalar=144,
        hidden_act="gelu_pytorch_tanh", sliding_window_size=4096, cache_implementation="hybrid",
    ),
    "gemma-3-1b": sizes(
        "gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 32_768, sliding_window=512, sliding_window_pattern=6,
        rope_local_base_freq=10_000, attn_logit_softcapping=None, final_logit_softcapping=None,
    ),
    "gemma-3-4b": dict(
        model_type="gemma3", boi_token_index=255_999, mm_tokens_per_image=256, eos_token_id=[1, 106],
        text_config=dict(
            model_type="gemma3_text", hidden_size=2560, intermediate_size=10_240, num_hidden_layers=34,
            sliding_window=1024, rope_scaling=dict(rope_type="linear", factor=8.0),
        ),
        vision_config=dict(model_type="siglip_vision_model", hidden_size=1152),
    ),
    "Phi-3-mini-4k": sizes(
        "phi3", 32_064, 3072, 8192, 32, 32, 32, 4096, sliding_window=2047, attention_bias=False, embd_pdrop=0.0,
        auto_map=dict(AutoModelForCausalLM="modeling_phi3.Phi3ForCausalLM"), original_max_position_embeddings=4096,
    ),
    "Phi-4-mini": sizes(
        "phi3", 200_064, 3072, 8192, 32, 24, 8, 131_072, partial_rotary_factor=0.75, tie_word_embeddings=True,
        full_attn_mod=1, interpolate_factor=1, lm_head_bias=False, mlp_bias=False, sliding_window=262_144,
        rope_scaling=dict(type="longrope", short_factor=[1.0] * 48, long_factor=[2.0] * 48),
    ),
    "granite-3.1-2b": sizes(
        "granite", 49_155, 2048, 8192, 40, 32, 8, 131_072, attention_multiplier=0.015625, embedding_multiplier=12.0,
        residual_multiplier=0.22, logits_scaling=8.0, tie_word_embeddings=True,
    ),
    "SmolLM3-3B": sizes(
        "smollm3", 128_256, 2048, 11_008, 36, 16, 4, 65_536, layer_types=[FULL] * 36, no_rope_layers=[1, 1, 1, 0] * 9,
        max_window_layers=28, pretraining_tp=2, sliding_window=None, use_sliding_window=False,
    ),
}  # fmt: skip
