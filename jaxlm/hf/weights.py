"""Reads our parameters from a Hugging Face model's files."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlm.base.errors import DataError, some
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.config import kind_of
from jaxlm.hf.families import FAMILIES, WITH_VISION
from jaxlm.hf.files import header, weight_files
from jaxlm.hf.naming import Naming
from jaxlm.hf.quantized import Plain, fp8_block, with_scales
from jaxlm.hf.vision import text_name

# Masks and frequencies that old versions of transformers saved. They follow from the config.
BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$|\.position_ids$")
OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}  # of BERT's norms
ENCODER_BODY = re.compile(r"(^|\.)(embeddings|encoder|transformer)\.")


class HubWeights:
    """Making one checks every tensor's name, shape and type, from the files' headers.

    An encoder's file may have another head than its config.json leads to. `missing` is what it lacks of this one.
    """

    def __init__(self, name: str, model: ModelConfig, settings: Mapping[str, Any]) -> None:
        block = fp8_block(settings, name)
        stored = [each for file in weight_files(name) for each in header(file) if not BUFFERS.search(each.name)]
        self.stored = stored
        found = list(with_scales(stored, block))
        family = FAMILIES[kind_of(settings, name)]
        family = replace(family, recodings=tuple(each for each in family.recodings if settings.get(each.switch, True)))
        self.naming = Naming(model, family, any(each.name.endswith("experts.gate_up_proj") for each in found))
        self.has_vision = settings["model_type"] in WITH_VISION
        self.places: dict[str, Plain] = {}
        self.missing: list[str] = []

        faults = [fault for each in found if (fault := self.place(each))]
        if not faults:  # or the tensors to compare may be unreadable
            faults += self.merge_tied_head()
        faults = self.unmatched() + faults
        if faults:
            raise DataError(f"The weights of {name} do not match its config.json: {'; '.join(faults[:6])}.")

    def tensor_of(self, stored: str) -> str | None:
        """Its name as `Naming` has it. None: it is passed over."""
        naming = self.naming
        name = text_name(stored) if self.has_vision else stored
        if name is None or name in naming.copies:
            return None
        if name == "lm_head.weight" and "head" in naming.names:
            return naming.theirs("head.weight")
        if naming.family.prefix + name in naming.parts:
            return naming.family.prefix + name
        return re.sub(r"\.(gamma|beta)$", lambda old: OLD_NAMES[old[0]], name)

    def place(self, found: Plain) -> str | None:
        """Returns what is wrong with it."""
        tensor = self.tensor_of(found.name)
        # With no shared experts, transformers still saves their matrices, empty.
        if tensor is None or (0 in found.values.shape and tensor not in self.naming.parts):
            return None
        if tensor in self.places:
            return f"{found.name} is stored twice"
        self.places[tensor] = found
        fault = found.fault()
        if not fault and tensor in self.naming.parts and found.shape != self.naming.shape(tensor):
            return f"{found.name} has the shape {found.shape}, not {self.naming.shape(tensor)}"
        return fault

    def merge_tied_head(self) -> list[str]:
        """A file may hold a tied matrix under either name, or both."""
        naming = self.naming
        if not (naming.model.tie_embeddings and {"head", "embedding"} <= naming.names.keys()):
            return []
        head = naming.theirs("head.weight")
        embedding = naming.theirs("embedding.weight")
        copy = self.places.pop(head, None)
        if copy is None:
            return []
        if embedding not in self.places:
            fault = self.place(replace(copy, name=embedding))
            return [fault] if fault else []
        if np.array_equal(copy.read(), self.places[embedding].read(), equal_nan=True):
            return []
        return [f"{head} differs from {embedding}, so tie_word_embeddings should be false"]

    def unmatched(self) -> list[str]:
        family = self.naming.family
        parts = self.naming.parts
        lacking = [tensor for tensor in parts if tensor not in self.places]
        extra = [found.name for tensor, found in self.places.items() if tensor not in parts]
        if family.heads:
            self.missing = [part.name for tensor in lacking for part in parts[tensor] if part.name.startswith("head.")]
            lacking = [tensor for tensor in lacking if parts[tensor][0].name not in self.missing]
            extra = [name for name in extra if ENCODER_BODY.search(name)]
        faults = [f"a {family.title} model of this config has no place for {some(extra)}"] if extra else []
        return faults + ([f"missing are {some(lacking)}"] if lacking else [])

    def fingerprint(self) -> str:
        """Of a sample of each tensor, since a checksum of the whole would double the time to start."""
        digest = hashlib.sha256()
        for tensor in sorted(self.stored):
            digest.update(f"{tensor.name} {tensor.shape} {tensor.dtype}".encode() + tensor.sample())
        return digest.hexdigest()

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        wanted = set(names)
        for name, tensors in self.naming.tensors.items():
            if name not in wanted:
                continue
            if self.naming.parts[tensors[0]][0].expert is not None:
                yield name, self.stack(tensors)
                continue
            for part, value in self.naming.split(tensors[0], self.places[tensors[0]].read()):
                if part.name in wanted:
                    wanted.remove(part.name)
                    yield part.name, value

    def stack(self, tensors: list[str]) -> np.ndarray:
        """Fills it one expert at a time, so that it is in memory only once."""
        stack = np.empty(0)
        for expert, tensor in enumerate(tensors):
            ((_, value),) = self.naming.split(tensor, self.places[tensor].read())
            if expert == 0:
                stack = np.empty((len(tensors), *value.shape), value.dtype)
            if value.dtype != stack.dtype:
                stack = stack.astype(np.float32, copy=False)
            stack[expert] = value
        return stack
