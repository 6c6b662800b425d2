"""Writes a LoRA run's adapters as a folder that PEFT loads."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxlm.base.errors import ConfigError, some
from jaxlm.base.hub import is_local
from jaxlm.checkpoint.merged import Merged, weights_digest
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.cluster.peers import Peers
from jaxlm.config.objectives import objective_spec
from jaxlm.data.tokenize.tokenizer_files import tokenizer_files
from jaxlm.hf.canonical import keys_that_change_logits
from jaxlm.hf.export import appearing_whole, check_components, check_replaceable, check_spares_base, seal, their_values
from jaxlm.hf.naming import Naming
from jaxlm.hf.peft.layout import BASE_NOTE, CONFIG, PREFIX, WEIGHTS, as_vit_module, naming_for, to_peft
from jaxlm.hf.peft.load import Factors
from jaxlm.hf.weights import HubWeights

FORMAT = 1
log = logging.getLogger("jaxlm")


def export_adapter(saved: SavedModel, out: Path, dtype: str) -> str:
    """Returns the name of its base."""
    check_components(saved)
    out = out.expanduser().resolve()
    check_replaceable(out)
    merged = saved.weights()
    if not isinstance(merged, Merged) or isinstance(merged.own, Factors):
        raise ConfigError(f"{saved.name} is no checkpoint of a run with lora.rank. Leave out --adapter.")
    check_spares_base(saved, merged, out)
    base = merged.base
    warn_of_base(saved, merged)
    adapter = Adapter(merged, naming_for(saved.model, base, merged.base_weights, is_stacked=True), jnp.dtype(dtype))
    name, _, revision = (base.name, "", "") if is_local(base.name) else base.name.partition("@")
    settings = adapter.settings() | {"base_model_name_or_path": name, "revision": revision or None}
    note = {"format": FORMAT, "name": name, "digest": weights_digest(base, merged.base_weights, Peers())}
    texts = {CONFIG: json.dumps(settings, indent=2), BASE_NOTE: json.dumps(note)}
    if saved.data.tokenizer and objective_spec(saved.model).is_decoder:
        texts |= tokenizer_files(saved.tokenizer(), saved.data.chat_template)
    with appearing_whole(out) as folder:
        save_file(adapter.tensors, folder / WEIGHTS, metadata={"format": "pt"})
        seal(folder, texts)
    return base.name


def warn_of_base(saved: SavedModel, merged: Merged) -> None:
    base = merged.base
    if not isinstance(merged.base_weights, HubWeights):
        log.warning(f"transformers cannot load the base, {base.name}. Export that too, and give it to PEFT.")
    differing = keys_that_change_logits(base.model, saved.model)
    if differing and base.model.objective == saved.model.objective:
        log.warning(
            f"The run had its own model.{some(differing)}, which an adapter cannot state. Set that in the base."
        )


class Adapter:
    def __init__(self, merged: Merged, naming: Naming, dtype: np.dtype) -> None:
        self.merged = merged
        self.naming = naming
        self.dtype = dtype
        self.tensors: dict[str, np.ndarray] = {}
        self.joined: dict[str, int] = {}  # for each target, how many of our adapters it holds
        self.saved_modules: list[str] = []
        left_out = {name for name, spec in naming.specs.items() if (spec.layer or 0) >= naming.model.layers}
        if left_out & {*merged.adapted, *merged.whole}:
            log.warning("The adapter leaves out multi-token prediction, for which transformers has no modules.")
        adapted = self.holding(set(merged.adapted) - left_out)
        for tensor in adapted:
            self.add_factors(tensor, later=adapted[adapted.index(tensor) + 1 :])
        for tensor in self.holding(set(merged.whole) - left_out):
            self.add_whole(tensor, adapted)

    def holding(self, names: set[str]) -> list[str]:
        return [tensor for tensor, parts in self.naming.parts.items() if names & {part.name for part in parts}]

    def path(self, tensor: str) -> str:
        """In the model as transformers builds it."""
        if objective_spec(self.naming.model).reads_images:
            return as_vit_module(tensor)
        has_vision = getattr(self.merged.base_weights, "has_vision", False)
        return re.sub(r"^model\.", "model.language_model.", tensor) if has_vision else tensor

    def add_factors(self, tensor: str, later: list[str]) -> None:
        """Where they join several of our matrices, the adapters stand side by side, in one of a higher rank."""
        parts = self.naming.parts[tensor]
        factors = {part.name: self.merged.factors(part.name) for part in parts if part.name in self.merged.adapted}

        def block(name: str, part: Any) -> np.ndarray:
            b = factors[name][1]
            return b if name == part.name else np.zeros((*b.shape[:-1], part.shape[-1]), b.dtype)

        a = np.concatenate([a for a, _ in factors.values()], -1)
        b = self.naming.joined_outputs(
            tensor, [np.concatenate([block(x, part) for x in factors], -2) for part in parts]
        )
        module = self.path(tensor).rpartition(".")[0]
        self.joined[self.path(tensor).removesuffix(".weight")] = len(factors)
        if a.ndim == 3:  # PEFT wraps the experts' module once for each of its parameters
            module += ".base_layer" * sum(each.startswith(tensor.rpartition(".")[0]) for each in later)
        for letter, value in zip("AB", to_peft(a, b), strict=True):
            self.tensors[f"{PREFIX}{module}.lora_{letter}.weight"] = value.astype(self.dtype, order="C")

    def add_whole(self, tensor: str, adapted: list[str]) -> None:
        """PEFT saves whole modules."""
        module = tensor.rpartition(".")[0]
        inside = [each for each in self.naming.parts if each.startswith(f"{module}.")]
        if set(inside) & set(adapted):
            raise ConfigError(
                f"PEFT cannot hold both an adapter and whole weights for {module}, as lora.unfrozen would need. "
                "Leave out --adapter, for a merged model."
            )
        if any(f"{self.path(module)}.".startswith(f"{each}.") for each in self.saved_modules):
            return
        self.saved_modules.append(self.path(module))
        for each, value in zip(inside, their_values(self.naming, self.merged, inside, self.dtype), strict=True):
            self.tensors[PREFIX + self.path(each)] = value
        is_decoder = objective_spec(self.naming.model).is_decoder
        if module == self.naming.names.get("head") and not is_decoder:
            self.add_tied_decoder(module)
        is_embedding = self.naming.parts[tensor][0].name == "embedding.weight"
        if is_embedding and self.naming.model.tie_embeddings and is_decoder:
            head = self.naming.theirs("head.weight")
            self.saved_modules.append(head.removesuffix(".weight"))
            self.tensors[PREFIX + head] = self.tensors[PREFIX + self.path(tensor)].copy()

    def add_tied_decoder(self, module: str) -> None:
        """A masked LM's head holds the embedding too, and in BERT its own bias a second time."""
        (table,) = their_values(self.naming, self.merged, [self.naming.theirs("embedding.weight")], self.dtype)
        if module == "cls.predictions":
            self.tensors[f"{PREFIX}{module}.decoder.bias"] = self.tensors[f"{PREFIX}{module}.bias"].copy()
            module += ".decoder"
        self.tensors[f"{PREFIX}{module}.weight"] = table

    def settings(self) -> dict[str, Any]:
        lora = self.merged.lora
        assert lora.rank
        alpha = lora.alpha or lora.rank
        stacks = {self.path(tensor) for tensor, parts in self.naming.parts.items() if len(parts[0].shape) == 3}
        modules = [target for target in self.joined if target not in stacks]
        wider = {re.escape(target): count for target, count in self.joined.items() if count > 1}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if objective_spec(self.naming.model).is_decoder else None,
            "r": lora.rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "target_modules": self.shortened(modules),
            "rank_pattern": {target: count * lora.rank for target, count in wider.items()},
            "alpha_pattern": {target: count * alpha for target, count in wider.items()},
            "modules_to_save": self.saved_modules or None,
            "fan_in_fan_out": not self.naming.family.transposed,
            "inference_mode": True,
        } | ({"target_parameters": sorted(stacks & self.joined.keys())} if stacks & self.joined.keys() else {})

    def shortened(self, modules: list[str]) -> list[str]:
        """To a last word, such as `q_proj`, where that names no other module. Servers expect those."""
        others = {tensor.removesuffix(".weight") for tensor in self.naming.parts if not tensor.endswith("bias")}
        taken = {module.rpartition(".")[2] for module in others - set(modules)}
        is_safe = not self.naming.model.moe.experts and objective_spec(self.naming.model).is_decoder
        words = ((module, module.rpartition(".")[2]) for module in modules)
        return sorted({word if is_safe and word not in taken else module for module, word in words})
