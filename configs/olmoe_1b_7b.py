"""OLMoE-1B-7B on 8 GPUs. The architecture, batch and rates are Ai2's; the length is a starting point."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=50_304, width=2048, layers=16, heads=16, mlp_width=1024)
    config.model.update(qk_norm=True, qk_norm_across_heads=True, init_cutoff=3.0)
    config.model.moe.update(experts=64, top_k=8, normalize=False)
    config.model.moe.update(aux_weight=0.01 / 16, z_loss=0.001 / 16)  # Ai2 weighs the mean over the layers
    config.data.update(seq_len=4096, split="999,1")
    config.optimizer.lr = 4e-4
    config.schedule.update(warmup_steps=2500, min_lr=4e-5)
    config.train.update(steps=60_000, global_batch=1024, micro_batch=2)
    config.mesh.zero = 2
    return config
