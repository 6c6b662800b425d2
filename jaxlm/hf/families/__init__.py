"""The families of transformers that our block can be: what their settings mean, and what they call each weight."""

from jaxlm.hf.families import deepseek, encoders, gemma, gpt, llama, olmo, qwen

# By `model_type`. An export takes the first that fits, so a new family goes after those that are here.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gpt_neox": gpt.GPT_NEOX,
    "gpt2": gpt.GPT2,
    "bert": encoders.BERT,
    "distilbert": encoders.DISTILBERT,
    "vit": encoders.VIT,
    "qwen3_moe": qwen.QWEN3_MOE,
    "olmoe": olmo.OLMOE,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "phi3": llama.PHI3,
    "granite": llama.GRANITE,
    "smollm3": llama.SMOLLM3,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gpt_oss": gpt.GPT_OSS,
}
SYNONYMS = {"kimi_k2": "deepseek_v3"}
WITH_VISION = {"gemma3": "gemma3_text"}  # the family of its `text_config`
