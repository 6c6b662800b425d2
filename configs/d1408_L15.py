"""The 837M rung of the H100 ladder: 3.61B tokens on 8 GPUs."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config() -> ConfigDict:
    return ladder(width=1408, layers=15, global_batch=16, micro_batch=2, steps=55_125)
