"""The 1.38B rung of the H100 ladder: 10.6B tokens on 8 GPUs."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config() -> ConfigDict:
    return ladder(width=1792, layers=18, global_batch=64, micro_batch=2, steps=40_283)
