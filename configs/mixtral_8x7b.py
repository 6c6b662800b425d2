"""Mixtral 8x7B on 32 GPUs. The architecture is Mistral AI's; the batch, length and rates are a starting point."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=32_000, width=4096, layers=32, heads=32, kv_heads=8, mlp_width=14_336)
    config.model.update(rope_theta=1e6, max_positions=32_768)
    config.model.moe.update(experts=8, top_k=2)
    config.data.update(seq_len=4096, split="999,1")
    config.schedule.update(warmup_steps=2000, min_lr=3e-5)
    config.train.update(steps=60_000, global_batch=1024, micro_batch=4, remat="full")
    config.mesh.update(expert=8, zero=3)
    return config
