"""Checks the `lora` section, and reads its patterns."""

import re

from jaxlm.base.errors import ConfigError
from jaxlm.config.optimizer import check_pattern
from jaxlm.config.schema import Config, LoraConfig

ALL_LINEAR = r"^(?!.*\.experts\.)"
QKV = r"attention\.(query|key|value)\."
PLAIN_MLP = r"mlp\.(shared\.|reserve\.)?"
# What PEFT's recipes call the modules.
PEFT_NAMES = {
    "all-linear": ALL_LINEAR,
    "q_proj": r"attention\.query\.",
    "k_proj": r"attention\.key\.",
    "v_proj": r"attention\.value\.",
    "o_proj": r"attention\.out\.",
    **dict.fromkeys(("c_attn", "qkv_proj", "query_key_value"), QKV),
    "c_proj": r"(attention\.out|mlp\.down)\.",
    "dense": r"attention\.out\.",
    "q_a_proj": r"attention\.query_down\.",
    "q_b_proj": r"attention\.query\.",
    "kv_a_proj_with_mqa": r"attention\.kv_down\.",
    "kv_b_proj": r"attention\.kv_up\.",
    "gate_proj": rf"{PLAIN_MLP}gate\.",
    "gate_up_proj": rf"{PLAIN_MLP}(gate|up)\.",
    **dict.fromkeys(("up_proj", "c_fc", "dense_h_to_4h"), rf"{PLAIN_MLP}up\."),
    **dict.fromkeys(("down_proj", "dense_4h_to_h"), rf"{PLAIN_MLP}down\."),
    "embed_tokens": r"^embedding\.",
    "lm_head": r"^head\.",
}


def matches(pattern: str, name: str) -> bool:
    return bool(re.search(PEFT_NAMES.get(pattern, pattern), name))


def scale_of(lora: LoraConfig) -> float:
    assert lora.rank
    return (lora.alpha or lora.rank) / lora.rank


def check_lora(config: Config) -> None:
    for key in ("targets", "unfrozen"):
        for i, pattern in enumerate(getattr(config.lora, key)):
            check_pattern(f"lora.{key}.{i}", pattern)
    if config.lora.rank and config.optimizer.name == "adamh":
        raise ConfigError(
            "optimizer.name=adamh keeps each matrix's norm, so LoRA's adapters, which start at 0, would stay there. "
            "Set optimizer.name to adamw."
        )
