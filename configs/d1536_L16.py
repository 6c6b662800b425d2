"""The 998M rung of the H100 ladder: 4.98B tokens on 8 GPUs."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config() -> ConfigDict:
    return ladder(width=1536, layers=16, global_batch=32, micro_batch=4, steps=38_014)
