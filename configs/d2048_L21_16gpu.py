"""Marin ladder, 1.93B parameters. Published with 16 H100s and 24.7B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=2048, layers=21, global_batch=128, micro_batch=2, steps=47_064, variant=variant)
