"""Our parameters as the tensors of a Hugging Face model, and the reading of those from safetensors files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxlm.base.errors import DataError, is_transient, some
from jaxlm.base.hub import find_file, read_json
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import ModelConfig
from jaxlm.forward.build import specs_of
from jaxlm.hf.families import Family

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# Masks and frequencies that old versions of transformers saved. They follow from the config.
BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$|\.position_ids$")
OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}  # of BERT's norms


class Naming:
    """`parts` gives, for each of their tensors, the parameters of ours that it holds.

    They keep each expert apart, so a stack of ours appears here as NAME#0, NAME#1 and so on.
    """

    def __init__(self, model: ModelConfig, family: Family) -> None:
        self.family = family
        self.model = model
        specs = specs_of(model)
        self.names = {**family.names, **(family.heads[model.objective][1] if family.heads else {})}
        self.stacks = {n: [f"{n}#{i}" for i in range(s.shape[0])] for n, s in specs.items() if s.axes[0] == "experts"}
        self.shapes = {
            part: spec.shape[name in self.stacks :]
            for name, spec in specs.items()
            for part in self.stacks.get(name, [name])
        }
        self.groups = model.heads if family.joined_by_head else 1
        self.parts: dict[str, list[str]] = {}
        for name in sorted(self.shapes, key=self.rank):
            self.parts.setdefault(self.theirs(name), []).append(name)

    @staticmethod
    def pieces(name: str) -> tuple[str | None, str, str]:
        """The layer's number, the module and the parameter."""
        (layer, module, leaf), *_ = re.findall(r"^(?:layers\.(\d+)\.)?(.+)\.(\w+)$", name.partition("#")[0])
        return layer or None, module, leaf

    def rank(self, name: str) -> tuple[int, int]:
        layer, module, _ = self.pieces(name)
        return int(layer or -1), list(self.names).index(module)

    def theirs(self, name: str) -> str:
        (layer, module, leaf) = self.pieces(name)
        names = self.names
        if self.is_bare(name):
            return self.family.prefix + names[module]
        start = (
            "" if module.startswith("head") else self.family.prefix + (f"{names['layers']}.{layer}." if layer else "")
        )
        return f"{start}{names[module].format(name.partition('#')[2])}.{'weight' if leaf == 'gain' else leaf}"

    def is_bare(self, name: str) -> bool:
        """ViT keeps these as plain parameters, each with a batch of one."""
        return objective_spec(self.model).reads_images and name in (
            "class_embedding.weight",
            "position_embedding.weight",
        )

    def is_transposed(self, tensor: str) -> bool:
        name = self.parts[tensor][0]
        return self.family.transposed and name.startswith(("layers.", "head.", "patch_")) and name != "head.weight"

    def shape(self, tensor: str) -> tuple[int, ...]:
        shapes = [self.shapes[name] for name in self.parts[tensor]]
        name = self.parts[tensor][0]
        image = self.model.image
        shape = (*shapes[0][:-1], sum(each[-1] for each in shapes))
        if name == "patch_embedding.weight":  # a convolution
            return (self.model.width, image.channels, image.patch, image.patch)
        return (1, *shape) if self.is_bare(name) else shape[::-1] if self.is_transposed(tensor) else shape

    def joined(self, tensor: str, values: Sequence[np.ndarray]) -> np.ndarray:
        x = values[0]
        if len(values) > 1:
            x = np.concatenate([v.reshape(*x.shape[:-1], self.groups, -1) for v in values], -1).reshape(
                *x.shape[:-1], -1
            )
        return (x.T if self.is_transposed(tensor) else x).reshape(self.shape(tensor))

    def split(self, tensor: str, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        x = x.reshape(len(x), -1) if x.ndim == 4 else x
        x = x.T if self.is_transposed(tensor) else x
        names = self.parts[tensor]
        values = np.split(x.reshape(*x.shape[:-1], self.groups, -1), len(names), -1) if len(names) > 1 else [x]
        return ((name, value.reshape(self.shapes[name])) for name, value in zip(names, values, strict=True))


def weight_files(name: str) -> list[Path]:
    single = find_file(name, SINGLE, "model")
    if single:
        return [single]
    index = find_file(name, INDEX, "model")
    if index:
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict) or any(not isinstance(x, str) or Path(x).name != x for x in listed.values()):
            raise DataError(f"{index} must have a weight_map from tensors to the names of files beside it.")
        files = {shard: find_file(name, shard, "model") for shard in sorted(set(listed.values()))}
        missing = [shard for shard, file in files.items() if file is None]
        if missing:
            raise DataError(f"{name} lacks {some(missing)}, which {INDEX} lists. Copy or download it again.")
        return [file for file in files.values() if file]
    raise DataError(
        f"{name} has no {SINGLE}. Pickled weights, such as pytorch_model.bin, are never loaded, since a pickle can run "
        "code. If you trust them, convert them with transformers: "
        "AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(FOLDER), or an encoder's own class, and give that "
        "folder."
    )


