"""The quickstart's model with DeepSeek-V3's kind of experts, balanced by a bias alone: minutes on a laptop."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(width=128, layers=4, heads=4, qk_norm=True)
    config.model.moe.update(experts=16, top_k=2, mlp_width=128, shared_experts=1, dense_layers=1, scores="sigmoid")
    # The bias must keep up with the router, which learns fast at this lr.
    config.model.moe.update(balance_bias=True, balance_rate=1e-2, aux_weight=0.0)
    config.data.update(tokenizer="bytes", seq_len=256, split="98,2")
    config.optimizer.lr = 4e-3
    config.schedule.update(kind="wsd", warmup_steps=40)
    config.train.update(steps=600, global_batch=16)
    config.checkpoint.every = 200
    config.eval.update(every=200, batches=16)
    return config
