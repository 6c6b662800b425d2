"""A base model under LoRA's adapters, read as one model. And a digest, by which a base is known again."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlm.base.heartbeat import heartbeat
from jaxlm.checkpoint.saved import SavedModel, Weights, source_shapes
from jaxlm.cluster.peers import Peers
from jaxlm.config.lora import scale_of
from jaxlm.config.schema import LoraConfig, ModelConfig
from jaxlm.forward.build import specs_of
from jaxlm.model.lora import adapter_names

SAMPLED = 16  # places along each axis


class Merged:
    """`own` has `shapes` too. It holds the adapters' factors, and the weights that were trained whole."""

    def __init__(self, model: ModelConfig, base: SavedModel, own: Any, lora: LoraConfig) -> None:
        self.base = base
        self.own = own
        self.lora = lora
        self.base_weights = base.weights()
        self.specs = specs_of(model)
        self.held = own.shapes()
        self.adapted = [name for name in self.specs if adapter_names(name)[0] in self.held]
        factors = {factor for name in self.adapted for factor in adapter_names(name)}
        self.whole = [name for name in self.held if name not in factors]
        self.in_base = source_shapes(base, self.base_weights)
        self.missing = sorted(self.specs.keys() - self.shapes().keys())  # of the head, which an encoder may lack

    def source_of(self, name: str) -> str | None:
        """An adapter may have untied the head from the embedding."""
        names = (name, self.specs[name].copy_of, "embedding.weight" if self.specs[name].role == "head" else None)
        return next((each for each in names if each in self.in_base), None)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        frozen = {name: spec.shape for name, spec in self.specs.items() if self.source_of(name)}
        return frozen | {name: self.held[name] for name in self.whole}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        names = list(names)
        yield from self.own.read([name for name in names if name in self.whole])
        takers: dict[Any, list[str]] = {}
        for name in names:
            if name not in self.whole:
                takers.setdefault(self.source_of(name), []).append(name)
        for source, value in self.base_weights.read(takers):
            for name in takers[source]:
                yield name, self.change(name) + value.astype(np.float32) if name in self.adapted else value

    def factors(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        found = dict(self.own.read(adapter_names(name)))
        a, b = (np.asarray(found[each], np.float32) for each in adapter_names(name))
        return a, b

    def change(self, name: str) -> np.ndarray:
        a, b = self.factors(name)
        return a @ (b * np.float32(scale_of(self.lora)))


def digest_of(saved: SavedModel, peers: Peers | None = None) -> str:
    """Of the values, whatever their files and type. It reads them all, each on one process."""
    return weights_digest(saved, saved.weights(), peers or Peers())


def weights_digest(saved: SavedModel, weights: Weights, peers: Peers) -> str:
    parts: list[Any] = []
    if isinstance(weights, Merged):  # by its parts, since their products round differently on another machine
        parts = [weights_digest(weights.base, weights.base_weights, peers), scale_of(weights.lora)]
        weights = weights.own
    names = sorted(source_shapes(saved, weights))
    own = [[name, array_digest(value)] for name, value in weights.read(names[peers.index :: peers.count])]
    parts += sorted(list(each) for share in peers.all_gather(own) for each in share)
    return hashlib.sha256(str(parts).encode()).hexdigest()


def array_digest(value: np.ndarray) -> str:
    """A sum of the bits shows a changed value, and a sample a changed order. Neither needs a transposed copy."""
    heartbeat()
    if value.dtype == jnp.bfloat16:
        total = int(value.view(np.uint16).sum(dtype=np.uint64)) << 16
    else:
        total = int(value.astype(np.float32, copy=False).view(np.uint32).sum(dtype=np.uint64))
    sample = value[tuple(slice(None, None, -(-size // SAMPLED) or 1) for size in value.shape)]
    return hashlib.sha256(f"{value.shape} {total % 2**64}".encode() + np.float32(sample).tobytes()).hexdigest()