class HubWeights:
    """Making one checks every tensor's name, shape and type, from the files' headers.

    An encoder's file may have another head than its config.json leads to. `missing` is what it lacks of this one.
    """

    def __init__(self, name: str, model: ModelConfig, family: Family) -> None:
        self.naming = Naming(model, family)
        self.places = dict[str, tuple[Path, str]]()
        head, embedding = (
            self.naming.theirs(f"{name}.weight") if name in self.naming.names else None
            for name in ("head", "embedding")
        )
        faults = []
        for file in weight_files(name):
            for stored, shape, dtype in header(file):
                tensor = head if head and stored in (head, "lm_head.weight") else stored
                tensor = re.sub(r"\.(gamma|beta)$", lambda old: OLD_NAMES[old[0]], tensor)
                tensor = family.prefix + stored if family.prefix + stored in self.naming.parts else tensor
                if tensor in self.places:
                    faults.append(f"{stored} is stored twice")
                elif tensor in self.naming.parts and shape != self.naming.shape(tensor):
                    faults.append(f"{stored} has the shape {shape}, not {self.naming.shape(tensor)}")
                elif dtype not in FLOAT_TYPES:
                    faults.append(f"{stored} is quantized to {dtype}")
                self.places[tensor] = file, stored
        if model.tie_embeddings and head and embedding and head in self.places:
            self.places.setdefault(embedding, self.places[head])
            if not np.array_equal(self.tensor(head), self.tensor(embedding), equal_nan=True):
                faults.append(f"{head} differs from {embedding}, so tie_word_embeddings should be false")
            del self.places[head]
        missing = [tensor for tensor in self.naming.parts if tensor not in self.places]
        extra = [stored for tensor, (_, stored) in self.places.items() if tensor not in self.naming.parts]
        self.missing = [
            part for t in missing for part in self.naming.parts[t] if family.heads and part.startswith("head.")
        ]
        missing = [tensor for tensor in missing if self.naming.parts[tensor][0] not in self.missing]
        if missing:
            faults.insert(0, f"missing are {some(missing)}")
        in_body = re.compile(r"(^|\.)(embeddings|encoder|transformer)\.")
        extra = [stored for stored in extra if not family.heads or in_body.search(stored)]
        if extra:
            faults.insert(0, f"a {family.title} model of this config has no place for {some(extra)}")
        if faults:
            raise DataError(f"The weights of {name} do not match its config.json: {'; '.join(faults[:6])}.")

    def tensor(self, tensor: str) -> np.ndarray:
        file, stored = self.places[tensor]
        with safe_open(file, "numpy") as opened:  # anew each time, so that the pages read so far are let go
            return opened.get_tensor(stored)

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        wanted = set(names)
        naming = self.naming
        for tensor, parts in naming.parts.items():
            if wanted.intersection(parts):
                yield from (pair for pair in naming.split(tensor, self.tensor(tensor)) if pair[0] in wanted)
        for name in (name for name in naming.stacks if name in wanted):
            yield name, np.stack([value for _, value in self.read(naming.stacks[name])])


def header(file: Path) -> list[tuple[str, tuple[int, ...], str]]:
    try:
        with safe_open(file, "numpy") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys() if not BUFFERS.search(key)}  # noqa: SIM118
            return [(key, tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()]
    except (SafetensorError, OSError) as error:
        if is_transient(error):
            raise DataError(f"{file} cannot be read: {error}.") from None
        raise DataError(
            f"{file} is not a whole safetensors file ({error}). Download it again; in a git clone, run `git lfs pull`."
        ) from None
