"""A small BERT on the bytes of Python's standard library: minutes on a CPU, and nothing to download."""

from ml_collections import ConfigDict

from jaxlm.config.bert import bert


def get_config() -> ConfigDict:
    config = bert("masked_lm", width=96, layers=2, heads=4)
    config.model.positions = "rope"  # a learned table takes thousands of steps to find a token's neighbours
    config.data.update(tokenizer="bytes", seq_len=64)
    config.optimizer.update(lr=2e-3, beta2=0.98)
    config.schedule.warmup_share = 0.1
    config.train.update(steps=1000, global_batch=32)
    config.eval.every = 250
    return config
