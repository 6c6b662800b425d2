"""BERT-large's first phase of pre-training: short sequences, from scratch."""

from ml_collections import ConfigDict

from jaxlm.config.bert import bert_large


def get_config() -> ConfigDict:
    config = bert_large("masked_lm")
    config.data.update(train="data/wikipedia/128/*.tfrecord", seq_len=128)
    config.data.masking.most = 20
    config.optimizer.update(name="lamb", lr=0.006)
    config.schedule.warmup_share = 0.28
    config.train.update(steps=7038, global_batch=65_536)
    return config
