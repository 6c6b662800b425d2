"""Marin ladder, 1.93B parameters. Published with 8 H100s and 14.8B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=2048, layers=21, global_batch=64, micro_batch=2, steps=56_477, variant=variant)
