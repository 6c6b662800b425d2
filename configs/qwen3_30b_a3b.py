"""Qwen3-30B-A3B on 16 GPUs. The architecture is Alibaba's; the batch, length and rates are a starting point."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=151_936, width=2048, layers=48, heads=32, kv_heads=4, head_dim=128, mlp_width=768)
    config.model.update(qk_norm=True, rope_theta=1e6, norm_eps=1e-6, max_positions=40_960, scan_layers=True)
    config.model.moe.update(experts=128, top_k=8, aux_weight=0.001)
    config.data.update(seq_len=4096, split="999,1")
    config.schedule.update(warmup_steps=2000, min_lr=3e-5)
    config.train.update(steps=60_000, global_batch=1024, micro_batch=4, remat="full")
    config.mesh.update(expert=8, zero=3)
    return config
