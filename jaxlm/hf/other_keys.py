"""Judges the keys of a `config.json` that its family's table does not map."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxlm.base.account import Account, Unsupported
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.conversions.base import Settings
from jaxlm.hf.conversions.layers import layer_types
from jaxlm.hf.families.family import NOT_READ, Family

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
NO_EFFECT = {
    r"_.*|architectures|\w+_version|transformers\.js_config|is_llama_config|unsloth_\w+": "It describes the file.",
    r"(torch_)?dtype": "Weights are read in the type that they have, and trained in fp32.",
    "|".join(QUANTIZATION_KEYS): "It is about the stored weights. Block-wise FP8 and MXFP4 can be read, and no others.",
    r"auto_map": "It names the publisher's code for this family, which is never run.",
    r"\w+_token_id|tokenizer_class": "Special tokens come from the tokenizer.",
    r"summary_.*|classifier_dropout|id2label|label2id|num_labels|problem_type": "It belongs to a classifier's head.",
    r"task_specific_params|use_cache|cache_implementation|return_dict|is_decoder"
    r"|output_(attentions|hidden_states|scores|logits|router_logits|past)": (
        "It is a choice for inference in transformers."
    ),
    r"(max|min)_length|do_sample|temperature|top_[kp]|typical_p|\w+_penalty|num_(beams|beam_groups|return_sequences)": (
        "It is a default for generation, which jaxlm reads only from generation_config.json."
    ),
    r"pretraining_tp|reorder_and_upcast_attn|gradient_checkpointing|attn_implementation|chunk_size_feed_forward": (
        "It chooses how the same function is computed."
    ),
    r"n_ctx|attention_probs_dropout_prob|hidden_dropout_prob": NOT_READ,
}
# An unknown key with one of these words, and a value, is taken for an option of some other architecture.
ARCHITECTURE_WORDS = re.compile(
    r"softcap|window|rope|rotary|alibi|position|expert|moe|multiplier|scal|clip|bias|norm|quant|attention|attn|head"
    r"|layer|activation|residual|dropout|encoder|glu|router|topk|sink|logit|lora"
)


def only_values(family: Family, model: ModelConfig, theirs: Settings) -> Mapping[str, Any]:
    """Of the keys that can only say what the model is anyway."""
    listed = theirs.get("layer_types")
    only = {
        "partial_rotary_factor": 1,
        "is_causal": True,
        "layer_types": layer_types(replace(model, layers=len(listed) if isinstance(listed, list) else model.layers)),
    }
    return only | ({} if model.head_dim else {"head_dim": model.width // model.heads}) | dict(family.only)


def note_other_key(account: Account, family: Family, model: ModelConfig, theirs: Settings, key: str) -> None:
    """Refuses a key that may change the mathematics."""
    value = theirs[key]
    only = only_values(family, model, theirs)
    reasons = {**family.unread, **NO_EFFECT}
    reason = next((why for pattern, why in reasons.items() if re.fullmatch(pattern, key)), None)
    if key in only:
        is_unset = value is None and (not only[key] or key not in family.only) and key != "is_causal"
        if value != only[key] and not is_unset:
            raise theirs.refusal(key, f"For {family.title} it has only {str(only[key])[:200]}.")
        account.note(key, "no_effect", "That is how the model always is.")
    elif reason:
        account.note(key, "no_effect", reason)
    elif may_matter(family, theirs, key):
        advice = f"If the model is a plain {family.title}, take that key out of a copy."
        raise Unsupported(theirs.source, key, value, advice)
    else:
        account.note(key, "unsupported", f"It is no setting of {family.title}, and transformers passes over it too.")
        if value:
            account.warnings.append(
                f"{theirs.source} has the key {key}, which is no setting of {family.title}: left out."
            )


def may_matter(family: Family, theirs: Settings, key: str) -> bool:
    if family.is_lenient:
        return bool(theirs[key] and ARCHITECTURE_WORDS.search(key))
    if theirs.get("auto_map"):  # whose code may turn something off by a key that transformers passes over
        return theirs[key] is not None
    return bool(theirs[key])
