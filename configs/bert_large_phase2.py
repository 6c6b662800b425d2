"""BERT-large's second phase: long sequences, from the first phase's weights.

The model fits on one H100 many times over, so each GPU is a replica. The variant `:published` has the recipe's layout
for IPUs, on 16 devices.
"""

from ml_collections import ConfigDict

import jaxlm
from jaxlm.config.bert import bert_large


def get_config(variant: str = "h100") -> ConfigDict:
    config = bert_large("masked_lm")
    config.data.update(train="data/wikipedia/384/*.tfrecord", seq_len=384)
    config.data.masking.most = 56
    config.optimizer.update(name="lamb", lr=0.002828)
    config.schedule.warmup_share = 0.128
    config.train.update(init_from="runs/bert_large_phase1", steps=2137, global_batch=16_384, micro_batch=64)
    if variant == "published":
        config.mesh.update(pipeline=4, stage_layers=(3, 7, 7, 7))
        config.train.update(micro_batch=2, remat="full", offload_optimizer=True)
        config.precision.compute = "float16"
        config.precision.loss_scale.update(initial=8192.0, window=0)
    elif variant != "h100":
        raise jaxlm.ConfigError(f"It has the variants h100 and published, and no {variant}.")
    return config
