"""Moonlight-16B-A3B on 8 GPUs. The architecture is Moonshot AI's; the batch, length and rates are a starting point."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=163_840, width=2048, layers=27, heads=16, head_dim=192, mlp_width=11_264)
    config.model.update(rope_theta=50_000.0, max_positions=8192)
    config.model.mla.update(kv_rank=512, rope_dim=64)
    config.model.moe.update(experts=64, top_k=6, mlp_width=1408, shared_experts=2, dense_layers=1)
    config.model.moe.update(scores="sigmoid", gate_scale=2.446, balance_bias=True, aux_weight=1e-4)
    config.data.update(seq_len=8192, split="999,1")
    config.schedule.update(warmup_steps=2000, min_lr=3e-5)
    config.train.update(steps=60_000, global_batch=512, micro_batch=2, remat="full")
    config.mesh.update(expert=8, zero=3)
    return config
