"""Which keys the user has set. A value alone cannot tell, since it may equal the default."""

from collections.abc import Iterable
from dataclasses import dataclass

SIZES = frozenset({"model.width", "model.layers", "model.heads"})


@dataclass(frozen=True)
class Stated:
    """Dotted keys, in layers: a file's, then its overrides, then what a program assigns to the loaded config."""

    layers: tuple[frozenset[str], ...] = (frozenset(),)

    def __contains__(self, key: str) -> bool:
        return any(key in layer for layer in self.layers)

    def then(self, keys: Iterable[str]) -> "Stated":
        return Stated((*self.layers, frozenset(keys)))

    def rank(self, key: str) -> int:
        """The layer that gave the key its value. -1: none did."""
        return max((rank for rank, layer in enumerate(self.layers) if key in layer), default=-1)

    def has_whole_model(self, rank: int) -> bool:
        return len(self.layers[rank] & SIZES) > 1

    @property
    def has_only_vocabulary(self) -> bool:
        """Of a model's sizes."""
        return "model.vocab_size" in self and not any(key in self for key in SIZES)

    @property
    def is_fine_tuning_file(self) -> bool:
        """Whether the config was loaded from a file that names a source, and has no model of its own."""
        return len(self.layers) > 1 and "train.init_from" in self.layers[0] and not self.has_whole_model(0)
