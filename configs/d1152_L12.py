"""Marin ladder, 550M parameters. Published with 8 H100s and 2.90B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=1152, layers=12, global_batch=16, micro_batch=2, steps=44_317, variant=variant)
