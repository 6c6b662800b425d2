"""The form of a family's table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.hf.conversions.base import Conversion, Keys, Recoding

QKV = ("attention.query", "attention.key", "attention.value")
ATTENTION_BIASES = ("qkv_bias", "attention_out_bias")
CLASSIC = {"norm": "layer", "gated_mlp": False, "positions": "learned", "mlp_bias": True, "attention_out_bias": True}
NOT_READ = "transformers does not read it for this family."


@dataclass(frozen=True)
class Family:
    title: str
    architecture: str
    keys: Keys  # those that hold the same value as ours
    # Our module, or one of its parameters: theirs. Where several have one name, they are joined along their outputs.
    # {} is an expert.
    names: Mapping[str, str]
    conversions: tuple[Conversion, ...]  # of the other keys, in the order in which they are read

    fixed: Mapping[str, Any] = field(default_factory=dict)  # of ours, where the family has no choice
    only: Mapping[str, Any] = field(default_factory=dict)  # of theirs, where we implement one value
    unread: Mapping[str, str] = field(default_factory=dict)  # patterns of their keys, with the reason
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of their keys
    exports_aliases: bool = False
    is_lenient: bool = False  # an unknown key gets a warning, unless its name speaks of an architecture
    own_code: str = ""  # the class that its publisher names in `auto_map`, which computes what transformers' does
    heads_divide_width: bool = False
    is_exported: bool = True

    prefix: str = "model."  # of every name but the head's. A file saved without a head lacks it.
    transposed: bool = True  # PyTorch's linear weights are [out, in]
    stacks_transposed: bool = True  # and so is each expert in a stack
    interleaved: Literal["heads", "outputs"] | None = None  # what alternates in joined matrices. None: end to end.
    recodings: tuple[Recoding, ...] = ()
    stacked_names: Mapping[str, str] = field(default_factory=dict)  # in files that keep all experts in one tensor
    names_without: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # in a model that lacks this module
    mtp_layer: int | None = None  # the only place where transformers expects a block of multi-token prediction
    # An encoder's objectives: the class that has each head, and that head's names. The first is assumed.
    heads: Mapping[str, tuple[str, Mapping[str, str]]] = field(default_factory=dict)

    @property
    def all_keys(self) -> Keys:
        return {**self.keys, **{key: row for each in self.conversions for key, row in each.keys.items()}}

    def keys_for(self, ours: str) -> list[str]:
        return [key for key, (_, *names) in self.all_keys.items() if ours in names]
