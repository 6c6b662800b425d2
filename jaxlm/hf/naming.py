"""Our parameters as the tensors of a Hugging Face model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import ModelConfig
from jaxlm.forward.build import specs_of
from jaxlm.hf.conversions.base import Recoding
from jaxlm.hf.families.family import Family

NAME = re.compile(r"(?:(layers|mtp)\.(\d+)\.(block\.)?)?(.+)\.(\w+)")
BATCHES_OF_ONE = ("class_embedding.weight", "position_embedding.weight")  # as ViT keeps them


@dataclass(frozen=True)
class Part:
    """A parameter of ours, or one expert of it."""

    name: str
    expert: int | None
    shape: tuple[int, ...]


class Naming:
    """`parts` gives, for each of their tensors, what it holds of ours. `tensors` is the way back."""

    def __init__(self, model: ModelConfig, family: Family, is_stacked: bool = False) -> None:
        self.family = family
        self.model = model
        self.specs = specs_of(model)
        self.names = {**family.names, **(family.heads[model.objective][1] if family.heads else {})}
        self.names |= family.stacked_names if is_stacked else {}
        modules = {self.locate(name)[1] for name in self.specs}
        for module, names in family.names_without.items():
            self.names |= {} if module in modules else names

        self.parts: dict[str, list[Part]] = {}
        self.tensors: dict[str, list[str]] = {}
        for name in sorted(self.specs, key=self.rank):
            shape = self.specs[name].shape
            theirs = self.theirs(name)
            if "{}" in theirs:
                held = {theirs.format(expert): Part(name, expert, shape[1:]) for expert in range(shape[0])}
            else:
                held = {theirs: Part(name, None, shape)}
            self.tensors[name] = list(held)
            for tensor, part in held.items():
                self.parts.setdefault(tensor, []).append(part)

        # DeepSeek repeats the embedding and the head beside each block of multi-token prediction.
        head = "embedding" if model.tie_embeddings else "head"
        self.copies = {
            self.theirs(f"mtp.{depth}.{copy}.weight"): self.theirs(f"{original}.weight")
            for depth in range(model.mtp.depth)
            for copy, original in (("embedding", "embedding"), ("head", head))
        }

    def locate(self, name: str) -> tuple[int | None, str, str]:
        """The layer's number, the module and the parameter. Multi-token prediction is numbered after the layers."""
        match = NAME.fullmatch(name)
        assert match, name
        stack, number, block, module, leaf = match.groups()
        if stack == "mtp":
            return self.model.layers + int(number), module if block else f"mtp.{module}", leaf
        return int(number) if stack else None, module, leaf

    def rank(self, name: str) -> tuple[int, int]:
        layer, module, leaf = self.locate(name)
        row = f"{module}.{leaf}" if f"{module}.{leaf}" in self.names else module
        return -1 if layer is None else layer, list(self.names).index(row)

    def theirs(self, name: str) -> str:
        layer, module, leaf = self.locate(name)
        start = "" if module.startswith("head") else self.family.prefix
        start += "" if layer is None else f"{self.names['layers']}.{layer}."
        if f"{module}.{leaf}" in self.names:
            return start + self.names[f"{module}.{leaf}"]
        return f"{start}{self.names[module]}.{'weight' if leaf == 'gain' else leaf}"

    def is_transposed(self, part: Part) -> bool:
        is_linear = part.name.startswith(("layers.", "mtp.", "head.", "patch_")) and part.name != "head.weight"
        if not (is_linear and part.name.endswith(".weight")):
            return False
        return self.family.stacks_transposed if len(part.shape) == 3 else self.family.transposed

    def shape(self, tensor: str) -> tuple[int, ...]:
        first, *_ = parts = self.parts[tensor]
        shape = (*first.shape[:-1], sum(part.shape[-1] for part in parts))
        if first.name == "patch_embedding.weight":  # a convolution
            image = self.model.image
            return (self.model.width, image.channels, image.patch, image.patch)
        if first.name in BATCHES_OF_ONE and objective_spec(self.model).reads_images:
            return (1, *shape)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed(first) else shape

    def in_groups(self, x: np.ndarray, first: Part) -> np.ndarray:
        """Joined matrices lie end to end within each group of outputs."""
        groups = {None: 1, "heads": self.model.heads, "outputs": first.shape[-1]}[self.family.interleaved]
        return x.reshape(*x.shape[:-1], groups, -1)

    def recodings(self, part: Part) -> list[Recoding]:
        return [each for each in self.family.recodings if re.search(f"{each.parameters}$", part.name)]

    def joined_outputs(self, tensor: str, values: Sequence[np.ndarray]) -> np.ndarray:
        """The parts' last axes as one, in their order."""
        first = self.parts[tensor][0]
        x = values[0]
        if len(values) > 1:
            x = np.concatenate([self.in_groups(value, first) for value in values], -1).reshape(*x.shape[:-1], -1)
        for recoding in self.recodings(first):
            x = recoding.write(x, self.model)
        return x

    def split_outputs(self, tensor: str, x: np.ndarray) -> list[np.ndarray]:
        first, *_ = parts = self.parts[tensor]
        for recoding in self.recodings(first):
            x = recoding.read(x, self.model)
        if len(parts) == 1:
            return [x]
        grouped = self.in_groups(x, first)
        ends = np.cumsum([part.shape[-1] for part in parts[:-1]]) // grouped.shape[-2]
        return [value.reshape(*x.shape[:-1], -1) for value in np.split(grouped, ends, -1)]

    def joined(self, tensor: str, values: Sequence[np.ndarray]) -> np.ndarray:
        """Their tensor, from the values of its parts."""
        x = self.joined_outputs(tensor, values)
        return (x.mT if self.is_transposed(self.parts[tensor][0]) else x).reshape(self.shape(tensor))

    def split(self, tensor: str, x: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
        parts = self.parts[tensor]
        x = x.reshape(len(x), -1) if x.ndim == 4 else x
        values = self.split_outputs(tensor, x.mT if self.is_transposed(parts[0]) else x)
        return ((part, value.reshape(part.shape)) for part, value in zip(parts, values, strict=True))
