"""DeepSeek-V3 on 1,024 GPUs, with its multi-token prediction.

The architecture, peak rate and final batch are those of DeepSeek's report. The schedule and the layout are ours.
"""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=129_280, width=7168, layers=61, heads=128, head_dim=192, mlp_width=18_432)
    config.model.update(norm_eps=1e-6, init_std=0.006, scan_layers=True)
    config.model.mla.update(kv_rank=512, query_rank=1536, rope_dim=64)
    config.model.moe.update(experts=256, top_k=8, mlp_width=2048, shared_experts=1, dense_layers=3)
    config.model.moe.update(scores="sigmoid", groups=8, top_groups=4, gate_scale=2.5)
    config.model.moe.update(balance_bias=True, aux_weight=1e-4)
    config.model.mtp.depth = 1
    config.data.update(seq_len=4096, split="999,1")
    config.optimizer.lr = 2.2e-4
    config.schedule.update(warmup_steps=2000, min_lr=2.2e-5)
    config.train.update(steps=235_000, global_batch=15_360, micro_batch=1, remat="full")
    config.mesh.update(expert=32, zero=3)
    return config
