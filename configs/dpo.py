"""DPO on SmolLM2-135M-Instruct. Give it `data.train`, with pairs; `train.init_from` may name any other model."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.objective = "dpo"
    config.train.update(init_from="HuggingFaceTB/SmolLM2-135M-Instruct", steps=200, global_batch=8)
    config.data.update(seq_len=512, split="95,5")
    config.optimizer.update(lr=1e-6, weight_decay=0.0)
    config.schedule.update(kind="linear", warmup_steps=10)
    config.checkpoint.update(every=100, keep=1)
    config.eval.every = 100
    return config
