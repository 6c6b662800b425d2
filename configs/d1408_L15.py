"""Marin ladder, 837M parameters. Published with 8 H100s and 3.61B tokens."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config(variant: str = "adamw") -> ConfigDict:
    return ladder(width=1408, layers=15, global_batch=16, micro_batch=2, steps=55_125, variant=variant)
