"""Opens a PEFT adapter as a saved model: its base, with the adapter merged in as the weights are read."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import at_commit, find_file, is_hub_adapter, is_local, read_json
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import LoraConfig, ModelConfig
from jaxlm.data.tokenize.tokenizer_files import settings_for
from jaxlm.hf.files import FLOAT_TYPES, Stored, header
from jaxlm.hf.naming import Naming
from jaxlm.hf.peft.layout import BASE_NOTE, CONFIG, PREFIX, WEIGHTS, as_in_vit_files, from_peft, naming_for
from jaxlm.hf.vision import text_name
from jaxlm.model.lora import adapter_names

# These only say where the adapters stand or how they were trained, or are read here. Any other key must be unset.
KNOWN_KEYS = re.compile(
    r"r|(rank|alpha)_pattern|lora_(alpha|dropout)|use_rslora|bias|fan_in_fan_out|init_lora_weights|revision"
    r"|(peft|task)_type|peft_version|auto_mapping|base_model_name_or_path|inference_mode|ensure_weight_tying"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|layers_(to_transform|pattern)"
    r"|megatron_core|qalora_group_size|eva_config|runtime_config"
)
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations change its weights
FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
MERGE = "Merge it with PEFT's merge_and_unload(), and give the folder that save_pretrained() writes."


class PeftFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        file = self.file(CONFIG)
        assert file
        self.settings = settings = read_json(file)
        unknown = [key for key, value in settings.items() if value and not KNOWN_KEYS.fullmatch(key)]
        unknown += ["peft_type"] * (settings.get("peft_type") != "LORA")
        unknown += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in KEEP_THE_BASE)
        if unknown:
            raise ConfigError(
                f"{file} has {unknown[0]}={settings.get(unknown[0])!r}, and only plain LoRA loads. {MERGE}"
            )
        if not isinstance(settings.get("base_model_name_or_path"), str) or not settings["base_model_name_or_path"]:
            raise DataError(f"{file} names no base model. Set base_model_name_or_path in it.")
        if Path(self.base_name).expanduser().resolve() == Path(name).expanduser().resolve():
            raise DataError(f"{file} names its own folder as the base. Set base_model_name_or_path to the model.")

    def file(self, filename: str) -> Path | None:
        return find_file(self.name, filename, "adapter")

    @property
    def base_name(self) -> str:
        name = self.settings["base_model_name_or_path"]
        return name if is_local(name) else at_commit(name, self.settings.get("revision"))

    @property
    def base_digest(self) -> str | None:
        """Only jaxlm records one. It is void once the user has named another base."""
        note = read_json(file) if (file := self.file(BASE_NOTE)) else {}
        return note.get("digest") if note.get("name") == self.settings["base_model_name_or_path"] else None

    def tensors(self) -> dict[str, Stored]:
        file = self.file(WEIGHTS)
        if file is None:
            raise DataError(
                f"{self.name} has no {WEIGHTS}. A pickle, such as adapter_model.bin, is never loaded, since it can run "
                "code. If you trust it, load it with PEFT and save it again."
            )
        found = {}
        for stored in header(file):
            name = text_name(re.sub(r"\.base_layer\.(weight|bias)$", r".\1", stored.name.removeprefix(PREFIX)))
            if stored.dtype not in FLOAT_TYPES:
                raise DataError(f"{file} holds {stored.name} as {stored.dtype}, which is no plain float. {MERGE}")
            if name:
                found[name] = stored
        return found

    def scale(self, target: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", target))
        alpha = next(matching, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def on(self, base: SavedModel) -> SavedModel:
        tensors = self.tensors()
        model = with_own_tables(base.model, tensors, self.name)
        data = base.data
        if self.file("tokenizer.json") and not objective_spec(model).reads_images:
            data = replace(settings_for(self.name), seq_len=data.seq_len)

        def weights() -> Merged:
            is_stacked = not any(re.search(r"\.experts\.\d", name) for name in tensors)
            own = Factors(self, naming_for(model, base, base.weights(), is_stacked), tensors)
            return Merged(model, base, own, LoraConfig(rank=1))  # each adapter's own scale is in its factors

        return replace(base, name=self.name, model=model, data=data, weights=weights)


def with_own_tables(model: ModelConfig, tensors: Mapping[str, Stored], adapter: str) -> ModelConfig:
    """In PEFT a changed embedding or head is no longer tied to the other, and it may have gained tokens."""
    tables = {name: x for name, x in tensors.items() if re.search(r"(embed_(tokens|in|out)|wte|lm_head)\.", name)}
    if not (tables and objective_spec(model).is_decoder):
        return model
    rows = [x.shape[0] for name, x in tables.items() if not FACTOR.fullmatch(name)]
    if len(rows) == 1 and rows[0] != model.vocab_size:
        raise DataError(f"{adapter} has {rows[0]:,} tokens in only one of the embedding and the head. {MERGE}")
    return replace(model, tie_embeddings=False, vocab_size=max(rows, default=model.vocab_size))


class Factors:
    """The adapter's tensors under our names, in memory."""

    def __init__(self, folder: PeftFolder, naming: Naming, tensors: Mapping[str, Stored]) -> None:
        self.folder = folder
        self.naming = naming
        self.arrays: dict[str, np.ndarray] = {}
        self.by_expert: dict[str, dict[int, np.ndarray]] = {}
        pairs: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
        for name, stored in tensors.items():
            if match := FACTOR.fullmatch(name):
                pairs.setdefault((match[1], bool(match[2])), {})[match[3]] = stored.read().astype(np.float32)
            else:
                self.add_whole(name, stored)
        for (module, is_embedding), pair in pairs.items():
            if len(pair) < 2 or pair["A"].ndim != 2 or pair["B"].shape[1:] != pair["A"].shape[:1]:
                raise self.misfit(module)
            self.add_factors(module, pair["A"], pair["B"], is_embedding)
        for name, each in self.by_expert.items():  # some experts may have no adapter
            blank = np.zeros_like(next(iter(each.values())))
            self.arrays[name] = np.stack([each.get(expert, blank) for expert in range(naming.model.moe.experts or 0)])

    def misfit(self, name: str) -> DataError:
        return DataError(
            f"The adapter {self.folder.name} does not fit its base, {self.folder.base_name}: it has {name}, which that "
            f"lacks or has in another shape. Check base_model_name_or_path in {CONFIG}."
        )

    def tensor(self, name: str) -> str | None:
        name = as_in_vit_files(name) if objective_spec(self.naming.model).reads_images else name
        names = (name, self.naming.family.prefix + name, name.replace(".mlp.gate.", ".block_sparse_moe.gate."))
        return next((each for each in names if each in self.naming.parts), None)

    def add_whole(self, name: str, stored: Stored) -> None:
        tensor = self.tensor(name)
        if tensor is None and name.startswith(("cls.predictions.decoder.", "vocab_projector.weight")):
            return  # copies of what an encoder's head shares
        if tensor is None or stored.shape != self.naming.shape(tensor):
            raise self.misfit(name)
        for part, value in self.naming.split(tensor, stored.read()):
            self.keep(part.name, part.expert, value)

    def keep(self, name: str, expert: int | None, value: np.ndarray) -> None:
        if expert is None:
            self.arrays[name] = value
        else:
            self.by_expert.setdefault(name, {})[expert] = value

    def add_factors(self, module: str, a: np.ndarray, b: np.ndarray, is_embedding: bool) -> None:
        tensor = self.tensor(f"{module}.weight") or self.stack_in(module, a, b)
        parts = self.naming.parts[tensor]
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        if self.naming.specs[parts[0].name].role == "head" and not is_embedding:  # ours has a row for each token
            a, b = b.T, a.T
        if len(shape) < 2 or (a.shape[1], len(b)) != shape[-2:] or len(a) % math.prod(shape[:-2]):
            raise self.misfit(module)
        a, b = from_peft(a, b, shape[:-2])
        b = b * self.folder.scale(tensor if len(shape) == 3 else module, a.shape[-1])
        for part, own in zip(parts, self.naming.split_outputs(tensor, b), strict=True):
            if part.name in self.arrays:  # PEFT saves an adapted embedding too
                self.arrays[part.name] = self.arrays[part.name].astype(np.float32) + a @ own
                continue
            for name, value in zip(adapter_names(part.name), (a, own), strict=True):
                self.keep(name, part.expert, value)

    def stack_in(self, module: str, a: np.ndarray, b: np.ndarray) -> str:
        """The names do not tell which of the experts' parameters is meant, and the shapes do."""
        version = tuple(map(int, re.findall(r"\d+", self.folder.settings.get("peft_version") or "")[:2]))
        for tensor, parts in self.naming.parts.items():
            if len(parts[0].shape) == 3 and tensor.rpartition(".")[0] == module.replace(".base_layer", ""):
                if version and version < (0, 19) and self.naming.family.stacks_transposed:
                    raise DataError(f"Before 0.19, PEFT laid out the experts of {self.folder.name} otherwise. {MERGE}")
                if (a.shape[1], len(b)) == (parts[0].shape[1], sum(part.shape[2] for part in parts)):
                    return tensor
        raise self.misfit(module)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.arrays.items()}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self.arrays[name]) for name in names)


def is_adapter(name: str) -> bool:
    """A folder that has a whole model's weights too is that model."""
    if is_local(name):
        folder = Path(name).expanduser()
        return (folder / CONFIG).is_file() and not any(folder.glob("model*.safetensors"))
    return is_hub_adapter(name)
