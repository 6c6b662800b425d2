"""The 1.93B rung of the H100 ladder: 14.8B tokens on 8 GPUs."""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config() -> ConfigDict:
    return ladder(width=2048, layers=21, global_batch=64, micro_batch=2, steps=56_477)
