"""Settings that are the same fact in another form."""

import math

from jaxlm.base.errors import either
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.conversions.base import Conversion, Settings, Values

# Theirs: ours. An export takes the first name that fits.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}


def activation(key: str, default: str) -> Conversion:
    def read(theirs: Settings, model: ModelConfig) -> Values:
        if str(theirs[key]) not in ACTIVATIONS:
            raise theirs.refusal(key, f"It has {either(ACTIVATIONS)}.")
        return {"activation": ACTIVATIONS[theirs[key]]}

    def write(model: ModelConfig) -> Values:
        return {key: next((name for name in (default, *ACTIVATIONS) if ACTIVATIONS[name] == model.activation), default)}

    return Conversion({key: (default, "activation")}, read, write)


def attention_scale(model: ModelConfig) -> float:
    return model.attention_scale or model.head_dim**-0.5


def read_score_divisor(theirs: Settings, model: ModelConfig) -> Values:
    scalar = theirs.positive("query_pre_attn_scalar")
    return {"attention_scale": None if scalar == model.head_dim else scalar**-0.5}


def read_head_parts(theirs: Settings, model: ModelConfig) -> Values:
    return {"head_dim": theirs.count("qk_nope_head_dim", least=0) + model.mla.rope_dim}


def read_image(theirs: Settings, model: ModelConfig) -> Values:
    size = theirs["image_size"]
    height, width = size if isinstance(size, list) and len(size) == 2 else (size, size)
    labels = theirs["id2label"] or {"0": "LABEL_0", "1": "LABEL_1"}
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        raise theirs.refusal("id2label", "It must name each class, from 0 up.")
    names = tuple(labels[str(i)] for i in range(len(labels)))
    return {"image.height": height, "image.width": width, "image.labels": names}


def write_image(model: ModelConfig) -> Values:
    image = model.image
    labels = [*image.labels, *(f"LABEL_{i}" for i in range(len(image.labels), image.classes))]
    return {
        "id2label": {str(i): name for i, name in enumerate(labels)},
        "label2id": {name: i for i, name in enumerate(labels)},
        "image_size": image.height if image.height == image.width else [image.height, image.width],
    }


SILU = activation("hidden_act", "silu")
GELU = activation("hidden_act", "gelu")
EMBEDDING_TIMES_ROOT_WIDTH = Conversion(
    {}, lambda theirs, model: {"embedding_multiplier": math.sqrt(model.width)}, lambda model: {}
)
SCORES_OVER_ROOT = Conversion(
    {"query_pre_attn_scalar": (256, "attention_scale")},
    read_score_divisor,
    lambda model: {"query_pre_attn_scalar": max(round(attention_scale(model) ** -2), 1)},  # it must be whole
)
LOGITS_DIVIDED = Conversion(
    {"logits_scaling": (1.0, "logit_multiplier")},
    lambda theirs, model: {"logit_multiplier": 1 / theirs.positive("logits_scaling")},
    lambda model: {"logits_scaling": 1 / model.logit_multiplier},
)
HEAD_IN_TWO_PARTS = Conversion(
    {"qk_nope_head_dim": (128, "head_dim")},
    read_head_parts,
    lambda model: {"qk_nope_head_dim": model.head_dim - model.mla.rope_dim},
)
IMAGE = Conversion(
    {"image_size": (224, "image.height", "image.width"), "id2label": (None, "image.labels")}, read_image, write_image
)
