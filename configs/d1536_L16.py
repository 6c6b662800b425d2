"""Marin ladder, 998M parameters. Published with 8 H100s and 4.98B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=1536, layers=16, global_batch=32, micro_batch=4, steps=38_014, variant=variant)
