"""Marin ladder, 1.38B parameters. Published with 8 H100s and 10.6B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=1792, layers=18, global_batch=64, micro_batch=2, steps=40_283, variant=variant)
