"""Llama 3 70B on 64 GPUs. The architecture is Meta's; the batch, length and rates are a starting point."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=128_256, width=8192, layers=80, heads=64, kv_heads=8, mlp_width=28_672)
    config.model.rope_theta = 500_000.0
    config.data.update(seq_len=8192, split="999,1")
    config.optimizer.lr = 1.5e-4
    config.schedule.update(warmup_steps=2000, min_lr=1.5e-5)
    config.train.update(steps=350_000, global_batch=512, micro_batch=2, remat="selective")
    config.mesh.update(tensor=8, sequence_parallel=True, zero=3)
    return config
