"""RoPE's frequencies, and the ways to slow them down for a longer context."""

import math

import numpy as np

from jaxlm.config.schema import RopeScaling


def plain_frequencies(size: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, size, 2, dtype=np.float64) / size)


def kept_by_llama3(size: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    """A ramp over how often each wave fits in the original context."""
    turns = scaling.original_length * plain_frequencies(size, theta) / (2 * np.pi)
    return np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)


def kept_by_yarn(size: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    """A ramp over the pairs' numbers."""

    def pair_that_fits(turns: float) -> float:
        return size / 2 * math.log(scaling.original_length / (2 * math.pi * turns), theta)

    first = pair_that_fits(scaling.beta_fast)
    last = pair_that_fits(scaling.beta_slow)
    if scaling.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)  # as published, although there are only half as many pairs
    return 1 - np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)


# Each gives the share of a frequency that stays. The rest is divided by the factor.
KEPT = {"llama3": kept_by_llama3, "yarn": kept_by_yarn}


def frequencies(size: int, theta: float, scaling: RopeScaling, is_long: bool = False) -> np.ndarray:
    """Only LongRoPE asks whether the text is longer than the original context."""
    plain = plain_frequencies(size, theta)
    if scaling.kind == "longrope":
        return plain / np.array(scaling.long_factors if is_long else scaling.short_factors)
    if scaling.kind == "linear":
        return plain / scaling.factor
    kept = KEPT[scaling.kind](size, theta, scaling)
    return plain * (kept + (1 - kept) / scaling.factor)
