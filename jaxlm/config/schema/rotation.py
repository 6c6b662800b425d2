"""The `model.rope_scaling` section."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.keys import setting


@dataclass(frozen=True)
class RopeScaling:
    factor: float = setting(1.0, "The context grows by this much, and slow frequencies are divided by it.", low=1)
    low_freq_factor: float = setting(
        1.0, "`llama3`: waves longer than `original_length` over this are scaled in full.", above=0
    )
    high_freq_factor: float = setting(
        4.0, "`llama3`: waves shorter than `original_length` over this are not scaled.", above=0
    )
    original_length: int = setting(8192, "The context length before scaling.", low=1)
    kind: Literal["llama3", "linear", "yarn", "longrope"] = setting(
        "llama3", "Which frequencies are divided. `linear` divides all. With `llama3`, a `factor` of 1 is no scaling."
    )
    beta_fast: float = setting(32.0, "`yarn`: waves that fit this often in `original_length` are not scaled.", above=0)
    beta_slow: float = setting(1.0, "`yarn`: waves that fit less often than this are scaled in full.", above=0)
    truncate: bool = setting(True, "`yarn`: round the ends of the ramp between those outwards, to whole pairs.")
    short_factors: tuple[float, ...] = setting((), "`longrope`: a divisor for each rotated pair.", above=0)
    long_factors: tuple[float, ...] = setting(
        (), "`longrope`: likewise, in a row with a position from `original_length` on.", above=0
    )
    attention_factor: float | None = setting(
        None, "`yarn`, `longrope`: multiplies the rotated part of queries and keys. None: from `factor`.", above=0
    )
