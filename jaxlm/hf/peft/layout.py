"""Where PEFT keeps an adapter's factors, and in what shapes. Ours are [..., inputs, rank] and [..., rank, outputs]."""

import numpy as np

from jaxlm.checkpoint.saved import SavedModel, Weights
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.choice import exact_family
from jaxlm.hf.families import FAMILIES
from jaxlm.hf.naming import Naming
from jaxlm.hf.weights import HubWeights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_NOTE = "jaxlm_base.json"  # the name and the digest of the model that the adapter was trained on
PREFIX = "base_model.model."
# transformers 5 gives ViT's modules other names than its files have, and an adapter has the modules'.
VIT_MODULES = {
    "layers.": "encoder.layer.",
    **{f"attention.{name[0]}_proj": f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def as_in_vit_files(name: str) -> str:
    for module, stored in VIT_MODULES.items():
        name = name.replace(module, stored)
    return name


def as_vit_module(name: str) -> str:
    for module, stored in VIT_MODULES.items():
        name = name.replace(stored, module)
    return name


def naming_for(model: ModelConfig, base: SavedModel, weights: Weights, is_stacked: bool) -> Naming:
    family = weights.naming.family if isinstance(weights, HubWeights) else FAMILIES[exact_family(model, base.family)]
    return Naming(model, family, is_stacked)


def to_peft(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stack of experts has its experts' ranks end to end in A, and interleaved in B."""
    return a.mT.reshape(-1, a.shape[-2]), b.T.reshape(b.shape[-1], -1)


def from_peft(a: np.ndarray, b: np.ndarray, stack: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    return a.reshape(*stack, -1, a.shape[-1]).mT, b.reshape(len(b), -1, *stack).T
