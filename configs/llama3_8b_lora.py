"""LoRA on Llama 3 8B, on one GPU. Give it `data.train`. The hub's model is gated: log in, or name a local copy."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=128_256, width=4096, layers=32, heads=32, kv_heads=8, mlp_width=14_336)
    config.train.update(init_from="meta-llama/Meta-Llama-3-8B", steps=1000, global_batch=16, micro_batch=1)
    config.train.remat = "full"
    config.lora.update(rank=16, alpha=32)
    config.data.update(seq_len=4096, split="99,1")
    config.optimizer.update(lr=2e-4, weight_decay=0.0)
    config.schedule.update(kind="linear", warmup_steps=30)
    return config
