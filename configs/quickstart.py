"""A 1M-parameter model of the bytes of Python's standard library: minutes on a laptop, and nothing to download."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(width=128, layers=4, heads=4, qk_norm=True)
    config.data.update(tokenizer="bytes", seq_len=256, split="98,2")
    config.optimizer.lr = 4e-3
    config.schedule.update(kind="wsd", warmup_steps=40)
    config.train.update(steps=600, global_batch=16)
    config.checkpoint.every = 200
    config.eval.update(every=200, batches=16)
    return config
